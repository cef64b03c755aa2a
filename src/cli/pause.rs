//! `pause`, `drain` and `resume`.

use std::{env, time::Duration};

use clap::Args;

use super::{
    error::Failures,
    flags::SidecarFlags,
    screen::inert,
    target::{Cluster, TargetFlags, for_each_pod},
};
use crate::{
    api::{
        duration,
        probe::Probe,
        routes,
        terminal::{CliError, note, say},
        text,
    },
    kube::fleet::{
        KubectlError::{Exited, Forbidden},
        Output, Pod, PodError, drain, remote,
    },
};

const MAX_NAMED_WORKLOADS: usize = 5;
/// The start of a note that only someone who ran `kubectl exec` by hand needs.
const ONLY_THIS_POD: &str = "this covers only the pod";

#[derive(Args)]
pub struct Arguments {
    /// How long it lasts, such as 30m. The most is 24h
    #[arg(value_name = "D")]
    duration: String,
    /// Pause even the whole cluster. Drain even if a workload is left with no ready pod
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Common {
    /// A reason to show in the log and in `status`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    sidecar: SidecarFlags,
    #[command(flatten)]
    target: TargetFlags,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Pause(Duration),
    Drain { span: Duration, is_forced: bool },
    Resume,
}

pub async fn pause(arguments: Arguments) -> Result<(), CliError> {
    let (is_forced, (span, common)) = (arguments.force, arguments.split()?);
    if common.target.is_whole_cluster() && !is_forced {
        let why = "nothing was paused, because that would turn liveness off across the cluster; \
                   name a workload or a namespace, or add --force to do it anyway";
        return Err(CliError::Failed(why.into()));
    }
    run(Change::Pause(span), common).await
}

pub async fn drain(arguments: Arguments) -> Result<(), CliError> {
    let (is_forced, (span, common)) = (arguments.force, arguments.split()?);
    run(Change::Drain { span, is_forced }, common).await
}

pub async fn resume(common: Common) -> Result<(), CliError> {
    run(Change::Resume, common).await
}

impl Arguments {
    /// kubectl puts the target first, so `pause deploy/shop 30m` is understood too.
    fn split(self) -> Result<(Duration, Common), CliError> {
        let Self { mut duration, mut common, .. } = self;
        if let Some(last) = common.target.names.last_mut()
            && duration::parse(&duration).is_err()
            && (duration.contains('/') || duration::parse(last).is_ok())
        {
            std::mem::swap(&mut duration, last);
        }
        let place = format!("`{}`", text::one_line(&duration, 100));
        Ok((duration::parse_override(&duration).map_err(CliError::usage(place))?, common))
    }
}

impl Change {
    /// The probe that it acts through.
    fn probe(self) -> Option<Probe> {
        match self {
            Self::Pause(_) => Some(Probe::Liveness),
            Self::Drain { .. } => Some(Probe::Readiness),
            Self::Resume => None,
        }
    }

    /// The command, its route, and its duration.
    fn parts(self) -> (&'static str, &'static str, Option<Duration>) {
        match self {
            Self::Pause(span) => ("pause", routes::PAUSE, Some(span)),
            Self::Drain { span, .. } => ("drain", routes::DRAIN, Some(span)),
            Self::Resume => ("resume", routes::RESUME, None),
        }
    }
}

async fn run(change: Change, Common { reason, sidecar, target }: Common) -> Result<(), CliError> {
    let (reason, names_pods) = (reason.as_deref().and_then(text::quote), target.names_pods());
    match target.cluster(sidecar.container()?) {
        Some(cluster) if names_pods => in_cluster(change, reason, &cluster).await,
        Some(_) => Err(CliError::Usage(
            "say which pods, with a target such as deploy/shop, or with -l, -n or -A".into(),
        )),
        None => in_this_pod(change, reason, sidecar).await,
    }
}

async fn in_this_pod(
    change: Change,
    reason: Option<String>,
    sidecar: SidecarFlags,
) -> Result<(), CliError> {
    let (name, route, span) = change.parts();
    let ack = sidecar.client()?.control(route, span, reason).await?;
    if !ack.saved && span.is_some() {
        note("this is not on disk, so a restart of the sidecar would end it");
    }
    // `kubectl exec deploy/shop` picks one pod, and does not say which.
    if let (Ok(host), Ok(_)) = (env::var("HOSTNAME"), env::var("KUBERNETES_SERVICE_HOST")) {
        note(&format!(
            "{ONLY_THIS_POD} whose host name is {}; for a whole workload, give `readylatch {name}` \
             a target such as deploy/shop on your own machine",
            inert(&host)
        ));
    }
    say(&text::inert_lines(&format!("{}: {}", ack.container, ack.message)))
}

async fn in_cluster(
    change: Change,
    reason: Option<String>,
    cluster: &Cluster,
) -> Result<(), CliError> {
    let (kubectl, (name, _, span)) = (&cluster.kubectl, change.parts());
    // One after the other, so that the user is asked to log in only once.
    let (pods, user) = (cluster.pods().await?, kubectl.user().await);
    if let Change::Drain { is_forced: false, .. } = change {
        refuse_to_cut_off(cluster, &pods).await?;
    }
    let reason = format!("--reason={}", remote::signed_reason(reason.as_deref(), user.as_deref()));
    let span = span.map(duration::exact);
    let command =
        Vec::from_iter([Some(name), span.as_deref(), Some(&reason)].into_iter().flatten());

    let (mut failures, mut has_changed) = (Failures::among(&pods), false);
    let call = |pod| remote::change(kubectl, pod, &command, change.probe(), cluster.container());
    for_each_pod(&pods, call, |pod, results| {
        for result in results {
            match &result {
                Ok(_) => has_changed = true,
                // It has nothing to resume.
                Err(error) if change == Change::Resume && !error.is_failure() => continue,
                Err(PodError::Ended(_)) => {}
                Err(error) => failures.add(pod, error),
            }
            report(&cluster.name_of(pod), &result);
        }
        Ok(())
    })
    .await?;
    if has_changed && change != Change::Resume {
        note(&format!("the {name} does not cover pods that are created later"));
    }
    failures.into_result()
}

async fn refuse_to_cut_off(cluster: &Cluster, pods: &[Pod]) -> Result<(), CliError> {
    let workloads = drain::cut_off(&cluster.kubectl, &cluster.target, pods).await?;
    let (named, others) = workloads.split_at(workloads.len().min(MAX_NAMED_WORKLOADS));
    let others = (!others.is_empty()).then(|| format!(" and {} other workloads", others.len()));
    let names = named.join(", ") + &others.unwrap_or_default();
    match workloads.is_empty() {
        true => Ok(()),
        false => Err(CliError::Failed(format!(
            "nothing was drained, because no ready pod would be left of {names}; add --force to do it anyway"
        ))),
    }
}

fn report(pod: &str, result: &Result<Output, PodError>) {
    let Output { stdout, stderr } = match result {
        Ok(output) => output,
        Err(error) => {
            return note(&format!("pod {pod} {}: {}", outcome(error), inert(&error.to_string())));
        }
    };
    // A closed pipe must not leave the other pods unchanged.
    say(&format!("pod {pod}, container {}", inert(stdout))).ok();
    let mut notes = stderr.lines().filter_map(|line| line.strip_prefix("readylatch: "));
    if let Some(said) = notes.find(|said| !said.starts_with(ONLY_THIS_POD)) {
        note(&format!("pod {pod}: {}", inert(said)));
    }
}

/// A call that was cut off may have reached the sidecar.
fn outcome(error: &PodError) -> &'static str {
    match error {
        PodError::NoSidecar(_) => "has no sidecar, and was not changed",
        PodError::Pending(_) => "is pending, and was not changed",
        PodError::Ended(_)
        | PodError::SidecarDown(_)
        | PodError::Kubectl(Forbidden(_) | Exited { code: 2, .. }) => "was not changed",
        // The pod's own message follows, and says which it was.
        PodError::Kubectl(Exited { code: 1, .. }) => "failed",
        PodError::Kubectl(_) => "may not have been changed",
    }
}
