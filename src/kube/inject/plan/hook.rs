//! Our lifecycle hooks in the app's container. It has one of each kind, so ours runs the app's.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    decision::{PlanError, PlanErrorKind},
    json::{Get, field_variable, object_at, open, open_list, open_map, value_at},
    probe::{self, Route},
    record::ContainerRecord,
    view::{self, Container, Handler, Pod},
};
use crate::api::duration;

/// How the hook learns the pod's address, for an httpGet hook of the app's own.
pub const APP_HOST_VARIABLE: &str = "READYLATCH_APP_HOST";

pub fn poststart(container: &Container, route: &Route) -> Vec<Value> {
    let path = match &*container.termination_message_path {
        // The kubelet falls back to the app's log only while this file is empty.
        _ if container.termination_message_policy == "FallbackToLogsOnError" => "none",
        "" | "/dev/termination-log" => return route.command(&["poststart"]),
        path => path,
    };
    [route.command(&["poststart"]), vec!["--termination-log".into(), path.into()]].concat()
}

pub fn prestop(
    on_kill: &[String],
    threshold: u64,
    container: &Container,
    pod: &Pod,
    route: &Route,
) -> Vec<Value> {
    let half = Duration::from_secs(pod.grace_seconds(container.liveness_probe.as_ref())) / 2;
    let flags = [
        ("--on-kill", json!(on_kill).to_string()),
        ("--failure-threshold", threshold.to_string()),
        ("--timeout", duration::exact(half)),
    ];
    let flags = flags.into_iter().flat_map(|(flag, value)| [flag.into(), value.into()]);
    route.command(&["prestop"]).into_iter().chain(flags).collect()
}

/// Makes `command` the hook of that kind, in the container at `at`. Returns the app's own hook if
/// eject can't read it from the result.
pub fn wrap(
    template: &mut Value,
    at: &str,
    kind: &str,
    mut command: Vec<Value>,
    was: &mut ContainerRecord,
) -> Result<Option<Value>, PlanError> {
    let (container, hook_at): (Container, _) =
        (view::of(value_at(template, at)), format!("{at}/lifecycle/{kind}"));
    let original = value_at(template, &hook_at);
    let (own, mut hook, mut needs_pod_address): (Handler, _, _) =
        (view::of(original), json!({"exec": {}}), false);
    // Unlike a probe's command, a hook's has no `$(NAME)` expanded (`Run` in
    // pkg/kubelet/lifecycle/handlers.go).
    if let Some(words) = own.command() {
        command.push("--".into());
        command.extend_from_slice(words);
        hook = original.clone();
    } else if let Some(action) = &own.http_get {
        let get =
            probe::resolved(original.at("httpGet"), &container, &format!("{hook_at}/httpGet"))?;
        command.extend(["--then".into(), json!({"httpGet": get}).to_string().into()]);
        needs_pod_address =
            action.host.is_empty() && container.variable(APP_HOST_VARIABLE).is_none();
    } else if let Some(seconds) = own.sleep.as_ref().and_then(|sleep| sleep.seconds) {
        command
            .extend(["--then".into(), json!({"sleep": {"seconds": seconds}}).to_string().into()]);
    } else if !original.is_null() {
        return Err(PlanErrorKind::UnknownHook.at(hook_at));
    }
    let recorded = (!original.is_null() && own.command().is_none()).then(|| original.clone());
    object_at(&mut hook, "/exec")?.insert("command".into(), command.into());
    let container = object_at(template, at)?;
    let lifecycle = open_map(container, at, "lifecycle", &mut was.blanks)?;
    *open(lifecycle, kind, Value::Null, &mut was.blanks) = hook;
    if needs_pod_address {
        let variable = field_variable(APP_HOST_VARIABLE, "status.podIP");
        open_list(container, at, "env", &mut was.blanks)?.push(variable);
        was.added_app_host = true;
    }
    Ok(recorded)
}
