//! `dump`, `pause`, `drain` and `resume` for pods in a cluster: what they do, and what they print.
//! `status` shares its way through the pods with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, IsTerminal, Write},
    pin::pin,
};

use futures_util::{StreamExt, stream};
use model::{
    Intervention, Phase, Probe, duration,
    text::{self, inert_line},
};
use runtime::terminal::{CliError, note, say};

use super::{
    kubectl::{
        CALLS_AT_ONCE, Kubectl,
        KubectlError::{self, Exited, Forbidden},
    },
    remote::{self, PodError, side_by_side},
    target::{Target, TargetError},
};
use crate::pod::LivePod;

const CLEAR_LINE: &str = "\r\x1b[K";

/// Returns how many pods had dumps.
pub async fn dump(target: &Target) -> Result<usize, CliError> {
    let pods = pods_of(target).await?;
    let (mut failures, mut count) = (Failures::among(&pods), 0);
    let call = |pod| remote::dump(&target.kubectl, pod, target.container());
    for_each_pod(&pods, call, |pod, result| {
        let name = target.name_of(pod);
        match result {
            Ok(None) => {}
            Ok(Some(dumps)) => {
                count += 1;
                say(&text::inert_lines(&format!("==> pod {name} <==\n{}\n", dumps.trim_end())))?;
            }
            Err(error) => {
                note(&format!("pod {name}: {}", inert_line(&error.to_string())));
                failures.add(pod, &error);
            }
        }
        Ok(())
    })
    .await?;
    failures.into_result().map(|()| count)
}

/// `pause`, `drain` or `resume`.
pub async fn intervene(
    target: &Target,
    what: Intervention,
    reason: Option<&str>,
    is_forced: bool,
) -> Result<(), CliError> {
    let (kubectl, (name, _, span)) = (&target.kubectl, what.parts());
    let probe = match what {
        Intervention::Pause(_) => Some(Probe::Liveness),
        Intervention::Drain(_) => Some(Probe::Readiness),
        Intervention::Resume => None,
    };
    if !target.names_pods() {
        let why = "say which pods, with a target such as deploy/shop, or with -l, -n or -A";
        return Err(CliError::Usage(why.into()));
    }
    let is_whole_cluster = target.spans_namespaces() && target.selector.is_none();
    if matches!(what, Intervention::Pause(_)) && is_whole_cluster && !is_forced {
        let why = "nothing was paused, because that would turn liveness off across the cluster; \
                   name a workload or a namespace, or add --force to do it anyway";
        return Err(CliError::Failed(why.into()));
    }
    // One after the other, so that the user is asked to log in only once.
    let (pods, user) = (pods_of(target).await?, kubectl.user().await);
    if matches!(what, Intervention::Drain(_)) && !is_forced {
        refuse_to_cut_off(target, &pods).await?;
    }
    let reason = format!("--reason={}", remote::signed_reason(reason, user.as_deref()));
    let span = span.map(duration::exact);
    let command =
        Vec::from_iter([Some(name), span.as_deref(), Some(&reason)].into_iter().flatten());
    let (mut failures, mut has_changed) = (Failures::among(&pods), false);
    let call = |pod| remote::change(kubectl, pod, &command, probe, target.container());
    for_each_pod(&pods, call, |pod, results| {
        let name = target.name_of(pod);
        for result in results {
            match result {
                Ok(output) => {
                    has_changed = true;
                    // A closed pipe must not leave the other pods unchanged.
                    say(&format!("pod {name}, container {}", inert_line(&output))).ok();
                }
                // A pod with no running sidecar has nothing to resume.
                Err(error) if what == Intervention::Resume && !error.is_failure() => {}
                Err(error) => {
                    note(&format!(
                        "pod {name} {}: {}",
                        outcome(&error),
                        inert_line(&error.to_string())
                    ));
                    if !matches!(error, PodError::Ended(_)) {
                        failures.add(pod, &error);
                    }
                }
            }
        }
        Ok(())
    })
    .await?;
    if has_changed && what != Intervention::Resume {
        note(&format!("the {name} does not cover pods that are created later"));
    }
    failures.into_result()
}

/// A call that was cut off may have reached the sidecar.
fn outcome(error: &PodError) -> &'static str {
    match error {
        PodError::NoSidecar(_) => "has no sidecar, and was not changed",
        PodError::Pending(_) => "is pending, and was not changed",
        PodError::Ended(_)
        | PodError::SidecarDown(_)
        | PodError::NotInLog(_)
        | PodError::NotOurProbe(_)
        | PodError::Kubectl(Forbidden(_) | Exited { code: 2, .. }) => "was not changed",
        // The pod's own message follows, and says which it was.
        PodError::Kubectl(Exited { code: 1, .. }) => "failed",
        PodError::Kubectl(_) => "may not have been changed",
    }
}

pub(super) async fn pods_of(target: &Target) -> Result<Vec<LivePod>, CliError> {
    target.find().await.map_err(|error| match error {
        TargetError::NoMatch | TargetError::NoSidecars if !target.spans_namespaces() => {
            CliError::Failed(format!("{error}; look elsewhere with -n or -A"))
        }
        other => other.into(),
    })
}

/// Makes the call for each pod, and passes on each result as it comes. On a terminal, a line on
/// standard error counts them meanwhile.
pub(super) async fn for_each_pod<'a, T, F: Future<Output = T>>(
    pods: &'a [LivePod],
    call: impl Fn(&'a LivePod) -> F,
    mut on_result: impl FnMut(&'a LivePod, T) -> Result<(), CliError>,
) -> Result<(), CliError> {
    let show = |line: &str| {
        if io::stderr().is_terminal() {
            write!(io::stderr(), "{CLEAR_LINE}{line}").ok();
        }
    };
    let mut results = pin!(remote::side_by_side(pods, call));
    for done in 0..pods.len() {
        show(&format!("{done} of {} pods done", pods.len()));
        let next = results.next().await;
        show("");
        next.map_or(Ok(()), |(pod, result)| on_result(pod, result))?;
    }
    Ok(())
}

impl From<KubectlError> for CliError {
    fn from(error: KubectlError) -> Self {
        Self::Failed(format!("{error}{}", way_out(&error)))
    }
}

impl From<TargetError> for CliError {
    fn from(error: TargetError) -> Self {
        Self::Failed(match error {
            TargetError::Kubectl(error) => return error.into(),
            TargetError::NoSelector(_) => {
                format!("{error}; name a workload, a Service or a pod, or use -l")
            }
            _ => inert_line(&error.to_string()),
        })
    }
}

fn way_out(error: &KubectlError) -> &'static str {
    match error {
        KubectlError::Missing => "; install it, because we reach pods through it",
        KubectlError::Forbidden(_) => {
            "; you need the rights to get the target, to list pods, and to get pods and create pods/exec"
        }
        KubectlError::TimedOut(_) => "; --request-timeout gives each call more time",
        _ => "",
    }
}

/// The pods for which a command has failed. Each has been named already, and this sums them up.
pub(super) struct Failures<'a> {
    pods: &'a [LivePod],
    failed: BTreeSet<(&'a str, &'a str)>,
    ways_out: BTreeSet<&'static str>,
}

impl<'a> Failures<'a> {
    pub(super) fn among(pods: &'a [LivePod]) -> Self {
        Self { pods, failed: BTreeSet::new(), ways_out: BTreeSet::new() }
    }

    pub(super) fn add(&mut self, pod: &'a LivePod, error: &PodError) {
        self.failed.insert((&pod.metadata.namespace, &pod.metadata.name));
        if let PodError::Kubectl(error) = error {
            self.ways_out.insert(way_out(error));
        }
    }

    pub(super) fn into_result(self) -> Result<(), CliError> {
        if !self.pods.iter().any(LivePod::has_sidecar) {
            return Err(CliError::Failed("none of these pods has the sidecar".into()));
        }
        let (total, ways_out) = (self.pods.len(), String::from_iter(self.ways_out));
        match self.failed.len() {
            0 => Ok(()),
            count => Err(CliError::Failed(format!("failed for {count} of {total} pods{ways_out}"))),
        }
    }
}

/// Fails if a workload would have no ready pod left once `pods` are drained.
async fn refuse_to_cut_off(target: &Target, pods: &[LivePod]) -> Result<(), CliError> {
    let drained = || pods.iter().filter(|pod| pod.has_sidecar());
    let names = BTreeSet::from_iter(drained().map(|pod| (pod.workload(), &pod.metadata.name)));
    let all = target.pods(None).await?;
    let mut others = BTreeMap::from_iter(drained().map(|pod| (pod.workload(), Vec::new())));
    for pod in all.iter().filter(|pod| pod.is_ready()) {
        if !names.contains(&(pod.workload(), &pod.metadata.name)) {
            others.get_mut(&pod.workload()).into_iter().for_each(|others| others.push(pod));
        }
    }
    let verdicts = stream::iter(others).map(async |(workload, others)| {
        let answers = side_by_side(others, |pod| stays_ready(&target.kubectl, pod));
        (workload, pin!(answers).any(async |(_, stays_ready)| stays_ready).await)
    });
    let verdicts: Vec<_> = verdicts.buffer_unordered(CALLS_AT_ONCE).collect().await;
    let cut_off = BTreeSet::from_iter(verdicts.into_iter().filter(|it| !it.1).map(|it| it.0));
    if cut_off.is_empty() {
        return Ok(());
    }
    let names = text::first_few(&Vec::from_iter(cut_off.iter().map(ToString::to_string)));
    Err(CliError::Failed(format!(
        "nothing was drained, because no ready pod would be left of {names}; add --force to do it anyway"
    )))
}

/// A pod that was drained or has broken a moment ago is Ready until its probe has failed often
/// enough, so we ask its sidecar. One that does not answer can't be counted on.
async fn stays_ready(kubectl: &Kubectl, pod: &LivePod) -> bool {
    match remote::status(kubectl, pod, None).await {
        Ok(status) => status.containers.iter().all(|container| {
            let fails = |probe| container.failure(probe).is_some();
            container.phase != Phase::Down
                && container.drain.is_none()
                && !fails(Probe::Readiness)
                && !fails(Probe::Liveness)
        }),
        Err(error) => matches!(error, PodError::NoSidecar(_)),
    }
}
