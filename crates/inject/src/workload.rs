//! Finds the pod templates in an object, and puts each to the plan.

use std::collections::BTreeSet;

use model::{Probe, config::RawSettings, text};
use serde_json::{Value, json};

use super::plan::{
    self,
    cluster::{Cluster, Context},
    decision::{Decision, PlanError, PlanErrorKind},
    json::{Get, items, value_at},
    repair::{self, Refit},
    settings::{ANNOTATION_PREFIX, INJECT, InjectSettings, OPT_IN, overlay, with_prefix},
};
use crate::view::{self, Labels, Metadata, NAME, Pod, probe_field};

#[derive(Clone)]
pub struct Job {
    pub action: Action,
    pub as_patch: bool,
}

#[derive(Clone)]
pub enum Action {
    Inject(RawSettings),
    Eject { without_probes: bool },
}

/// What was found and done in some workloads.
#[derive(Default)]
pub struct Journal {
    pub notes: Vec<Note>,
    /// The names of their containers.
    pub containers: BTreeSet<String>,
}

impl Journal {
    pub fn append(&mut self, other: Self) {
        self.notes.extend(other.notes);
        self.containers.extend(other.containers);
    }
}

/// What was done to one workload, or why not, or what will follow from it.
pub struct Note {
    pub kind: NoteKind,
    /// Such as `Deployment/shop`.
    pub workload: String,
    pub text: String,
}

/// In the order that they are shown, so that what matters most comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoteKind {
    Done,
    /// It was not injected, although it has probes and did not opt out.
    Skipped,
    Warning,
}

const TEMPLATE: &str = "/spec/template";

/// Other projects have kinds of the same names, so the API group counts too.
fn template_pointer(api_version: &str, kind: &str) -> Option<&'static str> {
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    match (group, kind) {
        ("", "Pod") => Some(""),
        ("", "ReplicationController")
        | ("apps" | "extensions", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("batch", "Job")
        | ("argoproj.io", "Rollout") => Some(TEMPLATE),
        ("batch", "CronJob") => Some("/spec/jobTemplate/spec/template"),
        _ => None,
    }
}

/// The type of an object, or of the list that it is in.
#[derive(Clone, Default)]
pub struct Type {
    api_version: String,
    pub kind: String,
}

impl Type {
    /// The API server leaves the type out of a typed list's items.
    pub fn of(object: &Value, list: &Self) -> Self {
        let api_version = object.at("apiVersion").as_str().unwrap_or(&list.api_version).into();
        let kind = object.at("kind").as_str().unwrap_or(list.kind.trim_end_matches("List")).into();
        Self { api_version, kind }
    }

    pub fn is_list(&self) -> bool {
        self.kind.ends_with("List")
    }
}

/// Adds the object to the cluster if it bears on the sidecar, and does the same for a list's items.
pub(crate) fn survey(object: &Value, list: &Type, cluster: &mut Cluster) {
    let of = Type::of(object, list);
    cluster.add(&of.api_version, &of.kind, object);
    if of.is_list() {
        items(object.at("items")).for_each(|item| survey(item, &of, cluster));
    }
}

/// Changes the object in place, and says whether it did. An error's pointer starts at the object.
pub(crate) fn rewrite(
    object: &mut Value,
    list: &Type,
    job: &Job,
    cluster: &Cluster,
    journal: &mut Journal,
) -> Result<bool, PlanError> {
    let of = Type::of(object, list);
    if of.is_list() && object.at("items").is_array() {
        let job = job_for_items(object, job)?;
        let items = object.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten();
        return items.enumerate().try_fold(false, |is_changed, (index, item)| {
            let rewritten = rewrite(item, &of, &job, cluster, journal);
            Ok(is_changed | rewritten.map_err(|error| error.below(&format!("/items/{index}")))?)
        });
    }
    let (metadata, kind): (Metadata, _) = (view::of(object.at("metadata")), of.kind.as_str());
    let (name, namespace) =
        (metadata.name.as_ref().unwrap_or(&metadata.generate_name), metadata.namespace.as_deref());
    let context =
        Context { cluster, kind, name, namespace, setting_prefix: "--", is_admission: false };
    let subject = text::one_line(&format!("{kind}/{name}"), 300);
    let mut note =
        |text: String, kind| journal.notes.push(Note { kind, workload: subject.clone(), text });
    let Some(pointer) = template_pointer(&of.api_version, kind) else {
        let has_opted_out = opts_out(&metadata.annotations) || opts_out(&metadata.labels);
        // The schema in a definition has the fields of probes too.
        let may_have_probes = kind != "CustomResourceDefinition" && !has_opted_out;
        if matches!(job.action, Action::Inject(_)) && may_have_probes && mentions_probe(object) {
            let text =
                "left alone: it has probes, but inject does not know this apiVersion and kind";
            note(text.into(), NoteKind::Skipped);
        }
        return Ok(false);
    };
    let Some(template) = object.pointer(pointer).filter(|template| template.at("spec").is_object())
    else {
        note("left alone: it has no pod template".into(), NoteKind::Done);
        return Ok(false);
    };
    let pod: Pod = view::of(template);
    journal.containers.extend(pod.containers().map(|container| container.name.clone()));
    let in_template = |error: PlanError| error.below(pointer);
    let decision = match &job.action {
        Action::Inject(flags) => annotations(object, pointer)
            .and_then(|own| plan::inject(template, flags, &own, context).map_err(in_template)),
        Action::Eject { without_probes } => {
            plan::eject(template, *without_probes).map_err(in_template)
        }
    };
    let in_workload = |PlanError { pointer, kind }| {
        PlanErrorKind::In { workload: subject.clone(), source: kind.into() }.located_at(pointer)
    };
    let (mut changed, notes) = match decision.map_err(in_workload)? {
        Decision::Change { template, notes } => (template, notes),
        Decision::OptedOut => {
            note(format!("left alone: {}", plan::OPTS_OUT), NoteKind::Done);
            return Ok(false);
        }
        Decision::NotWanted(why) | Decision::NotAsked(why) => {
            note(format!("left alone: {why}"), NoteKind::Done);
            return Ok(false);
        }
        Decision::Skipped(why) => {
            note(format!("left alone: {why}"), NoteKind::Skipped);
            return Ok(false);
        }
    };
    let (summary, is_ejected) = (
        [notes.summary, notes.not_asked].concat().join("; "),
        view::of::<Pod>(&changed).container(NAME).is_none(),
    );
    if job.as_patch {
        // The live workload may be the original, or this input if that was injected already.
        if let (Action::Inject(_), Ok(Decision::Change { template: original, .. })) =
            (&job.action, plan::eject(template, false))
        {
            name_removals(&original, &mut changed);
        }
        name_removals(template, &mut changed);
    }
    let is_changed = changed != *template;
    let text = match job.action {
        Action::Inject(_) if is_ejected => summary,
        Action::Inject(_) if is_changed => format!("injected {summary}"),
        Action::Inject(_) => format!("already injected: {summary}"),
        Action::Eject { .. } if is_changed => summary,
        Action::Eject { .. } => "left alone: it has neither sidecar nor probes".into(),
    };
    note(text, NoteKind::Done);
    [notes.refusals, notes.changes_to_scaling, notes.warnings]
        .concat()
        .into_iter()
        .for_each(|text| note(text, NoteKind::Warning));
    if let Some(template) = object.pointer_mut(pointer) {
        *template = changed;
    }
    Ok(is_changed)
}

/// Plans a pod that is about to be created, with its annotations over `flags`.
pub fn plan_pod(
    pod: &Value,
    flags: &RawSettings,
    context: Context,
) -> Result<Decision, PlanErrorKind> {
    annotations(pod, "")
        .and_then(|own| plan::inject(pod, flags, &own, context))
        .map_err(|error| error.kind)
}

/// For a pod that [`plan_pod`] has injected, and that other webhooks have changed since.
pub fn refit_pod(pod: &Value, context: Context) -> Result<Refit, PlanError> {
    repair::refit(pod, &annotations(pod, "")?, context)
}

/// Operators put probes anywhere in their own kinds.
fn mentions_probe(value: &Value) -> bool {
    match value {
        Value::Object(map) => {
            Probe::ALL.iter().any(|it| value.at(probe_field(*it)).is_object())
                || map.values().any(mentions_probe)
        }
        _ => items(value).any(mentions_probe),
    }
}

/// A KRM function gets its settings as a ConfigMap beside the items.
pub(crate) fn job_for_items(list: &Value, job: &Job) -> Result<Job, PlanError> {
    let mut job = job.clone();
    if let Action::Inject(flags) = &mut job.action
        && list.at("kind") == "ResourceList"
    {
        flags.extend(settings(list.at("functionConfig").at("data"), "", "/functionConfig/data")?);
    }
    Ok(job)
}

/// The workload's own, overridden by its template's. Either may also opt out by a label.
fn annotations(object: &Value, template: &str) -> Result<RawSettings, PlanError> {
    let mut all = RawSettings::new();
    for holder in ["", template] {
        let at = format!("{holder}/metadata/annotations");
        let own = settings(value_at(object, &at), ANNOTATION_PREFIX, &at)?;
        all = overlay(all, &own);
        if opts_out(&view::of(value_at(object, &format!("{holder}/metadata/labels")))) {
            all.insert(INJECT.into(), "false".into());
        }
    }
    Ok(all)
}

fn opts_out(labels: &Labels) -> bool {
    labels.0.get(OPT_IN).is_some_and(|value| value == "false" || value == false)
}

fn settings(map: &Value, prefix: &'static str, at: &str) -> Result<RawSettings, PlanError> {
    let settings = with_prefix(&view::of(map), prefix);
    for (key, text) in &settings {
        InjectSettings::read(&RawSettings::from([(key.clone(), text.clone())])).map_err(
            |error| {
                let escaped = format!("{prefix}{key}").replace('/', "~1");
                PlanErrorKind::Setting(prefix, error).located_at(format!("{at}/{escaped}"))
            },
        )?;
    }
    Ok(settings)
}

/// A merge only ever adds, so a patch has to name what must go. Otherwise a live probe would end up with
/// its old handler and its new one.
///
/// Adds to `new` a null for each field of `old` that it lacks, and a directive for each item.
pub(crate) fn name_removals(old: &Value, new: &mut Value) {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return };
    for (key, old) in old {
        match (new.entry(key).or_insert(Value::Null), merge_key(key)) {
            (Value::Array(new), Some(merge_key)) => name_removed_items(old, new, merge_key),
            (new, _) => name_removals(old, new),
        }
    }
}

/// For the lists that we change and that Kubernetes merges item by item.
fn merge_key(list: &str) -> Option<&'static str> {
    match list {
        "containers" | "initContainers" | "volumes" | "env" => Some("name"),
        "volumeMounts" => Some("mountPath"),
        _ => None,
    }
}

fn name_removed_items(old: &Value, new: &mut Vec<Value>, merge_key: &str) {
    for old in old.as_array().into_iter().flatten() {
        if new.contains(old) {
            continue;
        }
        match new.iter_mut().find(|new| new.at(merge_key) == old.at(merge_key)) {
            Some(new) => name_removals(old, new),
            None => new.push(json!({merge_key: old.at(merge_key), "$patch": "delete"})),
        }
    }
}
