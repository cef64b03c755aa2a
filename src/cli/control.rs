//! `pause`, `drain`, `resume` and `dump`.

use std::{env, path::PathBuf, time::Duration};

use clap::Args;
#[cfg(feature = "kube")]
use cluster::fleet::{self, TargetFlags};
use model::{Intervention, duration, text};
use runtime::terminal::{CliError, note, say};

use super::flags::SidecarFlags;
use crate::state::{self, Folder};

#[derive(Args)]
pub(crate) struct TimedArguments {
    /// How long it lasts, such as 30m. The most is 24h
    #[arg(value_name = "D")]
    duration: String,
    /// Pause even the whole cluster. Drain even if a workload is left with no ready pod
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: ControlArguments,
}

#[derive(Args)]
pub(crate) struct ControlArguments {
    /// A reason to show in the log and in `status`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[cfg(feature = "kube")]
    #[command(flatten)]
    target: TargetFlags,
}

#[derive(Args)]
pub(crate) struct DumpArguments {
    /// The sidecar's state folder
    #[arg(long, value_name = "DIR", default_value = "/readylatch")]
    state_dir: PathBuf,
    /// Print only this container's dumps
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    #[cfg(feature = "kube")]
    #[command(flatten)]
    target: TargetFlags,
}

/// `kind` makes a pause or a drain.
pub(crate) fn pause_or_drain(
    kind: fn(Duration) -> Intervention,
    arguments: TimedArguments,
) -> Result<(), CliError> {
    #[cfg(feature = "kube")]
    let arguments = arguments.with_duration_first();
    let place = format!("`{}`", text::one_line(&arguments.duration, 100));
    let span = duration::parse_override(&arguments.duration).map_err(CliError::usage(place))?;
    intervene(kind(span), arguments.common, arguments.force)
}

#[cfg(feature = "kube")]
impl TimedArguments {
    /// kubectl puts the target first, so `pause deploy/shop 30m` is understood too.
    fn with_duration_first(mut self) -> Self {
        let names = &mut self.common.target.names;
        if let Some(last) = names.last_mut()
            && duration::parse(&self.duration).is_err()
            && (self.duration.contains('/') || duration::parse(last).is_ok())
        {
            std::mem::swap(&mut self.duration, last);
            names.rotate_right(1);
        }
        self
    }
}

#[cfg_attr(not(feature = "kube"), expect(unused_variables))]
pub(crate) fn intervene(
    what: Intervention,
    arguments: ControlArguments,
    is_forced: bool,
) -> Result<(), CliError> {
    let reason = arguments.reason.as_deref().and_then(text::quote);
    #[cfg(feature = "kube")]
    if let Some(cluster) = arguments.target.cluster(arguments.sidecar.container()?) {
        return runtime::terminal::block_on(fleet::intervene(
            &cluster,
            what,
            reason.as_deref(),
            is_forced,
        ));
    }
    let (name, route, span) = what.parts();
    let query = [("for", span.map(duration::exact)), ("reason", reason)];
    let query =
        Vec::from_iter(query.iter().filter_map(|(key, value)| Some((*key, value.as_deref()?))));
    let ack = arguments.sidecar.endpoint()?.control(route, &query)?;
    // `kubectl exec deploy/shop` picks one pod, and does not say which.
    if let (Ok(host), Ok(_)) = (env::var("HOSTNAME"), env::var("KUBERNETES_SERVICE_HOST")) {
        note(&format!(
            "this covers only the pod whose host name is {}; for a whole workload, give \
             `readylatch {name}` a target such as deploy/shop on your own machine",
            text::inert_line(&host)
        ));
    }
    if !ack.saved && span.is_some() {
        note("this is not on disk, so a restart of the sidecar would end it");
    }
    say(&text::inert_lines(&format!("{}: {}", ack.container, ack.message)))
}

/// Exit code 1 means that there is no dump, which the command across pods relies on.
pub(crate) fn dump(arguments: DumpArguments) -> Result<(), CliError> {
    let container = arguments.container.as_deref();
    #[cfg(feature = "kube")]
    if let Some(cluster) = arguments.target.cluster(arguments.container.clone()) {
        return fail_if_none(runtime::terminal::block_on(fleet::dump(&cluster))?, container);
    }
    let folder = Folder(arguments.state_dir);
    let unreadable = || CliError::usage(format!("can't read the dumps in {}", folder.0.display()));
    let paths = folder.dumps(container).map_err(unreadable())?;
    for path in &paths {
        say(&text::inert_lines(&state::read_dump(path).map_err(unreadable())?))?;
    }
    fail_if_none(paths.len(), container)
}

fn fail_if_none(dumps: usize, container: Option<&str>) -> Result<(), CliError> {
    let of = container.map(|name| format!(" of a container named `{name}`")).unwrap_or_default();
    match dumps {
        0 => Err(CliError::Failed(format!(
            "there is no dump{of}; one is left when liveness ends an app that has the annotation readylatch/on-kill"
        ))),
        _ => Ok(()),
    }
}
