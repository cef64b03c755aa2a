//! What becomes of one pod. There is no I/O here, and no way to refuse a pod.

use inject::{
    ANNOTATION_PREFIX, Cluster, Context, Decision, Get, IGNORED_ANNOTATION, OPT_IN, Refit,
    SKIPPED_ANNOTATION, STAMP_ANNOTATION, items,
    view::{self, Container, Labels, NAME, Pod},
    with_prefix,
};
use json_patch::Patch;
use model::{VERSION, config::RawSettings, text};
use runtime::log::LogFormat;
use serde_json::{Map, Value, json};
use strum::{EnumIter, IntoStaticStr};

use crate::pod::{self, LivePod, Workload};

pub(crate) const IMAGE_ANNOTATION: &str = "readylatch/image";
/// The chart's test has this label, and is the one pod that we inject in our own namespace.
const SELF_TEST_LABEL: &str = "readylatch/self-test";
/// A pod's controller names the revision of its template in one of these labels.
const REVISION_LABELS: [&str; 4] = [
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
];
/// The API server refuses a pod with more (`TotalAnnotationSizeLimitB` in apimachinery).
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

// What the administrator has chosen. clap would take a doc comment here for the commands' help.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct Policy {
    /// Settings of inject, which a namespace's and a pod's annotations override.
    #[arg(skip)]
    pub defaults: RawSettings,
    /// The webhook's own namespace, whose pods it never touches
    #[arg(long = "namespace", value_name = "NAME")]
    pub own_namespace: Option<String>,
    /// Another namespace never to touch, as kube-system never is. You can give several
    #[arg(long = "exclude-namespace", value_name = "NAME", value_delimiter = ',')]
    pub excluded_namespaces: Vec<String>,
    /// Let a pod or a namespace choose the sidecar's image with the annotation readylatch/image
    #[arg(long = "allow-image-annotation")]
    pub allows_image: bool,
    /// Add this Secret of the pod's namespace to its imagePullSecrets. You can give several
    #[arg(long = "pull-secret", value_name = "NAME", value_delimiter = ',')]
    pub pull_secrets: Vec<String>,
    /// Watch Namespaces, LimitRanges, ResourceQuotas, autoscalers, Services and Ingresses, to apply a
    /// namespace's settings, to fit the sidecar to them, and to leave it out where it would do harm
    #[arg(long = "read-namespace-rules")]
    pub reads_namespace_rules: bool,
    /// Take the sidecar out of a workload that can't start with it. Both the webhook and the
    /// controller need this flag, and without it the controller only reports
    #[arg(long = "back-out")]
    pub backs_out: bool,
}

/// What the caches say about a pod's namespace and its workload.
#[derive(Default)]
pub(crate) struct Known {
    pub cluster: Cluster,
    /// The revisions of the workload that are to go without the sidecar, each with the reason.
    pub back_outs: Vec<(String, String)>,
    /// The address of the controller's Service.
    pub controller: Option<String>,
}

impl Known {
    fn around<'a>(&'a self, pod: &'a LivePod, namespace: &'a str) -> Context<'a> {
        let (Workload { kind, name, .. }, cluster, namespace) =
            (pod.workload(), &self.cluster, Some(namespace));
        Context {
            cluster,
            kind,
            name,
            namespace,
            setting_prefix: ANNOTATION_PREFIX,
            is_admission: true,
        }
    }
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
    NoLiveness,
    NoReadiness,
    BackedOut,
    Operator,
    Unsupported,
    BadSettings,
    WouldBeRefused,
    WouldChangeScaling,
    BadRequest,
    Error,
}

#[derive(Debug)]
pub(crate) struct Outcome {
    /// `None` if the pod gets the sidecar.
    pub skipped: Option<SkipReason>,
    pub patch: Patch,
    /// For whoever has created the pod, and for the log.
    pub warning: Option<String>,
    /// We have decided about this pod before, so the call is not counted again.
    pub is_repeat: bool,
}

impl Outcome {
    /// The pod stays exactly as it is.
    pub(crate) fn untouched(reason: SkipReason) -> Self {
        Self { skipped: Some(reason), patch: Patch::default(), warning: None, is_repeat: false }
    }

    /// The pod gets only an annotation, which says why.
    pub(crate) fn skipped(pod: &Value, reason: SkipReason, why: &str) -> Self {
        Self::skipped_as(pod, pod.clone(), reason, why)
    }

    /// The same, where the pod is to become `native` too.
    fn skipped_as(pod: &Value, mut native: Value, reason: SkipReason, why: &str) -> Self {
        let why = text::one_line(why, 1000);
        annotate(&mut native, SKIPPED_ANNOTATION, Some(format!("{}: {why}", reason.into_str())));
        let is_wanted = matches!(
            reason,
            SkipReason::OptedOut
                | SkipReason::NoProbes
                | SkipReason::NoLiveness
                | SkipReason::NoReadiness
        );
        Self {
            patch: if annotations_fit(&native) {
                json_patch::diff(pod, &native)
            } else {
                Patch::default()
            },
            warning: (!is_wanted).then(|| format!("the pod keeps its own probes: {why}")),
            ..Self::untouched(reason)
        }
    }

    /// For a pod that we have decided about before, and that is to be as `repaired`.
    pub(crate) fn repeat(pod: &Value, repaired: &Value) -> Self {
        let patch = json_patch::diff(pod, repaired);
        Self { patch, is_repeat: true, ..Self::untouched(SkipReason::AlreadyInjected) }
    }
}

impl Policy {
    /// Our own log has the form that was chosen for the sidecars'.
    pub(crate) fn log_format(&self) -> LogFormat {
        let is_json = self.defaults.get("log-format").is_some_and(|format| format == "json");
        if is_json { LogFormat::Json } else { LogFormat::Text }
    }

    pub(crate) fn excludes(&self, namespace: &str) -> bool {
        let mut excluded = self.excluded_namespaces.iter().chain(&self.own_namespace);
        namespace == "kube-system" || excluded.any(|it| it == namespace)
    }

    /// Decides about a pod that is being created. The error says why a cache is not ready.
    ///
    /// The API server calls us a second time if a later webhook has changed the pod. That call only
    /// repairs our own part, and never reverses a skip, since a mesh's proxy may be in the pod by then.
    pub(crate) fn review(
        &self,
        pod: &Value,
        namespace: &str,
        known: Result<Known, String>,
    ) -> Outcome {
        let (view, live): (Pod, LivePod) = (view::of(pod), view::of(pod));
        let (labels, annotations) = (&view.metadata.labels, &view.metadata.annotations);
        // A mirror pod only shows a static one, which the kubelet runs from its own file.
        let is_mirror = annotations.has("kubernetes.io/config.mirror");
        let is_self_test =
            labels.has(SELF_TEST_LABEL) && self.own_namespace.as_deref() == Some(namespace);
        // A bare pod may be a copy of one that was once left alone.
        let is_no_copy = live.metadata.owner().is_some() || live.revision().is_some();
        if is_mirror || (self.excludes(namespace) && !is_self_test) {
            Outcome::untouched(SkipReason::Excluded)
        } else if live.has_sidecar() {
            self.repair(pod, &live, namespace, known.ok())
        } else if live.skipped().is_some() && is_no_copy {
            Outcome::repeat(pod, pod)
        } else if [labels, annotations].iter().any(|it| it.get(OPT_IN) == Some("false")) {
            Outcome::skipped(pod, SkipReason::OptedOut, "readylatch/inject is false")
        } else if let Some(why) = operators_objection(labels) {
            Outcome::skipped(pod, SkipReason::Operator, why)
        } else {
            match known {
                Ok(known) => self.inject(pod, namespace, &known, &live),
                Err(why) => Outcome::skipped(pod, SkipReason::Error, &why),
            }
        }
    }

    /// As [`Policy::review`], for a new pod of a workload that has no back-out.
    pub(crate) fn review_in(&self, pod: &Value, namespace: &str, cluster: Cluster) -> Outcome {
        self.review(pod, namespace, Ok(Known { cluster, ..Known::default() }))
    }

    fn inject(&self, pod: &Value, namespace: &str, known: &Known, live: &LivePod) -> Outcome {
        let (mut original, mut defaults) = (pod.clone(), self.defaults.clone());
        // Whoever can create a pod can run any image, but not under a name that policies trust.
        let annotations =
            original.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        let ignores_image = !self.allows_image
            && annotations.is_some_and(|it| it.shift_remove(IMAGE_ANNOTATION).is_some());
        // On the host's network each pod needs a port of its own, which a default is not.
        if pod.at("spec").at("hostNetwork") == true {
            defaults.remove("port");
        }
        if let Some(address) = &known.controller {
            defaults.entry("controller".into()).or_insert(address.clone());
        }
        let skip = |reason, why: &str| Outcome::skipped(pod, reason, why);
        let (mut injected, notes) =
            match inject::plan_pod(&original, &defaults, known.around(live, namespace)) {
                Ok(Decision::Change { template, notes }) => (template, notes),
                Ok(Decision::Skipped(why)) => return skip(SkipReason::Unsupported, &why),
                Ok(Decision::OptedOut) => {
                    return skip(
                        SkipReason::OptedOut,
                        "its namespace sets readylatch/inject to false",
                    );
                }
                Ok(Decision::NotWanted(why)) => return skip(SkipReason::NoProbes, &why),
                Ok(Decision::NotAsked(why)) => return skip(SkipReason::NoReadiness, &why),
                Err(error) => return skip(SkipReason::BadSettings, &error.to_string()),
            };
        let [before, after] = [pod, &injected].map(view::of::<Pod>);
        let anyway = |why: &str| format!("{why}; label the pod itself to inject it anyway");
        if has_nothing_to_gain(&before, &after) {
            return match notes.not_asked.first() {
                Some(why) => skip(SkipReason::NoReadiness, why),
                None => {
                    skip(SkipReason::NoLiveness, &anyway("it has no liveness or startup probe"))
                }
            };
        } else if let Some(why) = notes.refusals.first() {
            return skip(SkipReason::WouldBeRefused, why);
        } else if !before.metadata.opts_in()
            && let Some(why) = notes.changes_to_scaling.first()
        {
            return skip(
                SkipReason::WouldChangeScaling,
                &anyway(&format!("with the sidecar, {why}")),
            );
        }
        let ignored =
            Some(text::one_line(&notes.ignored.join("; "), 1000)).filter(|it| !it.is_empty());
        let revision = &self.revision(pod, namespace, &known.cluster);
        let stamp = Some(live.stamp(revision));
        if let Some((_, why)) = known.back_outs.iter().find(|(it, _)| it == revision) {
            let mut native = pod.clone();
            annotate(&mut native, STAMP_ANNOTATION, stamp);
            return Outcome::skipped_as(pod, native, SkipReason::BackedOut, why);
        }
        annotate(&mut injected, STAMP_ANNOTATION, stamp);
        annotate(&mut injected, SKIPPED_ANNOTATION, None);
        annotate(&mut injected, IGNORED_ANNOTATION, ignored.clone());
        if !self.pull_secrets.is_empty() {
            self.add_pull_secrets(&mut injected);
        }
        if !annotations_fit(&injected) {
            return skip(SkipReason::WouldBeRefused, "its annotations leave no room for ours");
        }
        Outcome {
            skipped: None,
            patch: json_patch::diff(&original, &injected),
            warning: (ignored
                .map(|it| format!("the namespace has a setting that is ignored: {it}")))
            .or(ignores_image.then(|| {
                format!("{IMAGE_ANNOTATION} is ignored, because the webhook does not allow it")
            })),
            is_repeat: false,
        }
    }

    /// For a pod that has the sidecar already.
    fn repair(
        &self,
        pod: &Value,
        live: &LivePod,
        namespace: &str,
        known: Option<Known>,
    ) -> Outcome {
        let (mut repaired, mut is_stamped) = (pod.clone(), live.revision().is_some());
        inject::restore_restart_policy(&mut repaired);
        // A careless webhook replaces all annotations, and with no stamp we would never back out.
        // Without a label, a revision is a hash of the pod's images and annotations, which have changed since
        // the first call. So we can make the same stamp again only for a pod that has such a label.
        if let Some(known) = &known
            && !is_stamped
            && live.skipped().is_none()
            && template_label(&view::of(pod)).is_some()
            && was_sent_without_sidecar(pod)
        {
            let revision = &self.revision(pod, namespace, &known.cluster);
            annotate(&mut repaired, STAMP_ANNOTATION, Some(live.stamp(revision)));
            is_stamped = true;
        }
        let refit = match known {
            Some(known) if is_stamped => {
                inject::refit_pod(&repaired, known.around(live, namespace)).ok()
            }
            _ => None,
        };
        match refit {
            Some(Refit::Fitted(fitted)) => Outcome::repeat(pod, &fitted),
            Some(Refit::Ejected(mut native, why)) => {
                annotate(&mut native, STAMP_ANNOTATION, None);
                Outcome::skipped_as(pod, native, SkipReason::WouldBeRefused, &why)
            }
            None => Outcome { is_repeat: is_stamped, ..Outcome::repeat(pod, &repaired) },
        }
    }

    /// A hash that changes when the pod's template or our settings for it do.
    ///
    /// The API server has added to the pod by now, and adds something else to each. So we go by the
    /// label in which its controller names the template. A Job's pod and a bare pod have no such label,
    /// and are told by their images and their annotations.
    pub(crate) fn revision(&self, pod: &Value, namespace: &str, cluster: &Cluster) -> String {
        let pod: Pod = view::of(pod);
        let template = match template_label(&pod) {
            Some(label) => json!(label),
            None => json!([
                Vec::from_iter(pod.containers().map(|it| (&it.name, &it.image))),
                with_prefix(&pod.metadata.annotations, ANNOTATION_PREFIX),
            ]),
        };
        let settings = [&self.defaults, &cluster.settings_of(Some(namespace)).unwrap_or_default()];
        let ours = json!([VERSION, self.allows_image, self.pull_secrets]);
        pod::hash(&json!([template, settings, ours]).to_string())
    }

    /// Those of the pod's service account have been added before we are called, and stay.
    fn add_pull_secrets(&self, pod: &mut Value) {
        let Some(Value::Object(spec)) = pod.get_mut("spec") else { return };
        let theirs = spec.entry("imagePullSecrets").or_insert(Value::Null);
        let ours = self.pull_secrets.iter().map(|name| json!({"name": name}));
        let missing = ours.filter(|secret| !items(theirs).any(|it| it == secret));
        *theirs = items(theirs).cloned().chain(missing).collect();
    }
}

fn template_label(pod: &Pod) -> Option<&str> {
    REVISION_LABELS.iter().find_map(|label| pod.metadata.labels.get(label))
}

/// The API server notes which fields the pod's creator has sent before it calls any webhook.
fn was_sent_without_sidecar(pod: &Value) -> bool {
    let entries = pod.at("metadata").at("managedFields");
    let has_sidecar = |entry: &Value| {
        let (spec, key) = (entry.at("fieldsV1").at("f:spec"), format!(r#"k:{{"name":"{NAME}"}}"#));
        ["f:initContainers", "f:containers"].iter().any(|list| spec.at(list).get(&key).is_some())
    };
    items(entries).next().is_some() && !items(entries).any(has_sidecar)
}

/// Only liveness and startup probes kill. So a pod that has neither gets the sidecar only if it has
/// asked for it itself, and not merely its namespace. A readiness check of ours is such a request.
fn has_nothing_to_gain(original: &Pod, injected: &Pod) -> bool {
    let settings = with_prefix(&original.metadata.annotations, ANNOTATION_PREFIX);
    let has_asked = original.metadata.opts_in()
        || settings.keys().any(|key| key.split('.').next() == Some("ready"));
    let can_kill = |it: &Container| it.liveness_probe.is_some() || it.startup_probe.is_some();
    let is_gated = |it: &&Container| it.handlers().any(|hook| hook.runs_ours("poststart"));
    // We may have added a liveness probe, or moved a startupProbe into the sidecar.
    let mut gated = injected.containers().filter(is_gated);
    !has_asked
        && !gated.any(|it| can_kill(it) || original.container(&it.name).is_some_and(can_kill))
}

/// Sets an annotation, or removes it.
fn annotate(pod: &mut Value, key: &str, value: Option<String>) {
    match (annotations_of(pod), value) {
        (Some(annotations), Some(value)) => drop(annotations.insert(key.into(), value.into())),
        (Some(annotations), None) => drop(annotations.shift_remove(key)),
        (None, _) => {}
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
