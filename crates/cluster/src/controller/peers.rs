//! Answers the sidecars that have the hold on peers. The token says which pod calls, the cache of pods
//! says who its peers are, and `canary` decides.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Router,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, header::AUTHORIZATION},
    response::{IntoResponse, Response},
    routing::post,
};
use model::peers::{Call, ROUTE, Verdict};
use runtime::{lock, server::Caller};
use serde_json::json;

use super::{
    canary::{Group, HoldNews, ProbeTiming, Replica},
    reference::WorkloadId,
    routes::Caches,
    step::{Action, Notice, pods_of},
    tokens::{BoundTo, Claims, TokenError, Tokens},
    tracked_pod::TrackedPod,
};
use crate::{
    api_server::NotReady,
    cache::Objects,
    report::Spared,
    time::{self, UnixTime},
};

pub(crate) struct Peers {
    caches: Arc<Caches>,
    tokens: Arc<Tokens>,
    /// By workload and container.
    groups: Mutex<BTreeMap<(WorkloadId, String), Group>>,
}

#[derive(Debug, thiserror::Error)]
enum PeersError {
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    NotReady(#[from] NotReady),
}

impl IntoResponse for PeersError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Token(TokenError::Invalid) => StatusCode::UNAUTHORIZED,
            Self::Token(TokenError::TooMany) => StatusCode::TOO_MANY_REQUESTS,
            Self::Token(TokenError::Api(_)) | Self::NotReady(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, format!("{self}\n")).into_response()
    }
}

async fn answer(
    State(peers): State<Arc<Peers>>,
    Extension(caller): Extension<Caller>,
    Query(call): Query<Call>,
    headers: HeaderMap,
) -> Result<String, PeersError> {
    let token = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
    let (token, claims) = token.zip(token.and_then(Claims::of)).ok_or(TokenError::Invalid)?;
    find(&peers.caches.pods.read()?.objects, &claims.bound_to, &call.container)?;
    peers.tokens.clone().verify(token.into(), claims.clone(), caller.address).await?;
    Ok(json!(peers.decide(&claims.bound_to, &call)?).to_string())
}

impl Peers {
    pub(crate) fn new(caches: Arc<Caches>, client: kube::Client) -> Arc<Self> {
        Arc::new(Self { caches, tokens: Tokens::new(client).into(), groups: Mutex::default() })
    }

    pub(crate) fn router(self: Arc<Self>) -> Router {
        Router::new().route(ROUTE, post(answer)).with_state(self)
    }

    fn decide(&self, caller: &BoundTo, call: &Call) -> Result<Option<Verdict>, PeersError> {
        let Call { container, is_booting, is_alive, canary, canary_run } = call;
        let pods = &self.caches.pods.read()?.objects;
        let (pod, caller, timing) = find(pods, caller, container)?;
        let mut groups = lock(&self.groups);
        let group = groups.entry((pod.workload.clone(), container.into())).or_default();
        if *is_booting {
            group.report_boot(caller, *is_alive, time::now());
            return Ok(None);
        }
        let replicas =
            Vec::from_iter(pods_of(pods, &pod.workload).filter_map(|it| it.replica(container)));
        let canary = replicas.iter().find(|it| Some(it.name) == canary.as_deref());
        if let Some((canary, run)) = canary.zip(*canary_run) {
            group.resume(caller, canary, run, timing, time::now());
        }
        Ok(Some(group.report(caller, timing, &replicas, time::now())))
    }

    /// An event for each hold that has begun or ended since the last call.
    pub(crate) fn news(&self, pods: &Objects<TrackedPod>, now: UnixTime) -> Vec<Action> {
        let mut groups = lock(&self.groups);
        let news = groups.iter_mut().filter_map(|((workload, container), group)| {
            let (kind, reason, message) = match group.news(now)? {
                HoldNews::Began { canary } => ("Warning", "LivenessHeld", format!(
                    "Half of the replicas or more fail the liveness check of {container}. The canary {canary} is \
                     restarted to see whether that helps, and the others are held. `readylatch status` says why they fail."
                )),
                HoldNews::Ended => ("Normal", "LivenessHoldEnded", format!("The hold on {container} has ended. A replica that still fails liveness is restarted.")),
            };
            let subject = pods_of(pods, workload).find_map(|pod| pod.owner.clone())?;
            Some(Action::RecordEvent(workload.clone(), Notice { kind, reason, message, subject }))
        });
        news.collect()
    }

    /// Forgets what is over, and returns the counts of spared restarts that have risen.
    pub(crate) fn sweep(
        &self,
        pods: &Objects<TrackedPod>,
        now: UnixTime,
    ) -> Vec<(WorkloadId, Spared)> {
        self.tokens.forget_the_old(now);
        let mut spared_groups = Vec::new();
        lock(&self.groups).retain(|(workload, container), group| {
            let find = |name: &str| {
                pods.get(&(workload.report.0.clone(), name.into()))?.replica(container)
            };
            if let Some((first_at, count)) = group.sweep(find, now) {
                let [first_at, at] = [first_at, now].map(time::whole_seconds);
                spared_groups.push((
                    workload.clone(),
                    Spared { container: container.clone(), first_at, at, count },
                ));
            }
            !group.is_empty()
        });
        spared_groups
    }
}

fn find<'a>(
    pods: &'a Objects<TrackedPod>,
    BoundTo { namespace, pod: claim }: &BoundTo,
    container: &str,
) -> Result<(&'a TrackedPod, Replica<'a>, ProbeTiming), TokenError> {
    let pod = pods
        .get(&(namespace.clone(), claim.name.clone()))
        .filter(|it| it.reference.uid == claim.uid);
    let found = pod.and_then(|pod| {
        let (_, timing) = pod.timings.iter().find(|(name, _)| name == container)?;
        Some((pod, pod.replica(container)?, *timing))
    });
    found.ok_or(TokenError::Invalid)
}
