//! Finds out which pod a sidecar's token was made for.
//!
//! Only the API server can tell whether a token is genuine, and anyone on the pod network can call us.
//! So a review is the last step: the token must first claim to be of a pod that has the hold, and a
//! review that has passed is remembered until the token runs out. A pod is reviewed at most once in five
//! seconds, and an address whose token has failed is not heard for as long.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use model::peers::AUDIENCE;
use runtime::lock;
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use crate::{
    api_server::{ApiError, call},
    time::{self, UnixTime},
};

const REVIEWS_AT_ONCE: usize = 8;
const REVIEW_INTERVAL: Duration = Duration::from_secs(5);

/// What a token says of itself, which is not to be trusted before its review.
#[derive(Clone, Deserialize)]
pub(crate) struct Claims {
    exp: u32,
    #[serde(rename = "kubernetes.io")]
    pub bound_to: BoundTo,
}

#[derive(Clone, Deserialize)]
pub(crate) struct BoundTo {
    pub namespace: String,
    pub pod: PodClaim,
}

#[derive(Clone, Deserialize)]
pub(crate) struct PodClaim {
    pub name: String,
    pub uid: String,
}

impl Claims {
    pub(crate) fn of(token: &str) -> Option<Self> {
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TokenError {
    #[error("the token is not that of a running pod with the hold on peers")]
    Invalid,
    #[error("too many tokens have come for this pod or from this address")]
    TooMany,
    #[error("the token can't be reviewed: {0}")]
    Api(#[from] ApiError),
}

pub(crate) struct Tokens {
    reviews: Api<TokenReview>,
    turns: Arc<Semaphore>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// By the pod's UID.
    genuine: HashMap<String, Genuine>,
    failed_at: HashMap<Option<IpAddr>, UnixTime>,
}

struct Genuine {
    token: String,
    reviewed_at: UnixTime,
    expires_at: UnixTime,
}

impl Tokens {
    pub(crate) fn new(client: Client) -> Self {
        let turns = Semaphore::new(REVIEWS_AT_ONCE).into();
        Self { reviews: Api::all(client), turns, memory: Mutex::default() }
    }

    pub(crate) async fn verify(
        self: Arc<Self>,
        token: String,
        claims: Claims,
        from: Option<IpAddr>,
    ) -> Result<(), TokenError> {
        let uid = claims.bound_to.pod.uid;
        if let Some(known) = self.recall(&token, &uid, from) {
            return known;
        }
        let turn = self.turns.clone().acquire_owned().await;
        if let Some(known) = self.recall(&token, &uid, from) {
            return known;
        }
        // This is a task, so that a caller who hangs up can't keep the result from being remembered.
        let review = tokio::spawn(async move {
            let (result, now, _turn) = (self.review(&token, &uid).await, time::now(), turn);
            let expires_at = Duration::from_secs(claims.exp.into());
            match result {
                Ok(()) => {
                    _ = lock(&self.memory)
                        .genuine
                        .insert(uid, Genuine { token, reviewed_at: now, expires_at })
                }
                Err(_) => _ = lock(&self.memory).failed_at.insert(from, now),
            }
            result
        });
        review.await.unwrap_or(Err(TokenError::Invalid))
    }

    /// `None` if it takes a review.
    fn recall(
        &self,
        token: &str,
        uid: &str,
        from: Option<IpAddr>,
    ) -> Option<Result<(), TokenError>> {
        let (memory, now) = (lock(&self.memory), time::now());
        let known = memory.genuine.get(uid);
        if known.is_some_and(|it| {
            now < it.expires_at && it.token.as_bytes().ct_eq(token.as_bytes()).into()
        }) {
            return Some(Ok(()));
        }
        let last = known.map(|it| it.reviewed_at).max(memory.failed_at.get(&from).copied());
        last.is_some_and(|at| now < at + REVIEW_INTERVAL).then_some(Err(TokenError::TooMany))
    }

    async fn review(&self, token: &str, uid: &str) -> Result<(), TokenError> {
        let audiences = Some(vec![AUDIENCE.into()]);
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: audiences.clone() };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = call(self.reviews.create(&PostParams::default(), &review)).await?;
        let status = review.status.unwrap_or_default();
        let extra = status.user.and_then(|user| user.extra).unwrap_or_default();
        let is_genuine = status.authenticated == Some(true)
            && status.audiences == audiences
            && extra.get("authentication.kubernetes.io/pod-uid").is_some_and(|it| *it == [uid]);
        is_genuine.then_some(()).ok_or(TokenError::Invalid)
    }

    pub(crate) fn forget_the_old(&self, now: UnixTime) {
        let mut memory = lock(&self.memory);
        memory.genuine.retain(|_, it| now < it.expires_at);
        memory.failed_at.retain(|_, at| now < *at + REVIEW_INTERVAL);
    }
}
