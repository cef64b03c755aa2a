//! Answers the probes of every container in the sidecar's place, from one of the app's containers.
//!
//! Each answer comes from a new [`Standalone`], just as that of a `readylatch probe` with no sidecar
//! does. So a hook or an exec probe that has changed the state folder meanwhile is always seen.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    lookup::{self, UnknownContainer},
    single_flight::SingleFlight,
    standalone::{Reach, Standalone},
    verdict::Verdict,
    work::Cutoff,
};
use crate::{
    api::probe::{PerProbe, Probe, Sender},
    sidecar::{check::TaskRunner, state::Folder},
};

/// Our work is charged to the app, so a flood of probes shares its answers for this long.
const REUSE_FOR: Duration = Duration::from_millis(100);
/// Checks have timeouts of their own, so this only bounds what a fault could leave behind.
const MAX_BACKGROUND_TIME: Duration = Duration::from_secs(60);

pub struct Standby {
    folder: Folder,
    containers: Vec<Watched>,
}

struct Watched {
    name: String,
    reach: Reach,
    /// The kubelet's probes are counted, so they share no answer with those of other callers.
    for_kubelet: PerProbe<SingleFlight<Option<Verdict>>>,
    for_others: PerProbe<SingleFlight<Option<Verdict>>>,
}

impl Standby {
    /// `own` is the container that this process is in.
    pub fn new(folder: Folder, own: &str, runner: TaskRunner) -> Self {
        let mut names = folder.containers();
        names.insert(own.into());
        let watch = |name: String| Watched {
            reach: if name == own { Reach::Container(Some(runner)) } else { Reach::Pod },
            for_kubelet: PerProbe::from_fn(|_| SingleFlight::new(REUSE_FOR)),
            for_others: PerProbe::from_fn(|_| SingleFlight::new(REUSE_FOR)),
            name,
        };
        Self { folder, containers: names.into_iter().map(watch).collect() }
    }

    /// The container's name, and the verdict unless a fault of ours left none.
    pub async fn probe(
        &self,
        container: Option<&str>,
        probe: Probe,
        sender: Sender,
    ) -> Result<(&str, Option<Verdict>), UnknownContainer> {
        let watched = lookup::find(&self.containers, container, |watched| &watched.name)?;
        let answers =
            if sender == Sender::Other { &watched.for_others } else { &watched.for_kubelet };
        let answer = answers[probe].join(0, |_| {
            answer(self.folder.clone(), watched.name.clone(), watched.reach, probe, sender)
        });
        Ok((&watched.name, answer.result().await.flatten()))
    }
}

async fn answer(
    folder: Folder,
    container: String,
    reach: Reach,
    probe: Probe,
    sender: Sender,
) -> Option<Verdict> {
    let mut standalone = Standalone::load(Some(&folder), Some(&container), reach).ok()?;
    let verdict = standalone.monitor.probe(probe, sender, Cutoff::Never).await;
    standalone.save(probe);
    // Background work follows the boot. Saved for this probe, it could undo what a later one learned.
    let deadline = Instant::now() + MAX_BACKGROUND_TIME;
    tokio::spawn(async move { standalone.finish(Probe::Startup, deadline).await });
    Some(verdict)
}
