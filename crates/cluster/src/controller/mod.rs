//! `readylatch controller`: records every restart, takes the sidecar out of a workload that can't start
//! with it, and answers the hold on peers.
//!
//! Pods, events and reports are watched. Once a second the `reconciler` looks at all of it and decides,
//! and `actions` makes the calls. No pod depends on the controller. While it is down, nothing is recorded
//! or held, and stuck pods stay stuck.
//!
//! | job | what is seen | what is decided |
//! |---|---|---|
//! | backing out | `tracked_pod`, `events` | `stuck`, `back_out`, `trial` |
//! | the history | `runs`, `events` | `diagnosis`, `recorder`, `entries`, `quota` |
//! | the hold on peers | `peers`, `tokens` | `canary` |

mod actions;
mod back_out;
mod canary;
mod diagnosis;
mod entries;
mod events;
mod peers;
mod quota;
mod reconciler;
mod recorder;
mod reference;
mod routes;
mod runs;
mod step;
mod stuck;
#[cfg(test)]
mod tests;
mod tokens;
mod tracked_pod;
mod trial;

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{Arc, mpsc},
    time::Duration,
};

use clap::Args;
use inject::{value_at, view};
use k8s_openapi::api::core::v1;
use model::{VERSION, config::Listen};
use runtime::{
    Signals,
    log::{LevelFlag, LogFormat},
    terminal::CliError,
};
use tokio::time::{sleep, timeout};

pub(crate) use self::events::{Event, ProbeFailure};
use self::{
    actions::Actions,
    back_out::DELETE_INTERVAL,
    peers::Peers,
    reconciler::Reconciler,
    reference::WorkloadId,
    routes::{Caches, ControllerMetrics},
    runs::{PodUpdate, RunEvent},
    step::{Action, NewBackOuts, Notice, Snapshot},
    tracked_pod::TrackedPod,
};
use super::{
    api_server::{self, ApiError, NotReady, kind},
    cache::{Cache, Update},
    report::{self, BackOutState, Report, Restarts, SEVERAL},
    server::{Server, health_routes},
    time,
    webhook::{Injector, Policy, PolicyFlags},
};

/// A restart waits for its events, and then for its report's turn.
const MAX_FLUSH_TIME: Duration = Duration::from_secs(25);

/// A new install finds last week's restarts, and no alert should fire for those.
const MAX_AGE_IN_METRICS: Duration = Duration::from_secs(3600);

#[derive(Args)]
#[group(skip)]
pub struct ControllerArguments {
    /// Serve /livez, /readyz, /metrics and the hold on peers on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "8080")]
    health_listen: Listen,
    #[command(flatten)]
    log_level: LevelFlag,
    #[command(flatten, next_help_heading = "The same as the webhook's")]
    policy: PolicyFlags,
}

pub(crate) async fn run(arguments: ControllerArguments) -> Result<(), CliError> {
    let policy = arguments.policy.into_policy()?;
    arguments.log_level.install(LogFormat::Json);
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    let client = api_server::connect().await.map_err(CliError::cannot_start)?;
    let (sender, run_events) = mpsc::channel();
    let caches = Arc::new(watch(&client, &policy, sender));
    let metrics = Arc::new(ControllerMetrics::new(caches.clone()).map_err(CliError::cannot_start)?);
    let peers = Peers::new(caches.clone(), client.clone());
    let routes = health_routes(metrics.clone()).merge(peers.clone().router());
    let server = Server::bind(arguments.health_listen, routes, None)?;
    tracing::info!(health = %server.address, version = VERSION, "listening");
    let reconciler = Reconciler::new(policy.backs_out, time::now());
    let actions = Actions { client, injector: caches.injector.clone() };
    let mut controller = Controller { caches, run_events, peers, reconciler, actions, metrics };
    let run_and_stop = async {
        let mut signal = pin!(signals.next());
        while timeout(DELETE_INTERVAL, &mut signal).await.is_err() {
            controller.step().await;
        }
        timeout(MAX_FLUSH_TIME, controller.flush()).await.ok();
    };
    server.serve_during(run_and_stop).await;
    tracing::info!("stopped");
    Ok(())
}

/// A pod may be deleted just after a restart, so each restart is sent to `run_events` and not left in the pod's cache entry.
fn watch(client: &kube::Client, policy: &Policy, run_events: mpsc::Sender<RunEvent>) -> Caches {
    // We have the reports already, so the injector need not watch them too.
    let injector = Injector::start(Policy { backs_out: false, ..policy.clone() }, Some(client));
    let policy = policy.clone();
    let is_watched = move |object: &serde_json::Value| {
        value_at(object, "/metadata/namespace").as_str().is_some_and(|it| !policy.excludes(it))
    };
    let is_pod_watched = is_watched.clone();
    let pod = move |Update { object, previous, is_listed }| {
        let object = Some(&object).filter(|it| is_pod_watched(it))?;
        let (pod, found) =
            TrackedPod::follow(previous, PodUpdate { object, is_listed, now: time::now() });
        found.into_iter().for_each(|it| drop(run_events.send(it)));
        Some(pod)
    };
    let event = move |Update { object, previous, .. }| {
        Event::read(Some(&object).filter(|it| is_watched(it))?, previous, time::now())
    };
    let report = |update: Update<_>| Some(view::of::<Report>(&update.object).into());
    Caches {
        pods: Cache::watch(client, &kind::<v1::Pod>(), None, pod),
        // A selector can't name several reasons, and would leave a quiet watch to expire.
        events: Cache::watch(client, &kind::<v1::Event>(), None, event),
        reports: Cache::watch(client, &report::kind(), None, report),
        injector: Arc::new(injector),
    }
}

struct Controller {
    caches: Arc<Caches>,
    run_events: mpsc::Receiver<RunEvent>,
    peers: Arc<Peers>,
    reconciler: Reconciler,
    actions: Actions,
    metrics: Arc<ControllerMetrics>,
}

impl Controller {
    async fn step(&mut self) {
        // The caches log why they are not ready.
        let mut actions = VecDeque::from(self.decide().unwrap_or_default());
        while let Some(action) = actions.pop_front() {
            match self.carry_out(&action).await {
                Ok(sequel) => actions.extend(sequel),
                // The object has gone or changed since we read it, and the next decision takes that in.
                Err(ApiError::Refused { status: 404 | 409, .. }) => {}
                Err(error @ ApiError::Refused { status: 403, .. }) => {
                    tracing::warn!("giving up, because {error}");
                    self.reconciler.give_up(&action, time::now());
                }
                Err(error) => {
                    self.metrics.errors.inc();
                    tracing::error!("{error}");
                }
            }
        }
        self.metrics.drop_idle_series();
    }

    /// The next controller would not see the restarts of a pod that has gone, so we write them first.
    async fn flush(&mut self) {
        self.step().await;
        while self.reconciler.recorder.has_unwritten() {
            sleep(DELETE_INTERVAL).await;
            self.step().await;
        }
    }

    fn decide(&mut self) -> Result<Vec<Action>, NotReady> {
        let (Caches { pods, events, reports, injector }, now) = (&*self.caches, time::now());
        self.run_events.try_iter().for_each(|event| self.reconciler.recorder.hear(event, now));
        injector.check_caches()?;
        let (pods, events, reports) = (pods.read()?, events.read()?, reports.read()?);
        let snapshot = Snapshot {
            pods: &pods.objects,
            events: &events.objects,
            events_until: now.saturating_sub(events.silent_for()),
            reports: &reports.objects,
            withholds_text: &|namespace| {
                !injector
                    .setting_in(namespace, "detail")
                    .is_ok_and(|it| it.as_deref() != Some("cause"))
            },
        };
        for (workload, spared) in self.peers.sweep(&pods.objects, now) {
            self.reconciler.recorder.hear_of_spared(&workload, spared, snapshot, now);
        }
        Ok([self.reconciler.step(snapshot, now), self.peers.news(&pods.objects, now)].concat())
    }

    /// Returns the action that has to follow, if there is one.
    async fn carry_out(&mut self, action: &Action) -> Result<Option<Action>, ApiError> {
        match action {
            Action::LookUp(reference) => {
                let owner = self.actions.look_up(reference).await?;
                self.reconciler.planner.learn(reference, owner, time::now());
            }
            Action::UpdateReport(workload, back_outs) => {
                return self.update_report(workload, back_outs.as_ref()).await;
            }
            Action::RecordEvent(workload, notice) => {
                self.actions.record_event(workload, notice).await?;
            }
            Action::DeletePod(version) => {
                if self.actions.is_current(version).await? {
                    self.actions.delete_pod(version).await?;
                    self.metrics.deleted_pods.inc();
                    let (namespace, pod) = (&version.pod.namespace, &version.pod.name);
                    tracing::info!(namespace, pod, "deleted, so that its owner replaces it");
                }
            }
            Action::Announce(workload, restarts) => self.announce(workload, restarts),
        }
        Ok(None)
    }

    async fn update_report(
        &mut self,
        workload: &WorkloadId,
        mut back_outs: Option<&NewBackOuts>,
    ) -> Result<Option<Action>, ApiError> {
        let (version, found) = match self.actions.read_report(workload).await? {
            Some(report) => (report.metadata.resource_version, Some(report.status)),
            None => (None, None),
        };
        let status = found.clone().unwrap_or_default();
        // The back-outs were decided on caches, which may be behind.
        back_outs.take_if(|it| it.found != status.back_outs);
        if let Some(pod) = back_outs.and_then(|it| it.pod.as_ref())
            && !self.actions.is_current(pod).await?
        {
            back_outs = None;
        }
        let status = {
            let (back_outs, pods) =
                (back_outs.map(|it| it.back_outs.clone()), self.caches.pods.read()?);
            self.reconciler.revise(workload, status, back_outs, &pods.objects, time::now())
        };
        if status != found {
            self.actions.write_report(workload, version, status.as_ref()).await?;
            self.metrics.report_writes.inc();
        }
        self.reconciler.recorder.confirm(workload, &status.unwrap_or_default(), time::now());
        Ok(back_outs.and_then(|NewBackOuts { back_outs, subject, .. }| {
            let (back_out, subject) = (back_outs.first()?, subject.clone()?);
            let (namespace, state) = (&workload.report.0, <&str>::from(back_out.state));
            let message = back_out.explain(&workload.report);
            tracing::warn!(namespace, workload = workload.title, state, "{message}");
            let reason = match back_out.state {
                BackOutState::BackedOut => "SidecarBackedOut",
                BackOutState::Reported => "SidecarBlocksStart",
                // A suspicion is no reason to call anybody.
                BackOutState::Testing | BackOutState::Withdrawn | BackOutState::Lapsed => {
                    return None;
                }
            };
            Some(Action::RecordEvent(
                workload.clone(),
                Notice { kind: "Warning", reason, message, subject },
            ))
        }))
    }

    fn announce(&self, workload: &WorkloadId, restarts: &Restarts) {
        let Restarts { pod, container, first_at, at, count, cause, exit_code, message, .. } =
            restarts;
        let (namespace, cause): (_, &str) = (&workload.report.0, (*cause).into());
        if time::now() < *first_at + MAX_AGE_IN_METRICS {
            // A container may have a one-off name, like its pod.
            let container = if workload.is_shared() { SEVERAL } else { container };
            let clean = if cause == "exited" && *exit_code == Some(0) { "true" } else { "false" };
            self.metrics
                .count_restarts([namespace, &workload.title, container, cause, clean], *count);
        }
        let (workload, at) = (&workload.title, time::timestamp(*at));
        tracing::info!(
            restart = true,
            namespace,
            workload,
            pod,
            container,
            at,
            count,
            cause,
            exit_code,
            "{message}"
        );
    }
}
