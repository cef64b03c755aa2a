//! The sidecar's requests and limits.
//!
//! They begin as the least that keeps the pod's QoS class, or as an earlier inject left them. They
//! are then fitted to the namespace's LimitRanges and ResourceQuotas, and the user's settings come
//! last. Whatever still does not fit becomes a warning.

use serde_json::{Value, json};

use super::{
    amounts::Amounts,
    cluster::Surroundings,
    json::{Get, items},
    limit_range::Bounds,
    pod,
    quantity::Quantity,
    settings::{InjectSettings, ResourceSettings},
};

struct Resource {
    name: &'static str,
    request: &'static str,
    /// For when the sidecar has to have one.
    limit: &'static str,
}

/// The limit is the least at which no probe is late and the pod starts promptly; see
/// docs/performance.md.
const CPU: Resource = Resource { name: "cpu", request: "10m", limit: "50m" };
const MEMORY: Resource = Resource { name: "memory", request: "16Mi", limit: "32Mi" };
/// Room for our binary, a second copy while it is repaired, the saved state and the log.
const STORAGE: Resource = Resource { name: "ephemeral-storage", request: "16Mi", limit: "48Mi" };

/// Mirrors `ComputePodQOS` in pkg/apis/core/v1/helper/qos/qos.go.
#[derive(Clone, Copy, PartialEq, strum::Display)]
enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

pub struct Fitted {
    pub resources: Value,
    /// Why the API server will refuse the pod with them, as far as we know its rules.
    pub refusals: Vec<String>,
}

/// `kept` is what the sidecar has now, if it has been injected before.
pub fn for_sidecar(
    template: &Value,
    kept: Option<&Value>,
    settings: &InjectSettings,
    around: Surroundings,
    warnings: &mut Vec<String>,
) -> Fitted {
    let mut refusals = Vec::new();
    let kept = kept.filter(|kept| **kept != json!({}));
    let apps = Vec::from_iter(pod::containers(template).map(|container| container.at("resources")));
    let class = qos_class(&apps, around);
    // Pod-level resources set the class and bound the sum, so the sidecar needs none of its own.
    let has_pod_level = [CPU, MEMORY].iter().any(|it| {
        Amounts::read(template.at("spec").at("resources"), it.name) != Amounts::default()
    });
    let keeps_class = |wanted| class == wanted && !has_pod_level;
    let mut resources = kept.and_then(Value::as_object).cloned().unwrap_or_default();
    let unset = ResourceSettings::default();
    for (resource, given) in [(CPU, &settings.cpu), (MEMORY, &settings.memory), (STORAGE, &unset)] {
        let (name, bounds) = (resource.name, Bounds::read(around, resource.name));
        let mut limited = apps.iter().map(|app| bounds.admitted(app, name).limit.is_some());
        let is_guaranteed = keeps_class(QosClass::Guaranteed) && name != STORAGE.name;
        let (needs_request, needs_limit) = match name {
            // The kubelet evicts a pod that uses more than the sum of these limits, and counts our
            // binary in that (`podEphemeralStorageLimitEviction` in pkg/kubelet/eviction).
            "ephemeral-storage" => (false, limited.any(|is| is)),
            _ if kept.is_some() || has_pod_level || class == QosClass::BestEffort => (false, false),
            // If all the others have a CPU limit, a quota that we can't see may well demand it.
            _ => (true, name == MEMORY.name || limited.all(|is| is)),
        };
        let has_quota = |key: String| {
            name != STORAGE.name
                && !has_pod_level
                && class != QosClass::BestEffort
                && around.has_quota_on(&key)
        };
        let needs_limit =
            needs_limit || bounds.needs_limit() || has_quota(format!("limits.{name}"));
        let needs_request = needs_request
            || needs_limit
            || bounds.needs_request()
            || has_quota(format!("requests.{name}"))
            || has_quota(name.into());

        let mut amounts = kept.map(|kept| Amounts::read(kept, name)).unwrap_or_default();
        let usual =
            |text: &str, is_needed: bool| Quantity::read(&text.into()).filter(|_| is_needed);
        // A missing request defaults to the limit, so one that was left out stays out.
        amounts.request =
            amounts.request.or(usual(resource.request, needs_request && amounts.limit.is_none()));
        amounts.limit = amounts.limit.or(usual(resource.limit, needs_limit));
        if is_guaranteed && kept.is_none() {
            amounts.request = amounts.limit.clone();
        }
        amounts.set(given, is_guaranteed);
        bounds.fit(&mut amounts, name);
        amounts.set(given, is_guaranteed);
        amounts.clone().write(&mut resources, name);
        match refusal(name, &amounts, &bounds, template, around) {
            Some(why) => refusals.push(why),
            None => warnings.extend(too_small(&resource, &amounts)),
        }
    }
    let resources = Value::Object(resources);
    let class_now = qos_class(&[&apps[..], &[&resources]].concat(), around);
    // What an earlier inject fitted to a LimitRange's defaults can't be judged without them.
    let was_fitted = class == QosClass::BestEffort && kept == Some(&resources);
    if class_now != class && !has_pod_level && !was_fitted {
        warnings.push(format!(
            "the sidecar's resources change the pod's QoS class from {class} to {class_now}; see \
             --cpu-request, --cpu-limit, --memory-request and --memory-limit"
        ));
    }
    Fitted {
        resources: Some(resources).filter(|resources| *resources != json!({})).into(),
        refusals,
    }
}

/// Whether these are what release 0.1 wrote, and so were never tuned by anyone.
pub fn is_earlier_default(resources: &Value) -> bool {
    let (small, large) =
        (json!({"cpu": "10m", "memory": "16Mi"}), json!({"cpu": "100m", "memory": "32Mi"}));
    [(&large, &large), (&small, &large), (&small, &json!({"memory": "32Mi"}))]
        .iter()
        .any(|(requests, limits)| *resources == json!({"requests": requests, "limits": limits}))
}

fn qos_class(containers: &[&Value], around: Surroundings) -> QosClass {
    let all = Vec::from_iter([CPU.name, MEMORY.name].into_iter().flat_map(|name| {
        let bounds = Bounds::read(around, name);
        containers.iter().map(move |resources| bounds.admitted(resources, name))
    }));
    if all.iter().all(|amounts| *amounts == Amounts::default()) {
        QosClass::BestEffort
    } else if all.iter().all(|it| it.limit.is_some() && it.request == it.limit) {
        QosClass::Guaranteed
    } else {
        QosClass::Burstable
    }
}

fn advice(name: &str) -> String {
    match name {
        "ephemeral-storage" => "change the LimitRange".into(),
        _ => format!("see --{name}-request and --{name}-limit"),
    }
}

fn too_small(Resource { name, limit, .. }: &Resource, ours: &Amounts) -> Option<String> {
    (ours.limit.is_some() && ours.limit < Quantity::read(&(*limit).into())).then(|| {
        format!(
            "with its {name} limit under {limit}, the sidecar may be slow or be killed; {}",
            advice(name)
        )
    })
}

/// What will refuse the pod for these amounts, and which setting avoids it.
fn refusal(
    name: &str,
    ours: &Amounts,
    bounds: &Bounds,
    template: &Value,
    around: Surroundings,
) -> Option<String> {
    let advice = advice(name);
    let (before, admitted) =
        (pod_total(template, name, bounds, None), bounds.with_defaults(ours.clone()));
    let after = pod_total(template, name, bounds, Some(&admitted));
    // Which of the pod's totals the sidecar takes past this amount.
    let passes = |most: Option<Quantity>| {
        let ([requests, limits], [requests_now, limits_now]) = (before, after);
        [requests..requests_now, limits..limits_now]
            .map(|added| most.as_ref().is_some_and(|most| added.contains(&most.thousandths)))
    };
    let mut pod_maxima = around.limit_ranges("Pod").map(|it| Quantity::read(it.at("max").at(name)));
    let of_pod = Amounts::read(template.at("spec").at("resources"), name);
    let [passes_own_request, _] = passes(of_pod.request);
    let ([app_requests, app_limits], has_quota) =
        (before, |prefix| around.has_quota_on(&format!("{prefix}{name}")));
    let lacks_for_quota = (admitted.limit.is_none() && app_limits > 0 && has_quota("limits."))
        || (admitted.request.is_none()
            && app_requests > 0
            && (has_quota("requests.") || has_quota("")));
    let overdraws_quota =
        [("", 0), ("requests.", 0), ("limits.", 1)].into_iter().any(|(prefix, total)| {
            let added = before.into_iter().zip(after).nth(total).map(|(from, to)| from..to);
            around
                .room_in_quotas(&format!("{prefix}{name}"))
                .is_some_and(|room| added.is_some_and(|it| it.contains(&room)))
        });
    Some(if !bounds.allows(&admitted) {
        format!("a LimitRange will refuse the sidecar's {name}; {advice}")
    } else if pod_maxima.any(|max| passes(max).contains(&true)) {
        format!(
            "with the sidecar, the pod passes a LimitRange's maximum of {name} for a pod, and will be refused; raise it, or lower the app's limit"
        )
    } else if passes_own_request {
        format!(
            "with the sidecar, the containers request more {name} than the pod's own `resources`, and it will be refused; raise that request"
        )
    } else if of_pod.limit.is_some() && ours.limit > of_pod.limit {
        format!(
            "the sidecar's {name} limit is above the pod's own, and it will be refused; {advice}"
        )
    } else if lacks_for_quota && name != STORAGE.name {
        format!("a ResourceQuota will refuse the sidecar for not stating its {name}; {advice}")
    } else if overdraws_quota {
        format!(
            "a ResourceQuota has room for the pod's {name}, but not for the sidecar's too; raise it"
        )
    } else {
        return None;
    })
}

/// The pod's requests and its limits, in thousandths. Ordinary init containers run before the
/// others and one at a time (`PodRequests` in k8s.io/component-helpers/resource).
fn pod_total(
    template: &Value,
    name: &str,
    bounds: &Bounds,
    sidecar: Option<&Amounts>,
) -> [u128; 2] {
    let of = |container: &Value| bounds.admitted(container.at("resources"), name);
    let (lasting, passing): (Vec<_>, Vec<_>) = items(template.at("spec").at("initContainers"))
        .partition(|it| it.at("restartPolicy") == "Always");
    let running =
        items(template.at("spec").at("containers")).chain(lasting).map(of).chain(sidecar.cloned());
    let fields: [fn(Amounts) -> Option<Quantity>; 2] = [|it| it.request, |it| it.limit];
    fields.map(|field| {
        let amount = |amounts| field(amounts).map_or(0, |quantity| quantity.thousandths);
        let sum = running.clone().map(amount).fold(0, u128::saturating_add);
        passing.iter().map(|container| amount(of(container))).fold(sum, u128::max)
    })
}
