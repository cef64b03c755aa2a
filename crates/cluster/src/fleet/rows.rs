//! What `status` shows of each pod, with the worst first. A row comes from the sidecar's own answer, or else from
//! its log, or else from the pod's status alone.

use std::{collections::BTreeSet, time::Duration};

use model::{
    Cause, ContainerStatus, Ending, Phase, SidecarStatus, VERSION,
    duration::{millis, rough, rough_ms},
    text,
};
use runtime::terminal::OutputFlags;
use serde::Serialize;

use super::{
    log::LoggedState,
    remote::PodError,
    table::{self, NONE},
};
use crate::{
    pod::{BACKED_OUT, KubeletStatus, LivePod},
    time::{self, UnixTime},
};

/// A reason from the log says how old it is, if it is older than this.
const FRESH: Duration = Duration::from_secs(10);

pub(crate) struct PodStatus<'a> {
    pod: &'a LivePod,
    /// `None` if we need not or may not ask the sidecar.
    answer: Option<Result<SidecarStatus, PodError>>,
    logged: Vec<LoggedState>,
    /// The names of those that have changed since the pod was created.
    pub old_settings: Vec<String>,
    now: UnixTime,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Down,
    /// It waits to be replaced by a pod without the sidecar, or by one with it.
    Stuck,
    Failing,
    /// The sidecar could not be asked.
    Unknown,
    /// Liveness would fail but for a hold or a pause. The one that runs out first is the worst.
    Held {
        left_ms: u64,
    },
    Unready,
    Pending,
    Starting,
    /// It is ready, but a check gives no result, or something else is wrong with our view of it.
    Warning,
    Draining,
    Paused,
    NoSidecar,
    #[default]
    Ready,
    Ended,
}

impl Severity {
    /// `spared` is there if a failure of liveness is, with how much longer.
    fn of(
        phase: Phase,
        spared: Option<Option<u64>>,
        is_in_trouble: bool,
        has_warnings: bool,
    ) -> Self {
        match (phase, spared) {
            (Phase::Down, _) => Self::Down,
            (Phase::Failing, _) => Self::Failing,
            (_, Some(left_ms)) => Self::Held { left_ms: left_ms.unwrap_or(u64::MAX) },
            (Phase::Unready, _) => Self::Unready,
            _ if is_in_trouble => Self::Unready,
            (Phase::Starting, _) => Self::Starting,
            (Phase::Draining, _) => Self::Draining,
            (Phase::Paused, _) => Self::Paused,
            (Phase::Ready, _) if has_warnings => Self::Warning,
            (Phase::Ready, _) => Self::Ready,
        }
    }

    pub(crate) fn is_trouble(self) -> bool {
        self <= Self::Unready
    }
}

/// A row about the pod as a whole has no name.
#[derive(Default, Serialize)]
pub(crate) struct Row {
    #[serde(skip)]
    pub severity: Severity,
    name: String,
    phase: &'static str,
    phase_for_ms: Option<u64>,
    hold: Option<Hold>,
    reason: String,
    ending: Option<Ending>,
    waiting_reason: Option<String>,
    /// `log` or `pod`, unless the sidecar has answered.
    source: &'static str,
    #[serde(skip)]
    version: Option<String>,
    #[serde(skip)]
    settings: Option<String>,
}

#[derive(Serialize)]
struct Hold {
    name: Cause,
    left_ms: Option<u64>,
}

/// An item of `pods` in `status --json`: the pod's own `/status`, or else what we know without it.
#[derive(Serialize)]
pub(crate) struct Item<'a> {
    namespace: &'a str,
    name: &'a str,
    has_sidecar: bool,
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stuck: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    containers: Vec<&'a Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    old_settings: &'a [String],
    #[serde(flatten)]
    status: Option<&'a SidecarStatus>,
}

impl<'a> PodStatus<'a> {
    /// Adds what the kubelet knows to the sidecar's answer.
    pub(crate) fn new(
        pod: &'a LivePod,
        mut answer: Option<Result<SidecarStatus, PodError>>,
        logged: Vec<LoggedState>,
        now: UnixTime,
    ) -> Self {
        if let Some(Ok(SidecarStatus { containers, now, .. })) = &mut answer {
            for container in containers {
                if let Some(kubelet) = pod.container_of_gate(&container.name) {
                    add_kubelets_view(container, pod, kubelet, time::parse(now));
                }
            }
        }
        Self { pod, answer, logged, old_settings: Vec::new(), now }
    }

    pub(crate) fn error(&self) -> Option<&PodError> {
        self.answer.as_ref()?.as_ref().err()
    }

    fn sidecar(&self) -> Option<&SidecarStatus> {
        self.answer.as_ref()?.as_ref().ok()
    }

    pub(crate) fn item(&'a self, rows: &'a [Row]) -> Item<'a> {
        let is_forbidden = self.answer.is_none();
        Item {
            namespace: &self.pod.metadata.namespace,
            name: &self.pod.metadata.name,
            has_sidecar: self.pod.has_sidecar(),
            error: (self.error().map(ToString::to_string)).or(is_forbidden.then(|| {
                "not allowed: the whole status needs the right to create pods/exec".into()
            })),
            phase: self.error().map(|error| phase_of(error).0),
            stuck: self.pod.back_out.as_deref(),
            containers: rows.iter().filter(|row| !row.source.is_empty()).collect(),
            notes: self.notes(),
            old_settings: &self.old_settings,
            status: self.sidecar(),
        }
    }

    /// What the sidecar has not been given in this pod.
    fn notes(&self) -> Vec<String> {
        let gated = Vec::from_iter(self.pod.gated().map(|it| &*it.name));
        let left =
            self.pod.with_only_liveness().filter(|it| !gated.is_empty() && !gated.contains(it));
        let ignored = self.pod.ignored_settings().map(text::inert_line);
        let ignored =
            ignored.map(|it| format!("the namespace has a setting that is ignored: {it}"));
        left.map(inject::how_to_ask).chain(ignored).collect()
    }

    /// Of one `container`, or else of all.
    pub(crate) fn rows(&self, container: Option<&str>, is_wide: bool) -> Vec<Row> {
        let of_pod = |(phase, severity), reason| Row { severity, phase, reason, ..Row::default() };
        let stuck = self.pod.back_out.clone().map(|why| of_pod(("stuck", Severity::Stuck), why));
        let mut rows = Vec::from_iter(stuck);
        match &self.answer {
            Some(Ok(sidecar)) => rows.extend(
                sidecar.containers.iter().map(|it| answered(it, &sidecar.version, is_wide)),
            ),
            Some(Err(error)) => {
                rows.push(of_pod(phase_of(error), error.to_string()));
                let down =
                    self.pod.apps().filter(|app| app.is_down() && app.termination().is_some());
                rows.extend(
                    down.filter(|_| error.is_failure()).map(|app| self.unanswered(app, is_wide)),
                );
            }
            None => {
                let is_gated = |app: &&KubeletStatus| {
                    self.logged_of(app).is_some()
                        || self.pod.gated().next().is_none()
                        || self.pod.gated().any(|it| it.name == app.name)
                };
                let is_wanted = |app: &&KubeletStatus| {
                    container.is_none_or(|name| {
                        self.pod.container_of_gate(name).is_some_and(|it| it.name == app.name)
                    })
                };
                rows.extend(
                    self.pod
                        .apps()
                        .filter(is_gated)
                        .filter(is_wanted)
                        .map(|app| self.unanswered(app, is_wide)),
                );
            }
        }
        if let (Some(row), [_, ..]) = (rows.last_mut(), &self.old_settings[..]) {
            row.add(&format!(
                "has old settings, until it is replaced: {}",
                self.old_settings.join(", ")
            ));
        }
        rows
    }

    fn logged_of(&self, app: &KubeletStatus) -> Option<&LoggedState> {
        self.logged.iter().find(|it| it.is_of(self.pod, app))
    }

    fn unanswered(&self, app: &KubeletStatus, is_wide: bool) -> Row {
        let ms_since = |at: UnixTime| millis(self.now.saturating_sub(at));
        let ending = app.termination().map(|it| self.pod.ending(app, it, None));
        let mut row = Row { name: app.name.clone(), source: "pod", ..Row::default() };
        let (mut spared, mut is_in_trouble, mut has_warnings) = (None, false, true);
        let last = self.logged_of(app);
        let phase = if let Some(logged) = last.filter(|it| it.is_current(app, self.now)) {
            let left_ms = logged.until().and_then(|it| it.checked_sub(self.now)).map(millis);
            let age = self.now.saturating_sub(logged.at);
            (is_in_trouble, has_warnings) = (logged.trouble.is_some(), !logged.reason.is_empty());
            if is_in_trouble && logged.hold.is_some_and(|it| Cause::SPARED.contains(&it)) {
                spared = Some(left_ms);
            }
            row.add(&logged.reason);
            if has_warnings && age > FRESH {
                row.reason += &format!(" (logged {} ago)", rough(age));
            }
            (row.source, row.version) = ("log", Some(logged.version.clone()));
            (row.phase_for_ms, row.hold) =
                (Some(ms_since(logged.since)), logged.hold.map(|name| Hold { name, left_ms }));
            logged.phase
        } else if app.is_down() {
            row.waiting_reason = app.waiting().map(|it| it.reason.clone());
            ending.iter().for_each(|it| row.add(&it.message));
            app.waiting().iter().for_each(|it| row.add(&format!("waiting: {}", it.reason)));
            Phase::Down
        } else if let Some(old) = last.filter(|it| app.ready && it.is_overdue(self.now)) {
            // The kubelet's word that it is ready says nothing of liveness.
            let age = rough(self.now.saturating_sub(old.at));
            row.add(&format!(
                "its log ends {age} ago, when it was {}: {}",
                old.phase.into_str(),
                old.reason
            ));
            return Row { severity: Severity::Unknown, phase: "unknown", ..row };
        } else {
            row.add("from the pod's status alone");
            match (app.ready, self.pod.has_been_ready()) {
                (true, _) => Phase::Ready,
                (false, true) => Phase::Unready,
                (false, false) => Phase::Starting,
            }
        };
        if let (Some(ending), Some(at), Phase::Ready | Phase::Starting) =
            (&ending, app.started_at(), phase)
        {
            row.add_restart(ending, ms_since(at), is_wide);
        }
        Row {
            severity: Severity::of(phase, spared, is_in_trouble, has_warnings),
            phase: phase.into(),
            ending,
            ..row
        }
    }
}

fn answered(container: &ContainerStatus, version: &str, is_wide: bool) -> Row {
    let ContainerStatus { phase, ref hold, .. } = *container;
    let spared = container.spared_failure().map(|_| hold.as_ref()?.left_ms);
    let is_timed = phase != Phase::Down || container.phase_since.is_some();
    let mut row = Row {
        severity: Severity::of(
            phase,
            spared,
            container.is_in_trouble(),
            !container.warnings.is_empty(),
        ),
        name: container.name.clone(),
        phase: phase.into(),
        phase_for_ms: is_timed.then_some(container.phase_for_ms),
        hold: hold.as_ref().map(|it| Hold { name: it.name, left_ms: it.left_ms }),
        reason: container.reason(),
        version: Some(version.into()),
        settings: container.settings_line(),
        ..Row::default()
    };
    if let (Some(ending), Some(run), Phase::Ready | Phase::Starting) =
        (&container.ending, container.boots.last(), phase)
    {
        row.add_restart(ending, run.started_ago_ms, is_wide);
    }
    row
}

impl Row {
    fn add(&mut self, words: &str) {
        self.reason += if self.reason.is_empty() { "" } else { "; " };
        self.reason += words;
    }

    /// In an outage the next boot fails with the same error, which need not be told again.
    fn add_restart(&mut self, ending: &Ending, ago_ms: u64, is_wide: bool) {
        let error = self.reason.split("; ").next().unwrap_or_default();
        let words = error.split_once(": ").map_or(error, |(_, words)| words);
        let is_repeat = !is_wide && !words.is_empty() && ending.message.contains(words);
        let why = if is_repeat { ending.cause.into() } else { &*ending.message };
        self.add(&format!("restarted {} ago: {why}", rough_ms(ago_ms)));
    }
}

fn phase_of(error: &PodError) -> (&'static str, Severity) {
    match error {
        PodError::NoSidecar(why) if why.starts_with(BACKED_OUT) => {
            ("backed-out", Severity::Warning)
        }
        PodError::NoSidecar(_) => ("no-sidecar", Severity::NoSidecar),
        PodError::Pending(_) => ("pending", Severity::Pending),
        PodError::Ended(_) => ("ended", Severity::Ended),
        PodError::SidecarDown(_)
        | PodError::NotInLog(_)
        | PodError::NotOurProbe(_)
        | PodError::Kubectl(_) => ("unknown", Severity::Unknown),
    }
}

/// The pod was read before the sidecar was asked, and the kubelet reports late. So its view is
/// left out where it is about an earlier run than the sidecar's.
fn add_kubelets_view(
    container: &mut ContainerStatus,
    pod: &LivePod,
    kubelet: &KubeletStatus,
    now: Option<UnixTime>,
) {
    let has_just_stopped = container.phase == Phase::Down && !kubelet.is_down();
    if container.generation > kubelet.runs() || has_just_stopped {
        return;
    }
    if kubelet.is_down() {
        if container.phase != Phase::Down {
            (container.phase_for_ms, container.phase_since) = (0, None);
        }
        (container.phase, container.hold) = (Phase::Down, None);
        container.waiting_reason = kubelet.waiting().map(|it| it.reason.clone());
        // Before its first run, only the kubelet's own words say what it waits for.
        let first_wait = if kubelet.termination().is_none() { kubelet.waiting() } else { None };
        container.warnings = Vec::from_iter(first_wait.and_then(|it| it.message.clone()));
    }
    let Some(termination) = kubelet.termination() else { return };
    let [started_at, finished_at] =
        [&termination.started_at, &termination.finished_at].map(|it| time::parse(it.as_ref()?));
    if let (true, Some((now, end))) = (kubelet.is_down(), now.zip(finished_at)) {
        container.phase_for_ms = millis(now.saturating_sub(end));
        container.phase_since = termination.finished_at.clone();
    }
    // The sidecar learns of a run from our hook, so it knows nothing of one that has ended before that.
    let boot = container.boots.iter_mut().rev().nth(usize::from(!kubelet.is_down()));
    let boot = boot.filter(|boot| time::parse(&boot.started_at) >= started_at);
    let observed = boot.as_ref().map(|boot| boot.observed.clone()).unwrap_or_default();
    container.ending = Some(pod.ending(kubelet, termination, Some(observed)));
    if let Some(boot) = boot {
        boot.ending = container.ending.clone();
    }
}

const HEADINGS: [&str; 11] = [
    "NAMESPACE",
    "POD",
    "CONTAINER",
    "PHASE",
    "FOR",
    "HOLD",
    "LEFT",
    "RESTARTS",
    "VERSION",
    "SETTINGS",
    "REASON",
];

#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<(Severity, [String; HEADINGS.len()])>,
    has_other_version: bool,
    /// The log does not have them.
    has_settings: bool,
    notes: BTreeSet<String>,
}

impl Table {
    pub(crate) fn add(&mut self, status: &PodStatus, rows: Vec<Row>) {
        self.notes.extend(status.notes());
        for Row { severity, name, phase, phase_for_ms, hold, reason, version, settings, .. } in rows
        {
            self.has_other_version |= version.as_ref().is_some_and(|it| it != VERSION);
            self.has_settings |= settings.is_some();
            let name = Some(name).filter(|it| !it.is_empty());
            let kubelet = name.as_ref().and_then(|it| status.pod.container_of_gate(it));
            let cells = [
                Some(status.pod.metadata.namespace.clone()),
                Some(status.pod.metadata.name.clone()),
                name,
                Some(phase.into()),
                phase_for_ms.map(rough_ms),
                hold.as_ref().map(|it| it.name.to_string()),
                hold.and_then(|it| it.left_ms).map(rough_ms),
                kubelet.map(|it| it.restart_count.to_string()),
                version,
                settings,
                Some(reason),
            ];
            self.rows.push((severity, cells.map(|cell| cell.unwrap_or(NONE.into()))));
        }
    }

    pub(crate) fn render(mut self, has_namespaces: bool, output: &OutputFlags) -> String {
        // Rows of one rank are in the order of their first cells, which name them.
        self.rows.sort();
        let is_hidden = |heading: &str| match heading {
            "NAMESPACE" => !has_namespaces,
            "VERSION" => !self.has_other_version && !output.is_wide(),
            "SETTINGS" => !self.has_settings || !output.is_wide(),
            _ => false,
        };
        let table =
            table::render(HEADINGS, self.rows.into_iter().map(|(_, row)| row), is_hidden, output);
        self.notes
            .iter()
            .filter(|_| !output.no_headers)
            .fold(table, |text, note| format!("{text}\nnote: {note}"))
    }
}
