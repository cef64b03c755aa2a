//! Small typed views of a pod, for reading it. A pod is changed as untyped JSON, so that the fields
//! which we don't know pass through.
//!
//! A manifest may still hold placeholders, such as `containerPort: ${PORT}`, and it is for the API
//! server to refuse a wrong type. So a view takes a field that it can't read for a missing one.

use model::Probe;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::{OPT_IN, view};

/// The name of our container, our volume and our port.
pub const NAME: &str = "readylatch";
/// The volume with the token for the controller, which only the sidecar mounts.
pub const TOKEN_VOLUME: &str = "readylatch-token";
/// Where the shared emptyDir is mounted. It holds the state and the binary.
pub const FOLDER: &str = "/readylatch";
/// Where the state goes if one of several containers has to write in [`FOLDER`].
pub const STATE_SUBFOLDER: &str = "/readylatch/state";
pub const BINARY: &str = "/readylatch/readylatch";

/// Declares structs with public fields, which are named in camel case in the JSON.
#[macro_export]
macro_rules! views {
    ($($(#[$doc:meta])* $vis:vis struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name {$(
            #[serde(deserialize_with = "view::or_default")]
            pub $field: $type,
        )*}
    )*};
}

pub fn or_default<'de, T: Default + Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(from).unwrap_or_default())
}

/// The view of an object, or of a part of one.
pub fn of<'a, T: Default + Deserialize<'a>>(value: &'a Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

views! {
    /// A pod, or a template of one.
    pub struct Pod { metadata: Metadata, spec: PodSpec }

    pub struct Metadata {
        name: Option<String>,
        generate_name: String,
        namespace: Option<String>,
        labels: Labels,
        annotations: Labels,
        resource_version: Option<String>,
    }

    pub struct PodSpec {
        init_containers: Vec<Container>,
        containers: Vec<Container>,
        volumes: Vec<Volume>,
        resources: Resources,
        overhead: ResourceList,
        security_context: SecurityContext,
        termination_grace_period_seconds: Option<u64>,
        restart_policy: String,
        runtime_class_name: String,
        priority_class_name: Option<Value>,
        active_deadline_seconds: Option<u64>,
        host_network: bool,
        os: Os,
        node_selector: Labels,
        affinity: Affinity,
    }

    pub struct Container {
        name: String,
        image: Option<String>,
        args: Vec<Value>,
        env: Vec<Variable>,
        ports: Vec<Port>,
        volume_mounts: Vec<Mount>,
        volume_devices: Vec<Mount>,
        resources: Resources,
        security_context: SecurityContext,
        restart_policy: String,
        termination_message_path: String,
        termination_message_policy: String,
        startup_probe: Option<Handler>,
        readiness_probe: Option<Handler>,
        liveness_probe: Option<Handler>,
        lifecycle: Lifecycle,
    }

    /// A probe or a hook.
    pub struct Handler {
        http_get: Option<NetworkAction>,
        tcp_socket: Option<NetworkAction>,
        grpc: Option<NetworkAction>,
        exec: Option<ExecAction>,
        sleep: Option<SleepAction>,
        initial_delay_seconds: u64,
        period_seconds: u64,
        timeout_seconds: u64,
        failure_threshold: u32,
        termination_grace_period_seconds: Option<u64>,
    }

    pub struct NetworkAction { host: String, port: Value, path: String }
    pub struct ExecAction { command: Option<Vec<Value>> }
    pub struct SleepAction { seconds: Option<u64> }
    pub struct Lifecycle { post_start: Option<Handler>, pre_stop: Option<Handler> }
    pub struct Variable { name: String, value: String }
    pub struct Port { name: String, container_port: Option<u64> }
    pub struct Volume { name: String, empty_dir: Option<Value> }

    /// A volumeMount or a volumeDevice.
    pub struct Mount {
        name: String,
        mount_path: Option<String>,
        device_path: Option<String>,
        sub_path: Option<String>,
        sub_path_expr: Option<String>,
    }

    pub struct Resources { requests: ResourceList, limits: ResourceList }

    pub struct SecurityContext {
        run_as_user: Option<u64>,
        run_as_group: Option<u64>,
        seccomp_profile: Profile,
        app_armor_profile: Profile,
    }

    pub struct Profile { r#type: String }
    pub struct Os { name: String }
    pub struct Affinity { node_affinity: NodeAffinity }
    pub struct NodeAffinity { required_during_scheduling_ignored_during_execution: NodeSelector }
    pub struct NodeSelector { node_selector_terms: Vec<Selector> }
    pub struct Selector { match_labels: Labels, match_expressions: Vec<Expression> }
    pub struct Expression { key: String, operator: String, values: Vec<Value> }
}

/// Labels or annotations. In a manifest, a value such as `false` may lack its quotes.
#[derive(Clone, Default, Deserialize)]
pub struct Labels(pub Map<String, Value>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }
}

/// Amounts by the name of their resource.
#[derive(Clone, Default, Deserialize)]
pub struct ResourceList(Map<String, Value>);

impl ResourceList {
    pub fn get(&self, resource: &str) -> Option<Quantity> {
        Quantity::read(self.0.get(resource)?)
    }

    /// Whether an amount is given, even if it is zero.
    pub fn has(&self, resource: &str) -> bool {
        self.0.get(resource).is_some_and(|value| !value.is_null())
    }
}

impl Metadata {
    /// By its own label or annotation.
    pub fn opts_in(&self) -> bool {
        [&self.labels, &self.annotations].iter().any(|it| it.get(OPT_IN) == Some("true"))
    }
}

impl Pod {
    /// The init containers, and then the others.
    pub fn containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.spec.init_containers.iter().chain(&self.spec.containers)
    }

    pub fn container(&self, name: &str) -> Option<&Container> {
        self.containers().find(|container| container.name == name)
    }

    /// The grace period of a container that the kubelet stops, up to a day. A probe that has failed
    /// may have its own (`setTerminationGracePeriod` in pkg/kubelet/kuberuntime).
    pub fn grace_seconds(&self, failed_probe: Option<&Handler>) -> u64 {
        let of_probe = failed_probe.and_then(|probe| probe.termination_grace_period_seconds);
        of_probe.or(self.spec.termination_grace_period_seconds).unwrap_or(30).min(24 * 3600)
    }
}

impl Container {
    pub fn probe(&self, probe: Probe) -> Option<&Handler> {
        match probe {
            Probe::Startup => self.startup_probe.as_ref(),
            Probe::Readiness => self.readiness_probe.as_ref(),
            Probe::Liveness => self.liveness_probe.as_ref(),
        }
    }

    pub fn is_probed(&self) -> bool {
        Probe::ALL.into_iter().any(|probe| self.probe(probe).is_some())
    }

    /// Its probes, and its postStart and preStop hooks.
    pub fn handlers(&self) -> impl Iterator<Item = &Handler> {
        let Lifecycle { post_start, pre_stop } = &self.lifecycle;
        Probe::ALL
            .into_iter()
            .filter_map(|probe| self.probe(probe))
            .chain(post_start)
            .chain(pre_stop)
    }

    /// If a name is given twice, the last counts.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rfind(|variable| variable.name == name).map(|variable| &*variable.value)
    }
}

impl Handler {
    pub fn network_actions(&self) -> impl Iterator<Item = &NetworkAction> {
        [&self.http_get, &self.tcp_socket, &self.grpc].into_iter().flatten()
    }

    /// Whether it is a probe that asks the sidecar on this port.
    pub fn asks_port(&self, port: u64) -> bool {
        self.http_get.iter().chain(&self.grpc).any(|it| it.port == port)
    }

    pub fn command(&self) -> Option<&[Value]> {
        self.exec.as_ref()?.command.as_deref()
    }

    /// Whether it runs this command of readylatch, such as `poststart`.
    pub fn runs_ours(&self, name: &str) -> bool {
        let is_ours =
            |program: &Value| program.as_str().is_some_and(|it| it.ends_with("/readylatch"));
        matches!(self.command(), Some([program, command, ..]) if is_ours(program) && command == name)
    }
}

impl Selector {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.match_labels.0.iter().all(|(key, value)| labels.0.get(key) == Some(value))
            && self.match_expressions.iter().all(|it| it.accepts(labels.0.get(&it.key)))
    }
}

impl Expression {
    /// `label` is the value of the label that it names, if there is such a label.
    pub fn accepts(&self, label: Option<&Value>) -> bool {
        let is_listed = label.is_some_and(|label| self.values.contains(label));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "DoesNotExist" => label.is_none(),
            _ => label.is_some(),
        }
    }
}

pub fn probe_field(probe: Probe) -> &'static str {
    match probe {
        Probe::Startup => "startupProbe",
        Probe::Readiness => "readinessProbe",
        Probe::Liveness => "livenessProbe",
    }
}

/// A Kubernetes quantity, such as `100m` or `32Mi`. Quantities compare by amount, and keep the
/// spelling that they came with.
#[derive(Clone, Debug)]
pub struct Quantity {
    pub thousandths: u128,
    pub written: Value,
}

impl Quantity {
    /// `None` for anything else, and for zero, which to Kubernetes is no amount at all.
    pub fn read(value: &Value) -> Option<Self> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let power = |units: [&str; 6], suffix| {
            units.iter().zip(1..).find(|(unit, _)| **unit == suffix).map(|(_, power)| power)
        };
        let scale = match text.strip_prefix(number)? {
            "" => 1.0,
            "m" => 0.001,
            suffix => match power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], suffix) {
                Some(power) => 1024_f64.powi(power),
                None => 1000_f64.powi(power(["k", "M", "G", "T", "P", "E"], suffix)?),
            },
        };
        let amount = number.parse::<f64>().ok()? * scale * 1000.0;
        let thousandths = Some(amount.round() as u128).filter(|amount| *amount > 0)?;
        Some(Self { thousandths, written: value.clone() })
    }

    /// At most this amount, in millicores or in whole KiB.
    pub fn at_most(thousandths: u128, resource: &str) -> Self {
        let step = if resource == "cpu" { 1 } else { 1024 * 1000 };
        Self::at_least(thousandths / step * step, resource)
    }

    /// At least this amount, in millicores or in whole KiB.
    pub fn at_least(thousandths: u128, resource: &str) -> Self {
        let (unit, suffix) = if resource == "cpu" { (1, "m") } else { (1_024_000, "Ki") };
        let count = thousandths.div_ceil(unit);
        Self { thousandths: count.saturating_mul(unit), written: format!("{count}{suffix}").into() }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.thousandths == other.thousandths
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.thousandths.cmp(&other.thousandths)
    }
}
