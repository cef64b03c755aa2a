//! The sidecar's requests and limits.
//!
//! They begin as the least that keeps the pod's QoS class, or as an earlier inject left them. They
//! are then fitted to the namespace's LimitRanges and ResourceQuotas, and the user's settings come
//! last. Whatever still does not fit is reported.

use serde_json::{Value, json};

use super::{
    cluster::{Context, LimitRangeItem},
    decision::Notes,
    json::Object,
    settings::{InjectSettings, ResourceSettings},
};
use crate::view::{self, Container, Pod, Quantity, ResourceList, Resources};

#[derive(Clone, Copy, PartialEq)]
struct Resource {
    name: &'static str,
    request: &'static str,
    /// For when that would shift an autoscaler.
    least_request: &'static str,
    /// For when the sidecar has to have one.
    limit: &'static str,
}

/// The limit is the least at which no probe is late and the pod starts promptly; see
/// docs/development.md.
const CPU: Resource = Resource { name: "cpu", request: "10m", least_request: "1m", limit: "50m" };

const MEMORY: Resource =
    Resource { name: "memory", request: "16Mi", least_request: "4Mi", limit: "32Mi" };

/// Room for our binary, a second copy while it is repaired, the saved state and the log.
const STORAGE: Resource =
    Resource { name: "ephemeral-storage", request: "16Mi", least_request: "16Mi", limit: "48Mi" };

/// Mirrors `ComputePodQOS` in pkg/apis/core/v1/helper/qos/qos.go.
#[derive(Clone, Copy, PartialEq, strum::Display)]
enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

/// The sidecar's `resources`, or null. `kept` is what it has now, if it has been injected before.
pub(crate) fn for_sidecar(
    pod: &Pod,
    kept: Option<&Value>,
    settings: &InjectSettings,
    context: Context,
    notes: &mut Notes,
) -> Value {
    let kept = kept.filter(|kept| **kept != json!({}));
    let apps = pod.containers().map(|container| &container.resources);
    let class = qos_class(apps.clone(), context);
    // Pod-level resources set the class and bound the sum, so the sidecar needs none of its own.
    let class_to_keep = (!has_pod_level_resources(pod)).then_some(class);
    let mut resources = kept.and_then(Value::as_object).cloned().unwrap_or_default();
    let (unset, mut is_counted) = (ResourceSettings::default(), false);
    for (resource, given) in [(CPU, &settings.cpu), (MEMORY, &settings.memory), (STORAGE, &unset)] {
        let fitter =
            Fitter { resource, pod, context, bounds: Bounds::read(context, resource.name) };
        let amounts = fitter.choose(kept, class_to_keep, given);
        match fitter.refusal(&amounts) {
            Some(why) => notes.refusals.push(why),
            None => notes.warnings.extend(fitter.too_small(&amounts)),
        }
        notes.changes_to_scaling.extend(fitter.change_to_scaling(&amounts));
        is_counted |= (amounts.request.is_some() && fitter.has_quota_on_requests())
            || (amounts.limit.is_some() && fitter.has_quota_on_limits());
        amounts.write(&mut resources, resource.name);
    }
    let resources = Value::Object(resources);
    let class_now = qos_class(apps.chain([&view::of(&resources)]), context);
    // What an earlier inject fitted to a LimitRange's defaults can't be judged without them.
    let was_fitted = class == QosClass::BestEffort && kept == Some(&resources);
    if class_to_keep.is_some_and(|class| class != class_now) && !was_fitted {
        notes.warnings.push(format!(
            "the sidecar's resources change the pod's QoS class from {class} to {class_now}; see \
             --cpu-request, --cpu-limit, --memory-request and --memory-limit"
        ));
    }
    if is_counted {
        notes.warnings.push("a ResourceQuota counts the sidecar's resources too, so a full one will refuse new pods; leave room for them, or see --cpu-request and --memory-request".into());
    }
    if resources == json!({}) { Value::Null } else { resources }
}

/// For each resource, the `needed` amounts, unless someone has given the sidecar more.
pub(crate) fn at_least(found: &Value, needed: &Value) -> Value {
    let mut resources = found.as_object().cloned().unwrap_or_default();
    for Resource { name, .. } in [CPU, MEMORY, STORAGE] {
        let [found, needed] = [found, needed].map(|it| Amounts::read(&view::of(it), name));
        if found.request <= needed.request && found.limit <= needed.limit {
            needed.write(&mut resources, name);
        }
    }
    resources.into()
}

fn has_pod_level_resources(pod: &Pod) -> bool {
    [CPU, MEMORY].iter().any(|it| Amounts::read(&pod.spec.resources, it.name) != Amounts::default())
}

fn qos_class<'a>(
    containers: impl Iterator<Item = &'a Resources> + Clone,
    context: Context,
) -> QosClass {
    let all = Vec::from_iter([CPU.name, MEMORY.name].into_iter().flat_map(|name| {
        let bounds = Bounds::read(context, name);
        containers.clone().map(move |resources| bounds.admitted(resources, name))
    }));
    if all.iter().all(|amounts| *amounts == Amounts::default()) {
        QosClass::BestEffort
    } else if all.iter().all(|it| it.limit.is_some() && it.request == it.limit) {
        QosClass::Guaranteed
    } else {
        QosClass::Burstable
    }
}

/// Fits the sidecar's amounts of one resource to the pod and its namespace.
struct Fitter<'a> {
    resource: Resource,
    pod: &'a Pod,
    context: Context<'a>,
    bounds: Bounds,
}

/// The sums over a pod's containers, in thousandths.
#[derive(Clone, Copy)]
struct Totals {
    requests: u128,
    limits: u128,
}

impl Fitter<'_> {
    fn choose(
        &self,
        kept: Option<&Value>,
        class: Option<QosClass>,
        given: &ResourceSettings,
    ) -> Amounts {
        let Self { resource, bounds, .. } = self;
        let (needs_request, needs_limit) = self.needs(kept.is_some(), class);
        let is_guaranteed = class == Some(QosClass::Guaranteed) && *resource != STORAGE;
        let mut amounts = Amounts::read(&kept.map(view::of).unwrap_or_default(), resource.name);
        // A missing request defaults to the limit, so one that was left out stays out.
        if needs_request && amounts == Amounts::default() {
            let [usual, least] =
                [resource.request, resource.least_request].map(|it| Quantity::read(&it.into()));
            let small = self.most_for_autoscaler().map(|it| Quantity::at_most(it, resource.name));
            amounts.request = small
                .filter(|it| Some(it) < usual.as_ref())
                .map_or(usual, |it| Some(it).max(least));
        }
        if needs_limit && amounts.limit.is_none() {
            amounts.limit = Quantity::read(&resource.limit.into());
        }
        if is_guaranteed && kept.is_none() {
            amounts.request = amounts.limit.clone();
        }
        // The user's amounts are set before the fit, so that the others follow them, and again
        // after it, so that they stand.
        amounts.set(given, is_guaranteed);
        bounds.fit(&mut amounts, resource.name);
        amounts.set(given, is_guaranteed);
        amounts
    }

    /// Whether the sidecar has to state a request, and whether it has to state a limit.
    fn needs(&self, has_kept_amounts: bool, class: Option<QosClass>) -> (bool, bool) {
        let Self { resource, bounds, .. } = self;
        let mut limited = self.pod.containers().map(|it| self.admitted(it).limit.is_some());
        let (for_request, for_limit) = match class {
            // The kubelet evicts a pod that uses more than the sum of these limits, and counts our
            // binary in that (`podEphemeralStorageLimitEviction` in pkg/kubelet/eviction).
            _ if *resource == STORAGE => (false, limited.any(|is| is)),
            None | Some(QosClass::BestEffort) => (false, false),
            _ if has_kept_amounts => (self.has_quota_on_requests(), self.has_quota_on_limits()),
            // If all the others have a CPU limit, a quota that we can't see may well demand it.
            _ => (true, *resource == MEMORY || limited.all(|is| is) || self.has_quota_on_limits()),
        };
        // A LimitRange's default was meant for an app, and would be far too much for the sidecar.
        let needs_limit = for_limit || bounds.defaults.limit.is_some() || bounds.ratio.is_some();
        (for_request || needs_limit || bounds.defaults.request.is_some(), needs_limit)
    }

    /// The largest request that shifts an autoscaler by no more than 5%. `None` if there is none to shift.
    ///
    /// Utilization is the use of all containers over their requests (`calculatePodRequests` in
    /// pkg/controller/podautoscaler/replica_calculator.go). Where a pod has requests of its own, those count.
    fn most_for_autoscaler(&self) -> Option<u128> {
        let is_scaled = self.context.scales_on_utilization_of(self.resource.name);
        if !is_scaled || has_pod_level_resources(self.pod) {
            return None;
        }
        let apps = self.pod.spec.containers.iter();
        let requests = apps.map(|it| Some(self.admitted(it).request?.thousandths));
        let sum = requests.sum::<Option<u128>>()?;
        (sum > 0).then_some(sum / 20)
    }

    fn change_to_scaling(&self, ours: &Amounts) -> Option<String> {
        let (name, most) = (self.resource.name, self.most_for_autoscaler()?);
        let effect = match self.bounds.with_defaults(ours.clone()).request {
            None => "can't compute it while the sidecar has no request",
            Some(request) if request.thousandths <= most => return None,
            Some(_) => {
                "now counts the sidecar's request, which is over 5% of the app's, so it scales up later or never"
            }
        };
        Some(format!(
            "a HorizontalPodAutoscaler on {name} utilization {effect}; change its metric from Resource to ContainerResource, with the app's container"
        ))
    }

    /// Why the API server will refuse the pod for these amounts, as far as we know its rules.
    fn refusal(&self, ours: &Amounts) -> Option<String> {
        let (name, advice, context) = (self.resource.name, self.advice(), self.context);
        let admitted = self.bounds.with_defaults(ours.clone());
        let (before, after) = (self.totals(None), self.totals(Some(&admitted)));
        // Whether the pod's total was within this amount, and the sidecar takes it beyond.
        let requests_exceed = |most: u128| before.requests <= most && most < after.requests;
        let limits_exceed = |most: u128| before.limits <= most && most < after.limits;

        let mut pod_maxima =
            context.limit_ranges("Pod").filter_map(|it| Some(it.max.get(name)?.thousandths));
        let of_pod = Amounts::read(&self.pod.spec.resources, name);
        let lacks_for_quota = (admitted.limit.is_none()
            && before.limits > 0
            && self.has_quota_on_limits())
            || (admitted.request.is_none() && before.requests > 0 && self.has_quota_on_requests());
        // A quota also counts what the pod's RuntimeClass adds for the sandbox.
        let overhead = self.pod.spec.overhead.get(name).map_or(0, |it| it.thousandths);
        let room = |prefix: &str| {
            context.room_in_quotas(&format!("{prefix}{name}"), self.pod)?.checked_sub(overhead)
        };
        let overdraws_quota = room("").is_some_and(requests_exceed)
            || room("requests.").is_some_and(requests_exceed)
            || room("limits.").is_some_and(limits_exceed);
        Some(if !self.bounds.allows(&admitted) {
            format!("a LimitRange will refuse the sidecar's {name}; {advice}")
        } else if pod_maxima.any(|most| requests_exceed(most) || limits_exceed(most)) {
            format!(
                "with the sidecar, the pod exceeds a LimitRange's maximum of {name} for a pod, and will be refused; raise it, or lower the app's limit"
            )
        } else if of_pod.request.is_some_and(|most| requests_exceed(most.thousandths)) {
            format!(
                "with the sidecar, the containers request more {name} than the pod's own `resources`, and it will be refused; raise that request"
            )
        } else if of_pod.limit.is_some() && ours.limit > of_pod.limit {
            format!(
                "the sidecar's {name} limit is above the pod's own, and it will be refused; {advice}"
            )
        } else if lacks_for_quota && self.resource != STORAGE {
            format!("a ResourceQuota will refuse the sidecar for not stating its {name}; {advice}")
        } else if overdraws_quota {
            format!(
                "a ResourceQuota has room for the pod's {name}, but not for the sidecar's too; raise it"
            )
        } else {
            return None;
        })
    }

    fn too_small(&self, ours: &Amounts) -> Option<String> {
        let (Resource { name, limit, .. }, advice) = (self.resource, self.advice());
        (ours.limit.is_some() && ours.limit < Quantity::read(&limit.into()))
            .then(|| format!("with its {name} limit under {limit}, the sidecar may be slow or be killed; {advice}"))
    }

    fn advice(&self) -> String {
        let (name, prefix) = (self.resource.name, self.context.setting_prefix);
        match self.resource == STORAGE {
            true => "change the LimitRange".into(),
            false => format!("see {prefix}{name}-request and {prefix}{name}-limit"),
        }
    }

    /// Ordinary init containers run before the others and one at a time, so each of them counts
    /// only if it needs more than those do together (`PodRequests` in k8s.io/component-helpers).
    fn totals(&self, sidecar: Option<&Amounts>) -> Totals {
        let spec = &self.pod.spec;
        let (lasting, passing): (Vec<_>, Vec<_>) =
            spec.init_containers.iter().partition(|it| it.restart_policy == "Always");
        let running = spec
            .containers
            .iter()
            .chain(lasting)
            .map(|it| self.admitted(it))
            .chain(sidecar.cloned());
        let total = |field: fn(Amounts) -> Option<Quantity>| {
            let amount = |amounts| field(amounts).map_or(0, |quantity| quantity.thousandths);
            let sum = running.clone().map(amount).fold(0, u128::saturating_add);
            passing.iter().map(|container| amount(self.admitted(container))).fold(sum, u128::max)
        };
        Totals { requests: total(|it| it.request), limits: total(|it| it.limit) }
    }

    fn admitted(&self, container: &Container) -> Amounts {
        self.bounds.admitted(&container.resources, self.resource.name)
    }

    fn has_quota_on_requests(&self) -> bool {
        let name = self.resource.name;
        self.context.has_quota_on(name) || self.context.has_quota_on(&format!("requests.{name}"))
    }

    fn has_quota_on_limits(&self) -> bool {
        self.context.has_quota_on(&format!("limits.{}", self.resource.name))
    }
}

/// A container's request and limit for one resource.
#[derive(Clone, Default, PartialEq)]
struct Amounts {
    request: Option<Quantity>,
    limit: Option<Quantity>,
}

impl Amounts {
    fn read(resources: &Resources, name: &str) -> Self {
        Self { request: resources.requests.get(name), limit: resources.limits.get(name) }
    }

    /// Applies the user's settings. An amount that was not given follows the one that was, as far
    /// as it must to keep the two valid, or equal in a Guaranteed pod.
    fn set(&mut self, given: &ResourceSettings, is_guaranteed: bool) {
        self.request = given.request.clone().unwrap_or(self.request.take());
        self.limit = given.limit.clone().unwrap_or(self.limit.take());
        let (Some(request), Some(limit)) = (&mut self.request, &mut self.limit) else { return };
        match (&given.request, &given.limit) {
            (Some(_), None) if is_guaranteed || request > limit => *limit = request.clone(),
            (None, Some(_)) if is_guaranteed || request > limit => *request = limit.clone(),
            _ => {}
        }
    }

    fn write(self, resources: &mut Object, name: &str) {
        for (kind, amount) in [("requests", self.request), ("limits", self.limit)] {
            let mut amounts =
                resources.get(kind).and_then(Value::as_object).cloned().unwrap_or_default();
            // An equal amount keeps its spelling, which may be the API server's. So does a zero.
            if amounts.get(name).and_then(Quantity::read) != amount {
                match amount {
                    Some(amount) => amounts.insert(name.into(), amount.written),
                    None => amounts.shift_remove(name),
                };
            }
            match amounts.is_empty() {
                true => resources.shift_remove(kind),
                false => resources.insert(kind.into(), amounts.into()),
            };
        }
    }
}

/// What the LimitRanges ask of each container, for one resource. This mirrors
/// plugin/pkg/admission/limitranger/admission.go.
struct Bounds {
    min: Option<Quantity>,
    max: Option<Quantity>,
    ratio: Option<Quantity>,
    defaults: Amounts,
}

impl Bounds {
    fn read(context: Context, name: &str) -> Self {
        let ranges = context.limit_ranges("Container");
        let all = |field: fn(&LimitRangeItem) -> &ResourceList| {
            ranges.clone().filter_map(move |range| field(range).get(name))
        };
        let (min, max) = (all(|it| &it.min).max(), all(|it| &it.max).min());
        // If the apps and the sidecar each keep the ratio for a pod, so does their sum.
        let ratios = ranges.clone().chain(context.limit_ranges("Pod"));
        let ratio = ratios.filter_map(|range| range.max_limit_request_ratio.get(name)).min();
        // As in `SetDefaults_LimitRangeItem` in pkg/apis/core/v1/defaults.go.
        let limit = all(|it| &it.default).next().or(max.clone());
        let request = all(|it| &it.default_request).next().or(limit.clone()).or(min.clone());
        Self { min, max, ratio, defaults: Amounts { request, limit } }
    }

    /// A container's amounts as the API server will store them.
    fn admitted(&self, resources: &Resources, name: &str) -> Amounts {
        let mut amounts = self.with_defaults(Amounts::read(resources, name));
        // A request of zero is not a missing one.
        if resources.requests.has(name) {
            amounts.request = resources.requests.get(name);
        }
        amounts
    }

    fn with_defaults(&self, Amounts { request, limit }: Amounts) -> Amounts {
        let request = request.or(limit.clone()).or(self.defaults.request.clone());
        Amounts { request, limit: limit.or(self.defaults.limit.clone()) }
    }

    fn fit(&self, amounts: &mut Amounts, name: &str) {
        for amount in [&mut amounts.request, &mut amounts.limit].into_iter().flatten() {
            *amount = self.min.clone().filter(|min| min > amount).unwrap_or(amount.clone());
            *amount = self.max.clone().filter(|max| max < amount).unwrap_or(amount.clone());
        }
        if let (Some(request), Some(limit)) = (&mut amounts.request, &mut amounts.limit) {
            *limit = request.clone().max(limit.clone());
            if let Some(least) = self.least_request(limit).filter(|it| *it > request.thousandths) {
                *request = Quantity::at_least(least, name).min(limit.clone());
            }
        }
    }

    fn least_request(&self, limit: &Quantity) -> Option<u128> {
        Some(limit.thousandths.saturating_mul(1000).div_ceil(self.ratio.as_ref()?.thousandths))
    }

    fn allows(&self, Amounts { request, limit }: &Amounts) -> bool {
        let keeps_ratio = || match (request, limit) {
            (Some(request), Some(limit)) => Some(request.thousandths) >= self.least_request(limit),
            _ => false,
        };
        *request >= self.min
            && (limit.is_none() || request <= limit)
            && (self.max.is_none() || *limit <= self.max)
            && (self.ratio.is_none() || keeps_ratio())
    }
}
