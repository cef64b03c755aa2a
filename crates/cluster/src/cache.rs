//! Caches that a watch keeps up to date, and that refuse to be read unless it is known to be alive.
//!
//! A quiet watch looks just like one whose connection is dead. So we ask the API server to end each watch
//! after a few seconds, and take only three things for signs of life: an event, that end, and a finished
//! list. kube's own `watcher` hides the second, which is why the loop is here.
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
use inject::value_at;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::{
    Client, Resource,
    api::{ApiResource, DynamicObject, ListParams, WatchEvent, WatchParams},
    core::Request,
};
use model::duration::rough;
use runtime::lock;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    api_server::{ApiError, NotReady, call, call_within},
    report,
};

const WATCH_TIME: Duration = Duration::from_secs(10);
/// After a failure the first watch is this short, since its end is the proof that we have recovered.
const TRIAL_WATCH_TIME: Duration = Duration::from_secs(1);
/// A watch that is accepted, and then shows no sign of life for this long, is replaced by a new list.
const OVERDUE: Duration = Duration::from_secs(20);
/// A cache rides out a restart of the API server, but is not trusted after a longer silence.
const MAX_SILENCE: Duration = Duration::from_secs(45);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);

/// By namespace and name. The namespace is empty for a kind that has none.
pub(crate) type Objects<T> = BTreeMap<(String, String), T>;

pub(crate) fn in_namespace<'a, T>(
    objects: &'a Objects<T>,
    namespace: &str,
) -> impl Iterator<Item = (&'a (String, String), &'a T)> {
    let from_here = objects.range((namespace.to_owned(), String::new())..);
    from_here.take_while(move |((of, _), _)| of == namespace)
}

/// One object, as the watch has delivered it.
pub(crate) struct Update<T> {
    pub object: Value,
    /// What was kept of the last object of that name.
    pub previous: Option<T>,
    /// It comes from a list, so it may have been as it is for any length of time.
    pub is_listed: bool,
}

pub(crate) struct Cache<T> {
    plural: String,
    contents: Arc<Mutex<Contents<T>>>,
}

pub(crate) struct Contents<T> {
    pub objects: Objects<T>,
    /// The last sign of life. `None` until a list has been read to its end.
    alive_at: Option<Instant>,
    /// The last error, if there has been one since then.
    failure: Option<String>,
}

impl<T: Send + 'static> Cache<T> {
    /// Watches the objects of every namespace that match the field selector, until the process ends.
    /// `keep` gives what is kept of an object, or `None` to leave it out.
    pub(crate) fn watch(
        client: &Client,
        kind: &ApiResource,
        fields: Option<String>,
        keep: impl Fn(Update<T>) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let contents = Contents { objects: Objects::new(), alive_at: None, failure: None };
        let contents = Arc::new(Mutex::new(contents));
        let (client, kind) = (client.clone(), kind.clone());
        let cache = Self { plural: kind.plural.clone(), contents: contents.clone() };
        tokio::spawn(Watcher { client, kind, fields, keep, contents, version: None }.run());
        cache
    }

    pub(crate) fn check(&self) -> Result<(), NotReady> {
        self.read().map(drop)
    }

    pub(crate) fn read(&self) -> Result<MutexGuard<'_, Contents<T>>, NotReady> {
        let contents = lock(&self.contents);
        let why = match (contents.alive_at, &contents.failure) {
            (Some(at), _) if at.elapsed() < MAX_SILENCE => return Ok(contents),
            (_, Some(failure)) => failure.clone(),
            (Some(at), None) => format!("its watch has been silent for {}", rough(at.elapsed())),
            (None, None) => "it is still being filled".into(),
        };
        Err(NotReady { plural: self.plural.clone(), why })
    }
}

impl<T> Contents<T> {
    /// Whatever has happened in this much time may still be missing.
    pub(crate) fn silent_for(&self) -> Duration {
        self.alive_at.map_or(Duration::MAX, |at| at.elapsed())
    }

    fn was_alive(&mut self, at: Instant) {
        (self.alive_at, self.failure) = (Some(at), None);
    }
}

/// The task that fills one cache.
struct Watcher<T, F> {
    client: Client,
    kind: ApiResource,
    fields: Option<String>,
    keep: F,
    contents: Arc<Mutex<Contents<T>>>,
    /// Where the next watch begins. `None` if we have to list first.
    version: Option<String>,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Value>>,
}

impl<T, F: Fn(Update<T>) -> Option<T>> Watcher<T, F> {
    async fn run(mut self) {
        loop {
            let began = Instant::now();
            match self.watch().await {
                Ok(()) => {}
                // The API server forgets old versions within minutes, so this is routine for a quiet kind.
                Err(ApiError::Refused { status: 410, .. }) => self.version = None,
                Err(error) => {
                    if lock(&self.contents).failure.replace(error.to_string()).is_none() {
                        tracing::warn!("can't watch {}: {error}", self.kind.plural);
                    }
                }
            }
            if lock(&self.contents).silent_for() >= OVERDUE {
                self.version = None;
            }
            sleep_until(began + RETRY_INTERVAL).await;
        }
    }

    /// Returns the version from which to watch.
    async fn list(&self) -> Result<String, ApiError> {
        // A whole page is in memory at once, and a full report takes far more than a pod once it is parsed.
        let limit = Some(if self.kind == report::kind() { 10 } else { 100 });
        let mut parameters =
            ListParams { field_selector: self.fields.clone(), limit, ..ListParams::default() };
        let began = Instant::now();
        let mut gone = BTreeSet::from_iter(lock(&self.contents).objects.keys().cloned());
        loop {
            let request = self.request().list(&parameters).map_err(kube::Error::BuildRequest)?;
            let Page { metadata, items } =
                call_within(PAGE_TIMEOUT, self.client.request(request)).await?;
            for object in items.into_iter().flatten() {
                gone.remove(&key_of(&object));
                self.apply(object, true);
            }
            parameters.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                let mut contents = lock(&self.contents);
                contents.objects.retain(|key, _| !gone.contains(key));
                // Every page shows the moment of the first.
                contents.was_alive(began);
                return Ok(metadata.resource_version.unwrap_or_default());
            }
        }
    }

    /// Follows one watch to its end.
    async fn watch(&mut self) -> Result<(), ApiError> {
        if self.version.is_none() {
            self.version = Some(self.list().await?);
        }
        let has_failed = lock(&self.contents).failure.is_some();
        let (began, lasts) =
            (Instant::now(), if has_failed { TRIAL_WATCH_TIME } else { WATCH_TIME });
        let parameters = WatchParams {
            field_selector: self.fields.clone(),
            timeout: lasts.as_secs().try_into().ok(),
            ..WatchParams::default()
        };
        let request =
            self.request().watch(&parameters, self.version.as_deref().unwrap_or_default());
        let request = request.map_err(kube::Error::BuildRequest)?;
        let mut events = pin!(call(self.client.request_events::<Value>(request)).await?);
        while let Ok(event) = timeout(OVERDUE, events.next()).await {
            match event.transpose()? {
                Some(event) => self.take(event)?,
                // A broken connection ends the stream too, but hardly ever at the time that we asked for.
                None if began.elapsed() < lasts => break,
                None => {
                    lock(&self.contents).was_alive(Instant::now());
                    break;
                }
            }
        }
        Ok(())
    }

    fn take(&mut self, event: WatchEvent<Value>) -> kube::Result<()> {
        let version_of = |object: &Value| text_at(object, "/metadata/resourceVersion");
        match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                self.version = Some(version_of(&object));
                self.apply(object, false);
            }
            WatchEvent::Deleted(object) => {
                self.version = Some(version_of(&object));
                lock(&self.contents).objects.remove(&key_of(&object));
            }
            WatchEvent::Bookmark(it) => self.version = Some(it.metadata.resource_version),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        }
        lock(&self.contents).was_alive(Instant::now());
        Ok(())
    }

    fn apply(&self, object: Value, is_listed: bool) {
        let (key, objects) = (key_of(&object), &mut lock(&self.contents).objects);
        let kept = (self.keep)(Update { object, previous: objects.remove(&key), is_listed });
        objects.extend(kept.map(|kept| (key, kept)));
    }

    fn request(&self) -> Request {
        Request::new(DynamicObject::url_path(&self.kind, None))
    }
}

fn key_of(object: &Value) -> (String, String) {
    (text_at(object, "/metadata/namespace"), text_at(object, "/metadata/name"))
}

fn text_at(object: &Value, path: &str) -> String {
    value_at(object, path).as_str().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, future::pending};

    use axum::{body::Body, http::Response};
    use futures_util::stream;
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;
    use tokio::time::sleep;

    use super::*;
    use crate::api_server::kind;

    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    enum Mood {
        #[default]
        Well,
        /// It answers every call with this code, after this many seconds.
        Fails(u16, u64),
        Silent,
        /// It lists nothing, and accepts a watch only to stall it or to hang up.
        Stalls,
        HangsUp,
        /// It has forgotten the version of any list so far.
        Compacted,
    }

    /// An API server whose pods have these names, one to a page.
    #[derive(Default)]
    struct Server {
        mood: Mood,
        names: Vec<&'static str>,
        lists: usize,
    }

    async fn answer(server: Arc<Mutex<Server>>, query: String) -> Response<Body> {
        let number = |name: &str| {
            query.split('&').find_map(|it| it.strip_prefix(name)?.parse::<usize>().ok())
        };
        let (mood, watch_time) = (lock(&server).mood, number("timeoutSeconds="));
        let status = |code| json!({"kind": "Status", "status": "Failure", "code": code});
        let body = match (mood, watch_time) {
            (Mood::Fails(code, seconds), _) => {
                sleep(Duration::from_secs(seconds)).await;
                let body = status(code).to_string().into();
                return Response::builder().status(code).body(body).unwrap();
            }
            (Mood::Silent, _) | (Mood::Stalls | Mood::HangsUp, None) => pending().await,
            (Mood::Stalls, Some(_)) => {
                Body::from_stream(stream::pending::<Result<String, Infallible>>())
            }
            (Mood::HangsUp, Some(_)) => Body::empty(),
            (Mood::Compacted, Some(_)) => {
                lock(&server).mood = Mood::Well;
                json!({"type": "ERROR", "object": status(410)}).to_string().into()
            }
            (Mood::Well, Some(seconds)) => Body::from_stream(stream::once(async move {
                sleep(Duration::from_secs(seconds as u64)).await;
                Ok::<_, Infallible>("")
            })),
            (Mood::Well | Mood::Compacted, None) => {
                let (mut server, page) = (lock(&server), number("continue=").unwrap_or(0));
                server.lists += usize::from(page == 0);
                let next = (page + 1 < server.names.len()).then(|| (page + 1).to_string());
                let items = [json!({"metadata": {"name": server.names[page]}})];
                let metadata = json!({"resourceVersion": "1", "continue": next});
                json!({"metadata": metadata, "items": items}).to_string().into()
            }
        };
        Response::new(body)
    }

    async fn start() -> (Arc<Mutex<Server>>, Cache<()>) {
        let server = Arc::new(Mutex::new(Server { names: vec!["a", "b"], ..Server::default() }));
        let shared = server.clone();
        let service = tower::service_fn(move |request: axum::http::Request<kube::client::Body>| {
            let answer = answer(shared.clone(), request.uri().query().unwrap().into());
            async { Ok::<_, Infallible>(answer.await) }
        });
        let cache = Cache::watch(&Client::new(service, ""), &kind::<Pod>(), None, |_| Some(()));
        assert!(cache.read().is_err(), "it is still empty");
        sleep(Duration::from_secs(1)).await;
        (server, cache)
    }

    /// In which of the next seconds it can be read.
    async fn readiness(cache: &Cache<()>, seconds: usize) -> Vec<bool> {
        let mut seen = Vec::new();
        for _ in 0..seconds {
            sleep(Duration::from_secs(1)).await;
            seen.push(cache.read().is_ok());
        }
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn a_cache_is_stale_within_a_minute_however_its_watch_fails_and_until_it_is_back() {
        use Mood::*;
        for mood in
            [Fails(500, 0), Fails(503, 0), Fails(429, 0), Fails(500, 4), Silent, Stalls, HangsUp]
        {
            let (server, cache) = start().await;
            lock(&server).mood = mood;
            let seen = readiness(&cache, 600).await;
            assert!(!seen[..40].contains(&false) && !seen[60..].contains(&true), "{mood:?}");
            lock(&server).mood = Well;
            assert!(!readiness(&cache, 600).await[35..].contains(&false), "{mood:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_watch_stays_fresh_and_one_that_has_expired_is_listed_again() {
        let (server, cache) = start().await;
        assert!(!readiness(&cache, 3600).await.contains(&false));
        assert_eq!(lock(&server).lists, 1);
        *lock(&server) = Server { mood: Mood::Compacted, names: vec!["b", "c"], lists: 0 };
        assert!(!readiness(&cache, 60).await.contains(&false));
        let names = Vec::from_iter(cache.read().unwrap().objects.keys().map(|it| it.1.clone()));
        assert_eq!((names.join(" "), lock(&server).lists), ("b c".into(), 1));
    }
}
