//! Our lifecycle hooks in the app's container. It has one of each kind, so ours runs the app's.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    decision::{PlanError, PlanErrorKind},
    json::{Get, items, object_at, open, open_list, open_map},
    pod::{POD_IP, field_variable, grace_seconds},
    probe::{self, Route},
    record::ContainerRecord,
};
use crate::api::duration;

/// How the hook learns the pod's address, for an httpGet hook of the app's own.
pub const APP_HOST_VARIABLE: &str = "READYLATCH_APP_HOST";

/// The flags that tell `poststart` where the container's termination log is.
pub fn termination_log_flags(container: &Value) -> Vec<Value> {
    let path = match container.at("terminationMessagePath").as_str() {
        // The kubelet falls back to the app's log only while this file is empty.
        _ if container.at("terminationMessagePolicy") == "FallbackToLogsOnError" => "none",
        None | Some("" | "/dev/termination-log") => return Vec::new(),
        Some(path) => path,
    };
    vec!["--termination-log".into(), path.into()]
}

/// The kubelet gives the liveness probe's own grace period to a container that fails it, if it has
/// one (`setTerminationGracePeriod` in pkg/kubelet/kuberuntime/kuberuntime_container.go).
pub fn prestop(
    on_kill: &[String],
    threshold: u64,
    liveness: &Value,
    pod: &Value,
    route: &Route,
) -> Vec<Value> {
    let half = Duration::from_secs(grace_seconds(&[liveness, pod.at("spec")])) / 2;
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
    pod: &mut Value,
    at: &str,
    kind: &str,
    mut command: Vec<Value>,
    was: &mut ContainerRecord,
) -> Result<Option<Value>, PlanError> {
    let original = pod.pointer(at).unwrap_or(&Value::Null);
    let (theirs, hook_at) = (original.at("lifecycle").at(kind), format!("{at}/lifecycle/{kind}"));
    let mut hook = json!({"exec": {}});
    let mut needs_pod_address = false;
    // Unlike a probe's command, a hook's has no `$(NAME)` expanded (`Run` in
    // pkg/kubelet/lifecycle/handlers.go).
    if let Some(own) = theirs.at("exec").at("command").as_array() {
        command.push("--".into());
        command.extend(own.iter().cloned());
        hook = theirs.clone();
    } else if theirs.at("httpGet").is_object() {
        let get = probe::resolved(theirs.at("httpGet"), original, &format!("{hook_at}/httpGet"))?;
        command.extend(["--then".into(), json!({"httpGet": get}).to_string().into()]);
        let is_set = items(original.at("env")).any(|it| it.at("name") == APP_HOST_VARIABLE);
        needs_pod_address = !is_set && !probe::has_host(theirs.at("httpGet"));
    } else if let Some(seconds) = theirs.at("sleep").at("seconds").as_u64() {
        let sleep = json!({"sleep": {"seconds": seconds}});
        command.extend(["--then".into(), sleep.to_string().into()]);
    } else if !theirs.is_null() {
        return Err(PlanErrorKind::UnknownHook.at(hook_at));
    }
    let recorded = Some(theirs.clone())
        .filter(|theirs| !theirs.is_null() && !theirs.at("exec").at("command").is_array());
    object_at(&mut hook, "/exec")?.insert("command".into(), command.into());

    let container = object_at(pod, at)?;
    let lifecycle = open_map(container, at, "lifecycle", &mut was.blanks)?;
    *open(lifecycle, kind, Value::Null, &mut was.blanks) = hook;
    if needs_pod_address {
        open_list(container, at, "env", &mut was.blanks)?
            .push(field_variable(APP_HOST_VARIABLE, POD_IP));
        was.added_app_host = true;
    }
    Ok(recorded)
}
