//! The files that the postStart hook has passed from the app's container: its cgroup, which shows
//! why a check timed out, and its termination log, which carries the reason to `kubectl describe`.

use std::{fs::File, os::fd::OwnedFd, time::Duration};

use model::{Detail, MonotonicMs, PerProbe, Probe, TERMINATION_LOG, Vitals, duration::millis};
use runtime::threads;
use tokio::sync::watch;

use crate::{
    check::progress::{Sample, SampleError},
    state::termination_log::TerminationLog,
    vitals::{Cgroup, FILE_NAMES, Meter, is_cgroup_file},
};

/// The window that `status` shows.
const STATUS_SPAN: Duration = Duration::from_secs(10);

/// It belongs to one run. The default is for one whose hook has passed nothing.
#[derive(Default)]
pub(crate) struct AppFiles {
    pub meter: Option<Meter>,
    /// To the task that writes the termination log.
    last_words: Option<(watch::Sender<Option<String>>, Detail)>,
    /// The probes whose wrapped command is running, and has not yet said what CPU it used.
    pub runs_command: PerProbe<bool>,
}

/// Those of the hook's files that are what they are said to be.
pub(crate) struct AcceptedFiles(Cgroup, Option<TerminationLog>);

/// `names` has one for each descriptor. To look at a strange file, or to close it, may block.
pub(crate) fn accept(names: &str, descriptors: Vec<OwnedFd>) -> AcceptedFiles {
    let (mut cgroup, mut log) = (Vec::new(), None);
    for (name, file) in names.split(',').zip(descriptors.into_iter().map(File::from)) {
        match FILE_NAMES.into_iter().find(|known| *known == name) {
            Some(name) if is_cgroup_file(&file) => cgroup.push((name, file)),
            None if name == TERMINATION_LOG => log = TerminationLog::new(file),
            _ => {}
        }
    }
    AcceptedFiles(Cgroup(cgroup), log)
}

impl AppFiles {
    /// `detail` is the sidecar's own. The termination log is seen by those who may read pods, as the
    /// kubelet's events are, so only `Cause` keeps the app's text out of it.
    pub(crate) fn new(
        AcceptedFiles(cgroup, log): AcceptedFiles,
        detail: Detail,
        now: MonotonicMs,
    ) -> Self {
        let last_words = log.map(|log| {
            // An earlier sidecar may have left a line, which the first pass has to take out.
            let (sender, receiver) = watch::channel(Some(String::new()));
            tokio::spawn(keep_written(log, receiver));
            (sender, if detail == Detail::Cause { detail } else { Detail::Full })
        });
        Self { meter: Meter::new(cgroup, now), last_words, runs_command: PerProbe::default() }
    }

    /// What the app has used since the last look. It is `None` while a probe's command is running, since
    /// its CPU would be taken for the app's. The probe's end brings the next look.
    pub(crate) fn activity(&mut self, now: MonotonicMs) -> Option<Result<Sample, SampleError>> {
        if Probe::ALL.into_iter().any(|probe| self.runs_command[probe]) {
            return None;
        }
        Some(match self.meter.as_mut().and_then(|meter| meter.activity(now)) {
            Some(Some(usage)) => Ok(Sample { fingerprint: now.0, quote: usage.to_string() }),
            Some(None) => Err(SampleError::NoOutput("next to no CPU or disk I/O".into())),
            None => Err(SampleError::no_vitals()),
        })
    }

    /// This is false if we can't tell.
    pub(crate) fn has_app_exited(&self) -> bool {
        self.meter.as_ref().is_some_and(|meter| meter.cgroup.is_vacant())
    }

    /// With `None`, our line is taken out again. A restarted kubelet forgets its count of failures.
    pub(crate) fn set_termination_message(&self, message: impl FnOnce(Detail) -> Option<String>) {
        if let Some((last_words, detail)) = &self.last_words {
            let message = message(*detail);
            last_words.send_if_modified(|line| std::mem::replace(line, message.clone()) != message);
        }
    }

    /// `None` if there are none, or if the container has gone.
    pub(crate) fn vitals(&self, now: MonotonicMs) -> Option<Vitals> {
        let meter = self.meter.as_ref()?;
        let (counters, memory) = (meter.cgroup.counters()?, meter.cgroup.memory());
        let usage = meter.usage(STATUS_SPAN, None, now);
        Some(Vitals {
            summary: usage.map(|usage| usage.to_string()),
            window_ms: usage.map(|usage| millis(usage.window)),
            cpu_cores: usage.map(|usage| usage.cores),
            throttled_share: usage.map(|usage| usage.throttled),
            cpu_limit_cores: meter.cgroup.cpu_limit().map(|limit| limit.cores()),
            cpu_seconds_total: counters.cpu.as_secs_f64(),
            throttled_periods_total: counters.throttled_periods,
            io_bytes_total: counters.io_bytes,
            memory_bytes: memory.map(|memory| memory.working_set),
            memory_limit_bytes: memory.and_then(|memory| memory.limit),
        })
    }
}

/// One write at a time, each of the newest line, until the run ends. No probe waits for it.
async fn keep_written(mut log: TerminationLog, mut wanted: watch::Receiver<Option<String>>) {
    while wanted.changed().await.is_ok() {
        let line = wanted.borrow_and_update().clone();
        let write = threads::unblock(move || (log.set(line.as_deref()), log));
        let Some((result, returned)) = write.await else { return };
        log = returned;
        if let Err(error) = result {
            tracing::debug!("can't write the app's termination log: {error}");
        }
    }
}
