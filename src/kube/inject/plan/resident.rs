//! Turns an exec probe into a check, for the resident to run.

use serde_json::Value;

use super::json::{Get, escape_dollars, items};
use crate::config::{
    check_spec::{CheckSpec, ExecAction},
    command,
    setting::RawSettings,
};

/// What the probe gets beyond the usual, so that it has as long to start as a wrapped one.
pub const EXTRA_SECONDS: u64 = 1;

/// A sandboxed runtime, such as gVisor or Kata, may not share the control socket between containers.
/// No resident could join then, and the pod would never be ready. So a pod that names a runtime does
/// not inherit `exec-probes` from the flags, and gets a resident only by its own annotation.
pub fn for_runtime(
    mut flags: RawSettings,
    annotations: &RawSettings,
    pod: &Value,
    notes: &mut Vec<String>,
) -> RawSettings {
    let runtime = pod.at("spec").at("runtimeClassName").as_str().unwrap_or_default();
    if !runtime.is_empty()
        && flags.remove("exec-probes").is_some_and(|how| how.trim() == "resident")
        && !annotations.contains_key("exec-probes")
    {
        notes.push("it has a runtimeClassName, so its exec probes stay wrapped unless it has the annotation readylatch/exec-probes".into());
    }
    flags
}

/// `None` if the sidecar would refuse the command, which then stays wrapped.
pub fn check(words: &[Value], container: &Value) -> Option<CheckSpec> {
    let words = words.iter().map(|word| Some(for_the_resident(word.as_str()?, container)));
    let command: Vec<_> = words.collect::<Option<_>>()?;
    command::validate(&command).ok()?;
    Some(CheckSpec { exec: Some(ExecAction { command }), ..CheckSpec::default() })
}

/// The resident takes `$(NAME)` from its environment, but the kubelet takes it from the plain values
/// in `env` (`ExpandContainerCommandOnlyStatic` in pkg/kubelet/container/helpers.go). So a reference
/// stays only where the two agree, and is otherwise replaced by what the kubelet would make of it.
fn for_the_resident(word: &str, container: &Value) -> String {
    command::expand(word, "$$", |name| {
        let variable = items(container.at("env")).filter(|it| it.at("name") == name).last();
        match variable.map(|it| it.at("value").as_str().unwrap_or_default()) {
            None => Some(escape_dollars(&format!("$({name})"))),
            Some(value) if value.is_empty() || value.contains('$') => Some(escape_dollars(value)),
            Some(_) => None,
        }
    })
}
