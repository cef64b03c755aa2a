//! Takes out what `inject` put in, and leaves what people have changed since.

use model::{Probe, config::timeouts, routes};
use serde_json::Value;

use super::{
    annotations,
    decision::{Decision, PlanError, PlanErrorKind},
    json::{Object, close, object_at, remove_named},
    original::{Original, OriginalContainer},
    probe::{APP_HOST_VARIABLE, HANDLERS, THRESHOLD, TIMEOUT},
};
use crate::view::{self, Container, Handler, NAME, Pod, TOKEN_VOLUME, probe_field};

const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

pub(crate) fn eject(template: &Value, without_probes: bool) -> Result<Decision, PlanError> {
    let pod: Pod = view::of(template);
    let sidecar = pod.container(NAME);
    let (mut ejected, summary) = match (sidecar.map(Original::read).transpose()?, without_probes) {
        (None, false) => return Ok(Decision::NotWanted("it has no sidecar".into())),
        (Some(None), false) => {
            let why =
                "its sidecar was written by hand, so its first probes are unknown; see --no-probes";
            return Ok(Decision::NotWanted(why.into()));
        }
        (None, true) => (template.clone(), "removed its probes"),
        (Some(Some(record)), false) => {
            let is_edited = sidecar.is_some_and(|sidecar| record.is_edited_by_hand(sidecar));
            let lost = "ejected, without the edits that were made to the sidecar's args or config";
            (undo(template, &record)?, if is_edited { lost } else { "ejected" })
        }
        (Some(record), true) => (
            undo(template, &record.unwrap_or_else(|| guess(&pod)))?,
            "ejected, and removed its probes",
        ),
    };
    if without_probes {
        for list in CONTAINER_LISTS {
            for container in containers_mut(object_at(&mut ejected, "/spec")?, list) {
                container
                    .retain(|key, _| Probe::ALL.iter().all(|probe| probe_field(*probe) != key));
            }
        }
    }
    Ok(Decision::change(ejected, summary))
}

/// For a sidecar that was written by hand: enough to take out its hooks and mounts.
fn guess(pod: &Pod) -> Original {
    let mut record = Original::default();
    record.containers.extend(
        pod.spec.containers.iter().map(|it| (it.name.clone(), OriginalContainer::default())),
    );
    record
}

fn containers_mut<'a>(
    spec: &'a mut Object,
    list: &str,
) -> impl Iterator<Item = &'a mut Object> + use<'a> {
    let containers = spec.get_mut(list).and_then(Value::as_array_mut);
    containers.into_iter().flatten().filter_map(Value::as_object_mut)
}

pub(crate) fn undo(template: &Value, record: &Original) -> Result<Value, PlanError> {
    take_out(template, record, false)
}

/// As [`undo`], but each probe that we added stays, with its timing and no handler. The result
/// is null if we added none.
pub(crate) fn undo_but_for_added_probes(
    template: &Value,
    record: &Original,
) -> Result<Value, PlanError> {
    let has_any = record.containers.values().any(|was| !was.added_probes.is_empty());
    if has_any { take_out(template, record, true) } else { Ok(Value::Null) }
}

fn take_out(template: &Value, record: &Original, keeps_added: bool) -> Result<Value, PlanError> {
    let mut pod = template.clone();
    let spec = object_at(&mut pod, "/spec")?;
    let views = view::of::<Pod>(template).spec.containers;
    for (index, (container, Container { name, lifecycle, .. })) in
        containers_mut(spec, "containers").zip(views).enumerate()
    {
        let has_our_hook = lifecycle.post_start.is_some_and(|hook| hook.runs_ours("poststart"));
        match record.containers.get(&name) {
            Some(was) => restore(container, was, record.port, keeps_added),
            None if has_our_hook => {
                let at = format!("/spec/containers/{index}");
                return Err(PlanErrorKind::UnrecordedContainer(name).located_at(at));
            }
            None => {}
        }
    }
    if record.added_token {
        remove_named(spec, "volumes", TOKEN_VOLUME, &record.blanks);
    }
    for list in CONTAINER_LISTS.into_iter().chain(["volumes"]) {
        remove_named(spec, list, NAME, &record.blanks);
    }
    let blanks = &record.blanks;
    within(object_at(&mut pod, "")?, "metadata", blanks, |metadata| {
        within(metadata, "annotations", blanks, |all| annotations::remove(all, record));
    });
    Ok(pod)
}

fn within(parent: &mut Object, key: &str, blanks: &Object, take_out: impl FnOnce(&mut Object)) {
    close(parent, key, blanks, |field| field.as_object_mut().map_or((), take_out));
}

fn restore(container: &mut Object, was: &OriginalContainer, port: u16, keeps_added: bool) {
    for probe in Probe::ALL {
        let field = probe_field(probe);
        if !keeps_added && was.added_probes.iter().any(|added| added == field) {
            close(container, field, &was.blanks, |spec| {
                if points_at_us(spec, port) {
                    spec.take();
                }
            });
        } else if let (Some(spec), Some(before)) = (container.get_mut(field), was.probes.get(field))
            && points_at_us(spec, port)
            && let Value::Object(spec) = spec
        {
            let threshold = if probe == Probe::Startup { was.startup_threshold } else { None };
            restore_probe(spec, before, was.extra_seconds()[probe], threshold);
        }
    }
    if let Some(probe) = &was.removed_startup_probe {
        let field = container.entry(probe_field(Probe::Startup)).or_insert(Value::Null);
        if field.is_null() {
            *field = probe.clone();
        }
    }
    within(container, "lifecycle", &was.blanks, |lifecycle| {
        for (kind, recorded) in [("postStart", &was.post_start), ("preStop", &was.pre_stop)] {
            close(lifecycle, kind, &was.blanks, |hook| {
                let handler: Handler = view::of(hook);
                let calls_us = handler
                    .http_get
                    .as_ref()
                    .is_some_and(|get| get.path.starts_with(routes::POSTSTART));
                // Only a sidecar that was written by hand has no port on record, or an httpGet hook.
                if (port == 0 && calls_us)
                    || (handler.runs_ours(&kind.to_lowercase())
                        && !hook.get_mut("exec").is_some_and(unwrap))
                {
                    *hook = recorded.clone().unwrap_or_default();
                }
            });
        }
    });
    remove_named(container, "volumeMounts", NAME, &was.blanks);
    if was.added_app_host {
        remove_named(container, "env", APP_HOST_VARIABLE, &was.blanks);
    }
}

fn points_at_us(probe: &Value, port: u16) -> bool {
    let handler: Handler = view::of(probe);
    handler.runs_ours("probe") || handler.asks_port(port.into())
}

/// A number that is no longer the one that we wrote has been changed on purpose, and stays.
fn restore_probe(spec: &mut Object, before: &Object, extra_seconds: u64, threshold: Option<u64>) {
    let is_exec = view::of::<Handler>(&spec.clone().into()).runs_ours("probe");
    let timeout = before.get(TIMEOUT).and_then(Value::as_u64).unwrap_or(1);
    let timeout = timeouts::for_kubelet(timeout, extra_seconds, is_exec);
    let number = |key| spec.get(key).and_then(Value::as_u64);
    let has_our_timeout = number(TIMEOUT) == Some(timeout);
    let has_our_threshold = threshold.is_some() && number(THRESHOLD) == threshold;
    let was_wrapped = is_exec && spec.get_mut("exec").is_some_and(unwrap);
    let is_restored = |key: &str| match key {
        TIMEOUT => has_our_timeout,
        THRESHOLD => has_our_threshold,
        _ => !was_wrapped && HANDLERS.contains(&key),
    };
    spec.retain(|key, _| before.contains_key(key) || !is_restored(key));
    spec.extend(before.clone().into_iter().filter(|(key, _)| is_restored(key)));
}

/// Leaves only the app's own command, if ours wraps one.
fn unwrap(exec: &mut Value) -> bool {
    let Some(Value::Array(command)) = exec.get_mut("command") else { return false };
    let dashes = command.iter().position(|word| word == "--");
    dashes.map(|dashes| command.drain(..=dashes)).is_some()
}
