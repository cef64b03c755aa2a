//! A namespace of one test's own, and the pods in it.

use std::{
    process::Command,
    sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    proxy::{Proxy, context_flag},
    support::{
        becomes_true, block_on,
        http::Answer,
        in_project,
        process::{Ran, readylatch, run, run_with_input},
    },
};

/// Tests share the node, except those that would starve the others' probes.
static NODE: RwLock<()> = RwLock::new(());

/// Two cores carry this many tests, beside those that install the chart, which need no place.
static PLACES: Semaphore = Semaphore::const_new(5);

type Share = (Option<SemaphorePermit<'static>>, RwLockReadGuard<'static, ()>);

pub struct Namespace {
    pub name: String,
    proxy: Proxy,
    _shared: Option<Share>,
    _alone: Option<RwLockWriteGuard<'static, ()>>,
}

pub struct Pod<'a> {
    namespace: &'a Namespace,
    pub name: String,
}

impl Namespace {
    pub fn unique() -> Self {
        Self::sharing(Some(block_on(PLACES.acquire()).unwrap()))
    }

    pub fn in_the_charts_place() -> Self {
        Self::sharing(None)
    }

    fn sharing(place: Option<SemaphorePermit<'static>>) -> Self {
        Self::create(Some((place, NODE.read().unwrap_or_else(PoisonError::into_inner))), None)
    }

    pub fn with_the_node_to_itself() -> Self {
        Self::create(None, Some(NODE.write().unwrap_or_else(PoisonError::into_inner)))
    }

    /// A second one for the same test, which already has its share of the node.
    pub fn another(&self) -> Self {
        Self::create(None, None)
    }

    /// It enforces Pod Security `restricted`, so every test proves that too.
    fn create(_shared: Option<Share>, _alone: Option<RwLockWriteGuard<'static, ()>>) -> Self {
        let name = format!("readylatch-test-{:08x}", fastrand::u32(..));
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let metadata = json!({"name": name, "labels": labels});
        let namespace = Self { name, proxy: Proxy::start(), _shared, _alone };
        namespace.proxy.create("/api/v1/namespaces", &json!({"metadata": metadata}));
        let account = namespace.path_of("serviceaccounts/default");
        namespace
            .until("pods can be created", || namespace.proxy.call("GET", &account, "").code == 200);
        namespace
    }

    /// For pods that `restricted` would refuse.
    pub fn enforce_only_baseline(&self) {
        let level = "pod-security.kubernetes.io/enforce=baseline";
        self.kubectl(&format!("label --overwrite namespace {} {level}", self.name));
    }

    /// Gives the user `viewer` the role `view`.
    pub fn add_viewer(&self) {
        self.kubectl("create rolebinding viewer --clusterrole view --user viewer");
        let may_look = || run(&mut self.command("auth can-i list pods --as viewer")).code == 0;
        self.until("the binding applies", may_look);
    }

    /// kubectl, with arguments that are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(self.flags()).args(arguments.split_whitespace());
        kubectl
    }

    /// One of our commands across pods, run outside the cluster.
    pub fn readylatch(&self, arguments: &str) -> Ran {
        run(readylatch(arguments).args(self.flags()))
    }

    fn flags(&self) -> [String; 2] {
        [context_flag(), format!("--namespace={}", self.name)]
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(&mut self.command(arguments)).ok()
    }

    #[track_caller]
    pub fn pipe(&self, arguments: &str, input: impl ToString) -> String {
        run_with_input(&mut self.command(arguments), input.to_string().as_bytes()).ok()
    }

    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) {
        self.pipe("apply -f -", manifest);
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn apply_example(&self, name: &str) {
        self.kubectl(&format!("apply -f {}", in_project(&format!("deploy/{name}.yaml"))));
    }

    pub fn items(&self, what: &str) -> Vec<Value> {
        serde_json::from_value(self.get(what)["items"].take()).unwrap()
    }

    /// Those that match a selector such as `app=shop`. An empty one matches all.
    pub fn pods(&self, selector: &str) -> Vec<Value> {
        self.list(&format!("pods?labelSelector={selector}"))
    }

    pub fn reports(&self) -> Vec<Value> {
        self.list("probereports")
    }

    fn list(&self, resource: &str) -> Vec<Value> {
        let mut list = self.proxy.get(&self.path_of(resource)).json();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// Writes to a resource such as `pods` or `pods/a/status`, and returns the API server's answer.
    #[track_caller]
    pub fn send(&self, method: &str, resource: &str, body: &Value) -> Value {
        let answer = self.proxy.call(method, &self.path_of(resource), &body.to_string());
        assert!((200..210).contains(&answer.code), "{resource}: {}", answer.body);
        answer.json()
    }

    fn path_of(&self, resource: &str) -> String {
        let api = if resource == "probereports" { "apis/readylatch.internal" } else { "api" };
        format!("/{api}/v1/namespaces/{}/{resource}", self.name)
    }

    #[track_caller]
    pub fn start(&self, pod: Value) -> Pod<'_> {
        self.proxy.create(&self.path_of("pods"), &pod);
        self.pod(pod["metadata"]["name"].as_str().unwrap())
    }

    pub fn pod(&self, name: &str) -> Pod<'_> {
        Pod { namespace: self, name: name.into() }
    }

    /// The pods of a Deployment, once they are all Ready.
    pub fn replicas(&self, name: &str) -> Vec<Pod<'_>> {
        self.kubectl(&format!("rollout status deployment/{name} --timeout 240s"));
        let pods = self.pods(&format!("app={name}")).into_iter();
        let live = pods.filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        live.map(|it| self.pod(it["metadata"]["name"].as_str().unwrap())).collect()
    }

    pub fn pod_names(&self) -> Vec<String> {
        self.pods("").iter().map(|it| it["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    /// The restarts of every container of every pod that is not being deleted.
    pub fn restarts(&self) -> u64 {
        let mut pods = self.pods("");
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods.iter().flat_map(statuses).map(|status| status["restartCount"].as_u64().unwrap()).sum()
    }

    /// The bound only keeps a broken test from hanging.
    #[track_caller]
    pub fn until(&self, what: &str, is_true: impl FnMut() -> bool) {
        let has_happened = becomes_true(Duration::from_secs(240), Duration::from_secs(1), is_true);
        assert!(has_happened, "never happened: {what}");
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", run(&mut self.command("get pods,events")).out);
        }
        run(&mut self
            .command("delete deployments,statefulsets,jobs,pods --all --now --timeout 120s"));
        self.proxy.call("DELETE", &format!("/api/v1/namespaces/{}", self.name), "");
    }
}

fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["containerStatuses", "initContainerStatuses"].map(|list| &pod["status"][list]);
    lists.into_iter().filter_map(Value::as_array).flatten()
}

impl Pod<'_> {
    pub fn object(&self) -> Value {
        self.get("").json()
    }

    fn get(&self, part: &str) -> Answer {
        self.namespace.proxy.get(&self.namespace.path_of(&format!("pods/{}{part}", self.name)))
    }

    pub fn container(&self, name: &str) -> Value {
        statuses(&self.object()).find(|status| status["name"] == name).cloned().unwrap_or_default()
    }

    pub fn app(&self) -> Value {
        self.container("app")
    }

    pub fn restarts(&self) -> u64 {
        self.app()["restartCount"].as_u64().unwrap_or_default()
    }

    /// Waits until the app is ready after exactly that many restarts.
    #[track_caller]
    pub fn becomes_ready_after(&self, restarts: u64) {
        self.namespace.until(&format!("{} is ready after {restarts} restarts", self.name), || {
            let app = self.app();
            assert!(app["restartCount"].as_u64() <= Some(restarts), "{}: {app:#}", self.name);
            app["ready"] == true && app["restartCount"] == restarts
        });
    }

    /// The latch is ours alone, so a story must wait for it before it breaks the app.
    #[track_caller]
    pub fn latches(&self) {
        self.namespace.until("the latch is set", || self.gate()["latched"] == true);
    }

    #[track_caller]
    pub fn is_restarted(&self) {
        self.namespace.until(&format!("{} is restarted", self.name), || self.restarts() > 0);
    }

    #[track_caller]
    pub fn crash_loops(&self) {
        self.namespace.until(&format!("{} crash-loops", self.name), || {
            let app = self.app();
            assert_ne!(app["ready"], true);
            app["restartCount"].as_u64() >= Some(2)
        });
    }

    /// Waits for that many more passes, and for readiness with no restart.
    #[track_caller]
    pub fn goes_on_passing_liveness(&self, times: u64) {
        let passes = || {
            let metrics = self.exec("app", &["wget", "-qO-", "http://127.0.0.1:7311/metrics"]).out;
            let line = metrics.lines().find(|line| line.contains(r#""liveness",status="pass""#));
            line.and_then(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).unwrap_or_default()
        };
        let before = passes();
        self.namespace.until("it goes on being probed", || passes() >= before + times);
        self.becomes_ready_after(0);
    }

    pub fn exec(&self, container: &str, command: &[&str]) -> Ran {
        run(self.namespace.command(&format!("exec {} -c {container} --", self.name)).args(command))
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.exec("app", &["sh", "-c", script]).ok()
    }

    /// A command in the sidecar's container, which has no shell.
    #[track_caller]
    pub fn readylatch(&self, arguments: &str) -> String {
        let command: Vec<_> = ["readylatch"].into_iter().chain(arguments.split(' ')).collect();
        self.exec("readylatch", &command).ok()
    }

    #[track_caller]
    pub fn gate(&self) -> Value {
        serde_json::from_str::<Value>(&self.readylatch("status --json")).unwrap()["containers"][0]
            .take()
    }

    /// A shell's command that prints the IDs of our processes that run this binary, oldest first. They
    /// all show the same name, and the sidecar's binary is not the one that the app's container runs.
    fn list_ours(binary: &str) -> String {
        format!(
            "for p in $(pgrep -x readylatch); do [ \"$(readlink /proc/$p/exe)\" != {binary} ] || echo $p; done"
        )
    }

    /// The supervisor and the serving process, if the pod shares its processes.
    pub fn sidecar_processes(&self) -> Vec<String> {
        self.shell(&Self::list_ours("/usr/local/bin/readylatch"))
            .lines()
            .map(String::from)
            .collect()
    }

    /// Its ID, at a moment when no runner or standby is there too.
    pub fn resident(&self) -> String {
        let mut ids = String::new();
        self.namespace.until("there is one resident", || {
            ids = self.shell(&Self::list_ours("/readylatch/readylatch"));
            ids.lines().count() == 1
        });
        ids.trim().into()
    }

    /// Both of its processes. The second may end with the first, and the app may be restarting.
    pub fn signal_sidecar(&self, signal: &str) {
        let ids = Self::list_ours("/usr/local/bin/readylatch");
        let script =
            format!("set -- $({ids}); [ $# -ge 2 ] && {{ kill -{signal} $@; echo sent; }}");
        self.namespace.until("the sidecar is signalled", || {
            self.exec("app", &["sh", "-c", &script]).out.contains("sent")
        });
    }

    /// The first restart is immediate. The kubelet holds the next back for 10 s, and then for 20 s.
    pub fn kill_sidecar(&self, times: u64) {
        for earlier in 0..times {
            self.namespace.until("the sidecar runs", || {
                let sidecar = self.container("readylatch");
                sidecar["restartCount"] == earlier && sidecar["started"] == true
            });
            self.signal_sidecar("KILL");
        }
    }

    pub fn log(&self) -> String {
        self.get("/log?container=readylatch").body
    }

    pub fn describe(&self) -> String {
        self.namespace.kubectl(&format!("describe pod {}", self.name))
    }

    pub fn events(&self) -> String {
        self.describe().rsplit("\nEvents:").next().unwrap().into()
    }

    /// The kubelet sends events through a queue, so one may arrive after the change that it reports.
    #[track_caller]
    pub fn gets_event(&self, words: &str) {
        let what = format!("an event of {} says {words:?}", self.name);
        self.namespace.until(&what, || self.events().contains(words));
    }
}
