//! What becomes of one pod. There is no I/O here, and no way to refuse a pod.

use json_patch::Patch;
use serde_json::{Map, Value, json};
use strum::{EnumIter, IntoStaticStr};

use crate::{
    api::text,
    config::setting::RawSettings,
    kube::{
        inject::{self, Cluster, Decision, Get, OPT_IN, SKIPPED_ANNOTATION, items},
        view::{self, Labels, NAME, Pod},
    },
};

const IMAGE_ANNOTATION: &str = "readylatch/image";
/// The API server refuses a pod with more (`TotalAnnotationSizeLimitB` in apimachinery).
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// What the administrator has chosen.
#[derive(Default)]
pub struct Policy {
    /// Settings of inject, which a pod's annotations override.
    pub defaults: RawSettings,
    pub allows_image: bool,
    pub pull_secrets: Vec<String>,
    /// Besides kube-system.
    pub excluded_namespaces: Vec<String>,
}

/// This is the `reason` label of a metric, and the first word of the annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum SkipReason {
    AlreadyInjected,
    /// It is no new pod, or is one that we never touch.
    Excluded,
    OptedOut,
    NoProbes,
    Operator,
    Unsupported,
    BadSettings,
    WouldBeRefused,
    BadRequest,
    Error,
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` if the pod gets the sidecar.
    pub skipped: Option<SkipReason>,
    pub patch: Patch,
    /// For whoever has created the pod, and for the log.
    pub warning: Option<String>,
}

impl Outcome {
    /// The pod stays exactly as it is.
    pub fn untouched(reason: SkipReason) -> Self {
        Self { skipped: Some(reason), patch: Patch::default(), warning: None }
    }

    /// The pod gets only an annotation, which says why.
    pub fn skipped(pod: &Value, reason: SkipReason, why: &str) -> Self {
        let (why, mut noted) = (text::one_line(why, 1000), pod.clone());
        if let Some(annotations) = annotations_of(&mut noted) {
            annotations
                .insert(SKIPPED_ANNOTATION.into(), format!("{}: {why}", reason.into_str()).into());
        }
        let is_wanted = matches!(reason, SkipReason::OptedOut | SkipReason::NoProbes);
        Self {
            skipped: Some(reason),
            patch: if annotations_fit(&noted) {
                json_patch::diff(pod, &noted)
            } else {
                Patch::default()
            },
            warning: (!is_wanted).then(|| format!("the pod keeps its own probes: {why}")),
        }
    }
}

impl Policy {
    /// The outcome, if it does not depend on the plan.
    pub fn screen(&self, pod: &Value, namespace: &str) -> Option<Outcome> {
        let view: Pod = view::of(pod);
        let (labels, annotations) = (&view.metadata.labels, &view.metadata.annotations);
        // A mirror pod only shows a static one, which the kubelet runs from its own file.
        let is_mirror = annotations.has("kubernetes.io/config.mirror");
        if is_mirror
            || namespace == "kube-system"
            || self.excluded_namespaces.iter().any(|it| it == namespace)
        {
            Some(Outcome::untouched(SkipReason::Excluded))
        } else if view.container(NAME).is_some() {
            Some(Outcome::untouched(SkipReason::AlreadyInjected))
        } else if [labels, annotations].iter().any(|it| it.get(OPT_IN) == Some("false")) {
            Some(Outcome::skipped(pod, SkipReason::OptedOut, "readylatch/inject is false"))
        } else {
            Some(Outcome::skipped(pod, SkipReason::Operator, operators_objection(labels)?))
        }
    }

    /// `cluster` has what is known of the namespace's rules.
    pub fn inject(&self, pod: &Value, namespace: &str, cluster: &Cluster) -> Outcome {
        let (mut original, mut defaults) = (pod.clone(), self.defaults.clone());
        // Whoever can create a pod can run any image, but not under a name that policies trust.
        let annotations =
            original.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        let ignored_image = annotations
            .filter(|_| !self.allows_image)
            .and_then(|it| it.shift_remove(IMAGE_ANNOTATION));
        // On the host's network each pod needs a port of its own, which a default is not.
        if pod.at("spec").at("hostNetwork") == true {
            defaults.remove("port");
        }
        let skip = |reason, why: &str| Outcome::skipped(pod, reason, why);
        let mut injected = match inject::plan_pod(&original, namespace, &defaults, cluster) {
            Ok(Decision::Change { template, notes }) => match notes.refusals.first() {
                Some(why) => return skip(SkipReason::WouldBeRefused, why),
                None => template,
            },
            Ok(Decision::Skipped(why)) => {
                return skip(SkipReason::Unsupported, &why);
            }
            Ok(Decision::NotWanted(why)) => return skip(SkipReason::NoProbes, &why),
            Err(error) => return skip(SkipReason::BadSettings, &error.to_string()),
        };
        // A copy of a pod that was once left alone.
        annotations_of(&mut injected)
            .map(|annotations| annotations.shift_remove(SKIPPED_ANNOTATION));
        self.add_pull_secrets(&mut injected);
        if !annotations_fit(&injected) {
            return skip(SkipReason::WouldBeRefused, "its annotations leave no room for ours");
        }
        Outcome {
            skipped: None,
            patch: json_patch::diff(&original, &injected),
            warning: ignored_image.map(|_| {
                format!("{IMAGE_ANNOTATION} is ignored, because the webhook does not allow it")
            }),
        }
    }

    /// Those of the pod's service account have been added before we are called, and stay.
    fn add_pull_secrets(&self, pod: &mut Value) {
        let Some(Value::Object(spec)) =
            pod.get_mut("spec").filter(|_| !self.pull_secrets.is_empty())
        else {
            return;
        };
        let theirs = spec.entry("imagePullSecrets").or_insert(Value::Null);
        let ours = self.pull_secrets.iter().map(|name| json!({"name": name}));
        let missing = ours.filter(|secret| !items(theirs).any(|it| it == secret));
        *theirs = items(theirs).cloned().chain(missing).collect();
    }
}

/// Why the operator that has built this pod would not want us in it.
fn operators_objection(labels: &Labels) -> Option<&'static str> {
    if labels.get("kubevirt.io") == Some("virt-launcher") {
        Some("KubeVirt sends the pod's ports to its guest")
    } else if labels.get("serving.knative.dev/revision").is_some() {
        Some("Knative has moved its readiness probe to queue-proxy")
    } else if labels.get("cnpg.io/cluster").is_some() && labels.get(OPT_IN) != Some("true") {
        Some(
            "CloudNativePG fences an isolated primary by its liveness probe, which a hold would delay; label the pod itself to inject it anyway",
        )
    } else {
        None
    }
}

fn annotations_of(pod: &mut Value) -> Option<&mut Map<String, Value>> {
    ["metadata", "annotations"].into_iter().try_fold(pod.as_object_mut()?, |parent, key| {
        let field = parent.entry(key).or_insert(Value::Null);
        if field.is_null() {
            *field = json!({});
        }
        field.as_object_mut()
    })
}

fn annotations_fit(pod: &Value) -> bool {
    let annotations = pod.at("metadata").at("annotations").as_object().into_iter().flatten();
    let sizes = annotations.map(|(key, value)| key.len() + value.as_str().map_or(0, str::len));
    sizes.sum::<usize>() <= MAX_ANNOTATION_BYTES
}
