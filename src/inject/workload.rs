//! Finds the pod templates in an object, and puts each to the plan.

use serde_json::Value;

use super::{
    patch,
    plan::{
        self,
        decision::{Decision, PlanError, PlanErrorKind},
        json::Get,
        pod::has_probes,
        settings::{ANNOTATION_PREFIX, InjectSettings},
    },
};
use crate::{api::text, config::model::RawSettings};

pub struct Job {
    pub action: Action,
    pub as_patch: bool,
}

pub enum Action {
    Inject(RawSettings),
    Eject { without_probes: bool },
}

/// What was done to one workload, or why not.
pub struct Note {
    pub text: String,
    /// It has probes that nobody asked us to leave, and none is fronted.
    pub is_miss: bool,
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
    kind: String,
}

/// Changes the object in place, and says whether it did. An error's pointer starts at the object.
pub fn rewrite(
    object: &mut Value,
    list: &Type,
    job: &Job,
    notes: &mut Vec<Note>,
) -> Result<bool, PlanError> {
    // The API server leaves the type out of a typed list's items.
    let api_version = object.at("apiVersion").as_str().unwrap_or(&list.api_version).to_owned();
    let kind = object.at("kind").as_str().unwrap_or(list.kind.trim_end_matches("List")).to_owned();
    if kind.ends_with("List") && object.at("items").is_array() {
        return rewrite_list(object, &Type { api_version, kind }, job, notes);
    }
    let metadata = object.at("metadata");
    let name =
        metadata.at("name").as_str().or(metadata.at("generateName").as_str()).unwrap_or_default();
    let subject = text::one_line(&format!("{kind}/{name}"), 300);
    let mut note =
        |text: String, is_miss| notes.push(Note { text: format!("{subject}: {text}"), is_miss });
    let Some(pointer) = template_pointer(&api_version, &kind) else {
        if matches!(job.action, Action::Inject(_))
            && object.pointer(TEMPLATE).is_some_and(has_probes)
        {
            note("left alone: inject does not know this apiVersion and kind".into(), true);
        }
        return Ok(false);
    };
    let Some(template) = object.pointer(pointer).filter(|template| template.at("spec").is_object())
    else {
        note("left alone: it has no pod template".into(), false);
        return Ok(false);
    };
    let in_template = |error: PlanError| error.below(pointer);
    let decision = match &job.action {
        Action::Inject(flags) => annotations(object, pointer)
            .and_then(|own| plan::inject(template, flags, &own).map_err(in_template)),
        Action::Eject { without_probes } => {
            plan::eject(template, *without_probes).map_err(in_template)
        }
    };
    let in_workload = |PlanError { pointer, kind }| {
        PlanErrorKind::In { workload: subject.clone(), source: kind.into() }.at(pointer)
    };
    let (mut changed, summary) = match decision.map_err(in_workload)? {
        Decision::Change { template, summary } => (template, summary),
        Decision::Leave { why, is_miss } => {
            note(format!("left alone: {why}"), is_miss);
            return Ok(false);
        }
    };
    if job.as_patch {
        // The live workload may be the original, or this input if that was injected already.
        if let (Action::Inject(_), Ok(Decision::Change { template: original, .. })) =
            (&job.action, plan::eject(template, false))
        {
            patch::name_removals(&original, &mut changed);
        }
        patch::name_removals(template, &mut changed);
    }
    let is_changed = changed != *template;
    let text = match job.action {
        Action::Inject(_) if is_changed => format!("injected {summary}"),
        Action::Inject(_) => format!("already injected: {summary}"),
        Action::Eject { .. } if is_changed => summary,
        Action::Eject { .. } => "left alone: it has neither sidecar nor probes".into(),
    };
    note(text, false);
    if let Some(template) = object.pointer_mut(pointer) {
        *template = changed;
    }
    Ok(is_changed)
}

fn rewrite_list(
    list: &mut Value,
    of: &Type,
    job: &Job,
    notes: &mut Vec<Note>,
) -> Result<bool, PlanError> {
    // A KRM function gets its settings as a ConfigMap beside the items.
    let configured;
    let job = match (&job.action, list.at("functionConfig").at("data")) {
        (Action::Inject(flags), data @ Value::Object(_)) if of.kind == "ResourceList" => {
            let mut flags = flags.clone();
            flags.extend(settings(data, "", "/functionConfig/data")?);
            configured = Job { action: Action::Inject(flags), ..*job };
            &configured
        }
        _ => job,
    };
    let mut is_changed = false;
    for (index, item) in
        list.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().enumerate()
    {
        is_changed |= rewrite(item, of, job, notes)
            .map_err(|error| error.below(&format!("/items/{index}")))?;
    }
    Ok(is_changed)
}

/// The workload's own, overridden by its template's.
fn annotations(object: &Value, template: &str) -> Result<RawSettings, PlanError> {
    let mut all = RawSettings::new();
    for holder in ["", template] {
        let at = format!("{holder}/metadata/annotations");
        all.extend(settings(object.pointer(&at).unwrap_or(&Value::Null), ANNOTATION_PREFIX, &at)?);
    }
    Ok(all)
}

fn settings(map: &Value, prefix: &'static str, at: &str) -> Result<RawSettings, PlanError> {
    let entries = map.as_object().into_iter().flatten();
    let ours = entries.filter_map(|(key, value)| Some((key, key.strip_prefix(prefix)?, value)));
    let checked = ours.map(|(full_key, key, value)| {
        let setting =
            (key.to_owned(), value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        match InjectSettings::read(&RawSettings::from([setting.clone()])) {
            Ok(_) => Ok(setting),
            Err(error) => Err(PlanErrorKind::Setting(prefix, error)
                .at(format!("{at}/{}", full_key.replace('/', "~1")))),
        }
    });
    checked.collect()
}
