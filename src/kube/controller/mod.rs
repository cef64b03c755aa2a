//! `readylatch controller`: notices a workload that can't start because of the sidecar, and takes
//! the sidecar out of it.
//!
//! Pods, Warning events and reports are watched, and `evidence` keeps what they say about us. Once a
//! second `back_out` looks at all of it and decides, and `actions` makes the calls. No pod depends on
//! the controller, so while it is down, nothing happens but that stuck pods stay stuck.

mod actions;
mod back_out;
mod evidence;
mod routes;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use clap::Args;
use k8s_openapi::api::core::v1::{Event, Pod as PodKind};
use tokio::{net::TcpListener, time::sleep};

use self::{
    actions::Actions,
    back_out::{Action, BackOut, DELETE_INTERVAL, Snapshot},
    evidence::{Pod, Reference, Warning},
    routes::{Caches, Metrics},
};
use super::{
    api_server::{self, ApiError, Cache, NotReady, Update, kind},
    inject::value_at,
    report, time,
    webhook::{Injector, Policy, PolicyFlags},
};
use crate::{
    api::{VERSION, terminal::CliError},
    config::Listen,
    sidecar::{
        log::LevelFlag,
        server::{HttpServer, Incoming, Mode, Signals, bind_port},
    },
};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// Serve /livez, /readyz and /metrics on this port of every address, or on IP:PORT
    #[arg(long, value_name = "ADDR", default_value = "8080")]
    health_listen: Listen,
    #[command(flatten)]
    log_level: LevelFlag,
    #[command(flatten, next_help_heading = "The same as the webhook's")]
    policy: PolicyFlags,
}

pub async fn run(arguments: Arguments) -> Result<(), CliError> {
    let policy = arguments.policy.into_policy()?;
    arguments.log_level.install(policy.log_format());
    let mut signals = Signals::listen().map_err(CliError::cannot_start)?;
    let client = api_server::connect().await.map_err(CliError::cannot_start)?;
    let (caches, metrics) =
        (Arc::new(watch(&client, &policy)), Metrics::new().map_err(CliError::cannot_start)?);
    let port = bind_port(arguments.health_listen).map_err(CliError::cannot_start)?;
    let port = TcpListener::from_std(port).map_err(CliError::cannot_start)?;
    let address = port.local_addr().map_err(CliError::cannot_start)?;
    tracing::info!(health = %address, version = VERSION, "listening");
    let health =
        HttpServer::new(routes::router(caches.clone(), metrics.clone()), Mode::OneCall(None));
    let back_out = BackOut::new(policy.backs_out, time::now());
    // We have the reports already, so the injector need not watch them too.
    let injector = Injector::start(Policy { backs_out: false, ..policy }, Some(&client));
    let controller =
        Controller { caches, back_out, actions: Actions { client, injector }, metrics };
    tokio::select! {
        never = controller.run() => match never {},
        never = health.accept(Incoming::on_port(port), || {}) => match never {},
        _ = signals.next() => tracing::info!("stopped"),
    }
    Ok(())
}

fn watch(client: &kube::Client, policy: &Policy) -> Caches {
    let (checks_quotas, policy) = (policy.reads_namespace_rules, policy.clone());
    let is_watched = move |object: &serde_json::Value| {
        value_at(object, "/metadata/namespace").as_str().is_some_and(|it| !policy.excludes(it))
    };
    let is_watched_too = is_watched.clone();
    let pod = move |Update { object, previous, .. }| {
        is_watched(&object).then(|| Pod::read(&object, previous))
    };
    let warning = move |Update { object, is_listed, .. }| {
        Warning::read(&object, time::now(), is_listed, checks_quotas)
            .filter(|_| is_watched_too(&object))
    };
    Caches {
        pods: Cache::watch(client, &kind::<PodKind>(), "", pod),
        warnings: Cache::watch(client, &kind::<Event>(), "type=Warning", warning),
        reports: report::watch(client),
    }
}

struct Controller {
    caches: Arc<Caches>,
    back_out: BackOut,
    actions: Actions,
    metrics: Metrics,
}

impl Controller {
    async fn run(mut self) -> ! {
        loop {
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
            sleep(DELETE_INTERVAL).await;
        }
    }

    fn decide(&mut self) -> Result<Vec<Action>, NotReady> {
        let Caches { pods, warnings, reports } = &*self.caches;
        let (pods, warnings, reports) = (pods.read()?, warnings.read()?, reports.read()?);
        let snapshot = Snapshot {
            pods: &pods.objects,
            warnings: &warnings.objects,
            reports: &reports.objects,
        };
        Ok(self.back_out.step(snapshot, time::now()))
    }

    async fn carry_out(&mut self, action: Action) -> Result<(), ApiError> {
        match action {
            Action::LookUp(reference) => {
                let owner = self.actions.look_up(&reference).await?;
                self.back_out.learn(reference.uid, owner, time::now());
            }
            Action::WriteReport { workload, version, marks, subject } => {
                let report = self.actions.write_report(&workload, version, &marks).await?;
                self.metrics.report_writes.inc();
                if let (Some(report), Some(mark), Some(subject)) = (report, marks.first(), subject)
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
        }
        Ok(())
    }
}
