//! `readylatch controller`: records every restart, takes the sidecar out of a workload that can't start
//! with it, and answers the hold on peers.
//!
//! Pods, events and reports are watched. Once a second the `reconciler` looks at all of it and decides,
//! and `actions` makes the calls. No pod depends on the controller. While it is down, nothing is recorded
//! or held, and stuck pods stay stuck.
//!
//! | job | what is seen | what is decided |
//! |---|---|---|
//! | backing out | `evidence`, `events` | `stuck`, `back_out` |
//! | the history | `runs`, `events` | `diagnosis`, `recorder`, `entries` |
//! | the hold on peers | `peers`, `tokens` | `canary` |

mod actions;
mod back_out;
mod canary;
mod diagnosis;
mod entries;
mod events;
mod evidence;
mod peers;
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

use std::{
    pin::pin,
    sync::{Arc, mpsc},
    time::Duration,
};

use clap::Args;
use k8s_openapi::api::core::v1::{Event, Pod};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

use self::{
    actions::Actions,
    back_out::DELETE_INTERVAL,
    events::{Killing, Pull, Warning},
    evidence::TrackedPod,
    peers::Peers,
    reconciler::Reconciler,
    reference::{Reference, WorkloadId},
    routes::{Caches, Metrics},
    runs::{RunEvent, Sighting},
    step::{Action, Snapshot},
};
use super::{
    api_server::{self, ApiError, NotReady, kind},
    cache::{Cache, Update},
    inject::value_at,
    report::{self, Restarts},
    time, view,
    webhook::{Injector, Policy, PolicyFlags},
};
use crate::{
    api::{VERSION, terminal::CliError},
    config::Listen,
    sidecar::{
        log::{Format, LevelFlag},
        server::{HttpServer, Incoming, Mode, Signals, bind_port},
    },
};

/// A restart waits for its events, and then for its report's turn.
const MAX_FLUSH_TIME: Duration = Duration::from_secs(20);

/// A new install finds last week's restarts, and no alert should fire for those.
const MAX_AGE_IN_METRICS: Duration = Duration::from_secs(3600);

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// Serve /livez, /readyz, /metrics and the hold on peers on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "8080")]
    health_listen: Listen,
    #[command(flatten)]
    log_level: LevelFlag,
    #[command(flatten, next_help_heading = "The same as the webhook's")]
    policy: PolicyFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let policy = arguments.policy.into_policy()?;
    arguments.log_level.install(Format::Json);
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    let client = api_server::connect().await.map_err(CliError::cannot_start)?;
    let (sender, run_events) = mpsc::channel();
    let (caches, metrics) = (
        Arc::new(watch(&client, &policy, sender)),
        Metrics::new().map_err(CliError::cannot_start)?,
    );
    let port = bind_port(arguments.health_listen).map_err(CliError::cannot_start)?;
    let port = TcpListener::from_std(port).map_err(CliError::cannot_start)?;
    let address = port.local_addr().map_err(CliError::cannot_start)?;
    tracing::info!(health = %address, version = VERSION, "listening");
    let peers = Peers::new(caches.clone(), client.clone());
    let router = routes::router(caches.clone(), metrics.clone()).merge(peers.clone().router());
    let health = HttpServer::new(router, Mode::OneCall(None));
    let reconciler = Reconciler::new(policy.backs_out, time::now());
    // We have the reports already, so the injector need not watch them too.
    let injector = Injector::start(Policy { backs_out: false, ..policy }, Some(&client));
    let mut controller = Controller {
        caches,
        run_events,
        peers,
        reconciler,
        actions: Actions { client, injector },
        metrics,
    };
    let run_and_stop = async {
        let mut signal = pin!(signals.next());
        while timeout(DELETE_INTERVAL, &mut signal).await.is_err() {
            controller.step().await;
        }
        timeout(MAX_FLUSH_TIME, controller.flush()).await.ok();
    };
    tokio::select! {
        () = run_and_stop => tracing::info!("stopped"),
        never = health.accept(Incoming::on_port(port), || {}) => match never {},
    }
    Ok(())
}

/// A pod may be deleted just after a restart, so each restart is sent to `run_events` and not left in the pod's cache entry.
fn watch(client: &kube::Client, policy: &Policy, run_events: mpsc::Sender<RunEvent>) -> Caches {
    let (checks_quotas, policy) = (policy.reads_namespace_rules, policy.clone());
    let is_watched = move |object: &serde_json::Value| {
        value_at(object, "/metadata/namespace").as_str().is_some_and(|it| !policy.excludes(it))
    };
    let [of_pod, of_warning, of_killing] = [(); 3].map(|()| is_watched.clone());
    let pod = move |Update { object, previous, is_listed }| {
        let sighting = Sighting {
            object: Some(&object).filter(|it| of_pod(it))?,
            is_listed,
            now: time::now(),
        };
        let (pod, found) = TrackedPod::follow(previous, sighting);
        found.into_iter().for_each(|it| drop(run_events.send(it)));
        Some(pod)
    };
    let warning = move |Update { object, previous, is_listed }| {
        let warning = Warning::read(&object, time::now(), is_listed, checks_quotas)?;
        of_warning(&object).then(|| warning.after(previous))
    };
    let killing = move |Update { object, previous, .. }| {
        Killing::read(&object, previous).filter(|_| of_killing(&object))
    };
    Caches {
        pods: Cache::watch(client, &kind::<Pod>(), None, pod),
        warnings: Cache::watch(client, &kind::<Event>(), Some("type=Warning".into()), warning),
        killings: Cache::watch(client, &kind::<Event>(), Some("reason=Killing".into()), killing),
        // A pull for an excluded namespace holds up the others too.
        pulls: Cache::watch(client, &kind::<Event>(), Some("reason=Pulling".into()), |it| {
            Pull::read(&it.object)
        }),
        reports: Cache::watch(client, &report::kind(), None, |update| {
            Some(view::of(&update.object))
        }),
    }
}

struct Controller {
    caches: Arc<Caches>,
    run_events: mpsc::Receiver<RunEvent>,
    peers: Arc<Peers>,
    reconciler: Reconciler,
    actions: Actions,
    metrics: Metrics,
}

impl Controller {
    async fn step(&mut self) {
        // The caches log why they are not ready.
        for action in self.decide().unwrap_or_default() {
            match self.carry_out(action).await {
                // The next decision is made on what has changed.
                Err(error) if error.is_conflict() || error.is_not_found() => {}
                Err(error) => {
                    self.metrics.errors.inc();
                    tracing::error!("{error}");
                }
                Ok(()) => {}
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
        let (Caches { pods, warnings, killings, pulls, reports }, now) =
            (&*self.caches, time::now());
        self.run_events.try_iter().for_each(|event| self.reconciler.recorder.hear(event, now));
        let injector = &self.actions.injector;
        injector.check_caches()?;
        let (pods, warnings, killings, pulls, reports) =
            (pods.read()?, warnings.read()?, killings.read()?, pulls.read()?, reports.read()?);
        for (workload, spared) in self.peers.sweep(&pods.objects, now) {
            self.reconciler.recorder.hear_of_spared(workload, spared, now);
        }
        let snapshot = Snapshot {
            pods: &pods.objects,
            warnings: &warnings.objects,
            killings: &killings.objects,
            pulls: &pulls.objects,
            reports: &reports.objects,
            withholds_text: &|namespace| {
                !injector
                    .setting_in(namespace, "detail")
                    .is_ok_and(|it| it.as_deref() != Some("cause"))
            },
        };
        Ok(self.reconciler.step(snapshot, now))
    }

    async fn carry_out(&mut self, action: Action) -> Result<(), ApiError> {
        match action {
            Action::LookUp(reference) => {
                let owner = self.actions.look_up(&reference).await?;
                self.reconciler.back_out.learn(&reference, owner, time::now());
            }
            Action::WriteReport { workload, version, status, subject } => {
                let report = self.actions.write_report(&workload, version, status).await?;
                self.metrics.report_writes.inc();
                if let (Some(report), Some(subject)) = (report, subject)
                    && let Some(mark) = report.status.marks.first()
                {
                    let (namespace, state) = (&workload.report.0, <&str>::from(mark.state));
                    tracing::warn!(
                        namespace,
                        workload = workload.title,
                        state,
                        "{}",
                        report.explain(mark)
                    );
                    self.actions.record_event(&report, mark, subject).await?;
                }
            }
            Action::DeletePod { pod, version } => {
                self.actions.delete_pod(&pod, version).await?;
                self.metrics.deleted_pods.inc();
                let Reference { namespace, name, .. } = pod;
                tracing::info!(
                    namespace,
                    pod = name,
                    "deleted, to be replaced without the sidecar"
                );
            }
            Action::Announce(WorkloadId { report: (namespace, _), title: workload }, restarts) => {
                let Restarts {
                    pod, container, first_at, at, count, cause, exit_code, message, ..
                } = restarts;
                let (at, cause): (_, &str) = (time::timestamp(at), cause.into());
                if time::now() < first_at + MAX_AGE_IN_METRICS {
                    self.metrics.count_restarts([&namespace, &workload, &container, cause], count);
                }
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
        Ok(())
    }
}
