//! Our parts of the app's postStart and preStop hooks. A failed postStart hook kills the app, so
//! nothing of ours may fail it.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::AsFd,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use model::{Ack, LivenessFailures, TERMINATION_LOG, duration, redact, routes, text};

use super::{
    client::{CallError, ControlCall, Endpoint},
    command::{self, Keep},
};
use crate::{
    check,
    state::{self, saved::ResetFile, termination_log},
    vitals,
};

/// The app's own hook waits this long for a sidecar that is frozen.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A marker makes the call a formality. Without one, it is the only chance.
const RETRY_FOR_WITH_MARKER: Duration = Duration::from_millis(300);
const RETRY_FOR_WITHOUT_MARKER: Duration = Duration::from_secs(2);

pub(crate) enum Reset {
    Done(Ack),
    /// The sidecar did not answer, and will find the marker when it is back.
    LeftAsMarker(CallError),
}

pub(crate) fn reset(
    sidecar: &Endpoint,
    token: Option<&str>,
    pause: Option<&str>,
    termination_log: Option<&Path>,
) -> Result<Reset, CallError> {
    // A bad pause is still sent: the sidecar's log is the only place where a complaint is seen.
    let span = pause.and_then(|pause| duration::parse_positive(pause).ok());
    let marker = ResetFile::new(sidecar.container.clone(), span, vitals::container_age());
    let has_marker = sidecar.folder().is_some_and(|folder| folder.leave_reset(&marker).is_ok());
    let give_up_at =
        Instant::now() + if has_marker { RETRY_FOR_WITH_MARKER } else { RETRY_FOR_WITHOUT_MARKER };
    let mut query = vec![("name", marker.name.as_str())];
    query.extend(pause.map(|pause| ("pause", pause)));
    let app_files = sidecar.folder().map(|_| open_app_files(termination_log)).unwrap_or_default();
    let (names, files): (Vec<_>, Vec<_>) =
        app_files.iter().map(|(name, it)| (*name, it.as_fd())).unzip();
    let names = names.join(",");
    query.extend((!files.is_empty()).then_some(("files", names.as_str())));
    let (route, timeout) = (routes::POSTSTART, CALL_TIMEOUT);
    let call = ControlCall { route, query: &query, token, body: Some(&[]), files: &files, timeout };
    loop {
        match sidecar.call(&call) {
            Ok(ack) => return Ok(Reset::Done(ack)),
            Err(error @ CallError::Refused(_)) => return Err(error),
            Err(_) if Instant::now() < give_up_at => sleep(Duration::from_millis(50)),
            Err(error) if has_marker => return Ok(Reset::LeftAsMarker(error)),
            Err(error) => return Err(error),
        }
    }
}

/// Tells the sidecar how the app's own hook failed. If it is down, it never learns.
pub(crate) fn report_failure(sidecar: &Endpoint, how: &str) {
    let (route, how) = (routes::HOOK_FAILED, redact::quote(how).unwrap_or_default());
    let call = ControlCall {
        route,
        query: &[("reason", &how)],
        body: Some(&[]),
        timeout: CALL_TIMEOUT,
        ..ControlCall::default()
    };
    sidecar.call::<Ack>(&call).ok();
}

/// A sidecar that is down has left the container's checks in the state folder.
pub(crate) fn needs_resident(sidecar: &Endpoint, reset: &Result<Reset, CallError>) -> bool {
    if let Ok(Reset::Done(ack)) = reset {
        return ack.needs_resident;
    }
    let checks = sidecar.folder().zip(sidecar.container_name());
    let checks = checks.and_then(|(folder, container)| folder.load_checks(&container));
    checks.is_some_and(|checks| checks.needs_resident())
}

/// The files of this container that the sidecar could not open itself.
pub(super) fn open_app_files(termination_log: Option<&Path>) -> Vec<(&'static str, File)> {
    let log = termination_log.and_then(|path| termination_log::open(path).ok());
    vitals::open_own_cgroup().into_iter().chain(log.map(|log| (TERMINATION_LOG, log))).collect()
}

/// Room for the lines above the output.
const HEADING_BYTES: usize = 8 * 1024;

/// The command that keeps the evidence, before the kubelet ends a hung app.
pub(crate) struct OnKill<'a> {
    pub command: &'a [OsString],
    /// The liveness probe's `failureThreshold`.
    pub threshold: u32,
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum OnKillError {
    #[error("there is no --state-dir to keep its output in")]
    NoFolder,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("its output can't be saved: {0}")]
    Save(#[from] io::Error),
}

impl OnKill<'_> {
    /// Says whether the command was run. The kubelet does not tell a hook why it stops the container
    /// (`killContainer` in pkg/kubelet/kuberuntime/kuberuntime_container.go), so we count as it does.
    pub(crate) fn run_if_killed(&self, sidecar: &Endpoint) -> Result<bool, OnKillError> {
        let (started, folder) = (Instant::now(), sidecar.folder().ok_or(OnKillError::NoFolder)?);
        let timeout = CALL_TIMEOUT.min(self.timeout);
        let LivenessFailures { container, generation, in_a_row, message } = sidecar
            .call(&ControlCall { route: routes::PRESTOP, timeout, ..ControlCall::default() })?;
        if in_a_row < self.threshold.max(1) {
            return Ok(false);
        }
        let (at, left) =
            (state::timestamp(state::now()), self.timeout.saturating_sub(started.elapsed()));
        let keep = Keep::BothEnds(state::MAX_DUMP_BYTES - HEADING_BYTES);
        let result = command::run(self.command, left, keep);
        let ending = match check::result::of_command(&result).reason() {
            Some(reason) => reason.fact.clone(),
            None => format!("`{}` succeeded", text::one_line(&result.program, 100)),
        };
        let mut dump = format!(
            "=== {container}, generation {generation}, at {at}\n=== {message}\n=== {ending}\n{}",
            redact::credentials(&result.output)
        );
        // Each byte that was not UTF-8 has grown to three.
        dump.truncate(dump.floor_char_boundary(state::MAX_DUMP_BYTES));
        folder.save_dump(&container, dump.as_bytes())?;
        Ok(true)
    }
}
