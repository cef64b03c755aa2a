//! The client for the API server, and caches that a watch keeps up to date.
//!
//! Objects arrive untyped, so no field of a later Kubernetes can break a watch. A [`Cache`] keeps only
//! what its user takes from each object, which is why ten thousand pods fit in a few megabytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::StreamExt;
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DynamicObject},
    runtime::watcher::{self, Event, watcher},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    api::{lock, redact, text},
    sidecar::check::{connect, root_cause},
};

/// Names us in `managedFields`.
pub const FIELD_MANAGER: &str = "readylatch";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A whole page is in memory at once, and a pod can take hundreds of kilobytes once it is parsed.
const PAGE_SIZE: u32 = 100;
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// The watcher does not say when it has recovered. It has, if its next attempt has not failed by now.
const RECOVERY_TIME: Duration = Duration::from_secs(5);
/// A cache rides out a restart of the API server, but is not trusted after a longer failure.
const MAX_STALENESS: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("there is no API server to call, because this is no pod with a service account")]
    NotInCluster,
    #[error("the API server does not answer: {0}")]
    NoAnswer(String),
    #[error("the API server answered {status}: {message}")]
    Refused { status: u16, message: String },
    #[error(transparent)]
    NotReady(#[from] NotReady),
}

impl ApiError {
    /// Someone else has changed the object since we read it.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { status: 409, .. })
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status: 404, .. })
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                status: status.code,
                message: redact::quote(&status.message).unwrap_or_default(),
            },
            other => Self::NoAnswer(root_cause(&other).to_string()),
        }
    }
}

/// With the kubeconfig's current context if there is one, and otherwise with the pod's service account.
pub async fn connect() -> Result<Client, ApiError> {
    // This fails only if it has been done before.
    Arc::unwrap_or_clone(connect::provider()).install_default().ok();
    Ok(Config::infer().await.or(Err(ApiError::NotInCluster))?.try_into()?)
}

/// Bounds one call. The client's own timeouts have to be long enough for a watch.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let answer = timeout(CALL_TIMEOUT, request).await;
    Ok(answer.map_err(|error| ApiError::NoAnswer(error.to_string()))??)
}

/// Names one of Kubernetes' own kinds, whose objects are then read untyped.
pub fn kind<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

/// The object as JSON, for our views.
pub fn untyped(DynamicObject { mut metadata, mut data, .. }: DynamicObject) -> Value {
    metadata.managed_fields = None;
    if let Some(fields) = data.as_object_mut() {
        fields.insert("metadata".into(), json!(metadata));
    }
    data
}

/// By namespace and name. The namespace is empty for a kind that has none.
pub type Objects<T> = BTreeMap<(String, String), T>;

/// One object, as the watch has delivered it.
pub struct Update<T> {
    pub object: Value,
    /// What was kept of the last object of that name.
    pub previous: Option<T>,
    /// It comes from a list, so it may have been as it is for any length of time.
    pub is_listed: bool,
}

pub struct Cache<T> {
    plural: String,
    contents: Arc<Mutex<Contents<T>>>,
}

pub struct Contents<T> {
    pub objects: Objects<T>,
    /// Whether a list has ever been read to its end.
    is_filled: bool,
    /// During a list, the objects that it has not named yet. Those that are left at its end have gone.
    unlisted: BTreeSet<(String, String)>,
    failure: Option<Failure>,
}

/// A run of failed attempts to watch.
struct Failure {
    first_at: Instant,
    last_at: Instant,
    why: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the cache of {plural} is not ready: {why}")]
pub struct NotReady {
    plural: String,
    why: String,
}

impl<T: Send + 'static> Cache<T> {
    /// Watches the objects of every namespace that match the field selector, until the process ends.
    /// `keep` gives what is kept of an object, or `None` to leave it out.
    pub fn watch(
        client: &Client,
        kind: &ApiResource,
        fields: &str,
        keep: impl Fn(Update<T>) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let (plural, contents) = (kind.plural.clone(), Arc::new(Mutex::new(Contents::new())));
        let cache = Self { plural: plural.clone(), contents: contents.clone() };
        let config = watcher::Config::default().fields(fields).page_size(PAGE_SIZE);
        let events = watcher(Api::all_with(client.clone(), kind), config);
        tokio::spawn(async move {
            let mut events = pin!(events);
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => lock(&contents).apply(event, &keep),
                    Err(error) => {
                        let why = text::one_line(&root_cause(&error).to_string(), 300);
                        if lock(&contents).fail(&why) {
                            tracing::warn!("can't watch {plural}: {why}");
                        }
                        sleep(RETRY_INTERVAL).await;
                    }
                }
            }
        });
        cache
    }

    pub fn read(&self) -> Result<MutexGuard<'_, Contents<T>>, NotReady> {
        let contents = lock(&self.contents);
        match contents.why_not_ready() {
            Some(why) => Err(NotReady { plural: self.plural.clone(), why: why.into() }),
            None => Ok(contents),
        }
    }
}

impl<T> Contents<T> {
    fn new() -> Self {
        Self { objects: Objects::new(), is_filled: false, unlisted: BTreeSet::new(), failure: None }
    }

    fn apply(&mut self, event: Event<DynamicObject>, keep: impl Fn(Update<T>) -> Option<T>) {
        let key = |DynamicObject { metadata, .. }: &DynamicObject| {
            [&metadata.namespace, &metadata.name].map(|it| it.clone().unwrap_or_default()).into()
        };
        let is_listed = matches!(event, Event::InitApply(_));
        match event {
            Event::Init => self.unlisted = self.objects.keys().cloned().collect(),
            Event::InitApply(object) | Event::Apply(object) => {
                let key = key(&object);
                self.unlisted.remove(&key);
                let previous = self.objects.remove(&key);
                let kept = keep(Update { object: untyped(object), previous, is_listed });
                self.objects.extend(kept.map(|kept| (key, kept)));
            }
            Event::Delete(object) => drop(self.objects.remove(&key(&object))),
            Event::InitDone => {
                let gone = std::mem::take(&mut self.unlisted);
                self.objects.retain(|key, _| !gone.contains(key));
                (self.is_filled, self.failure) = (true, None);
            }
        }
    }

    /// Says whether this is the first failure of a run.
    fn fail(&mut self, why: &str) -> bool {
        let (earlier, now) = (self.current_failure().map(|it| it.first_at), Instant::now());
        self.failure =
            Some(Failure { first_at: earlier.unwrap_or(now), last_at: now, why: why.into() });
        earlier.is_none()
    }

    fn current_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| failure.last_at.elapsed() < RECOVERY_TIME)
    }

    fn why_not_ready(&self) -> Option<&str> {
        match self.current_failure() {
            Some(it) if !self.is_filled || it.first_at.elapsed() > MAX_STALENESS => Some(&it.why),
            _ => (!self.is_filled).then_some("it is still being filled"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(contents: &mut Contents<()>, names: &[&str]) -> Vec<String> {
        let object = |name| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        contents.apply(Event::Init, |_| Some(()));
        names.iter().for_each(|name| contents.apply(Event::InitApply(object(name)), |_| Some(())));
        contents.apply(Event::InitDone, |_| Some(()));
        contents.objects.keys().map(|(_, name)| name.clone()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_cache_is_ready_once_it_is_filled_and_unless_its_watch_has_long_been_failing() {
        let mut contents = Contents::new();
        assert_eq!(contents.why_not_ready(), Some("it is still being filled"));
        assert_eq!(list(&mut contents, &["a", "b"]), ["a", "b"]);
        let mut seen = Vec::new();
        for _ in 0..5 {
            seen.push((contents.fail("refused"), contents.why_not_ready().is_none()));
            sleep(RETRY_INTERVAL).await;
        }
        assert_eq!(
            seen,
            [(true, true), (false, true), (false, true), (false, true), (false, false)]
        );
        sleep(RETRY_INTERVAL).await;
        assert_eq!(contents.why_not_ready(), None);
        assert_eq!(list(&mut contents, &["b", "c"]), ["b", "c"], "a has gone meanwhile");
    }
}
