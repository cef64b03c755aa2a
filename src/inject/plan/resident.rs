//! Turns an exec probe into a check, for the resident to run.

use serde_json::Value;

use super::json::{Get, escape_dollars, items};
use crate::config::{
    check_spec::{CheckSpec, ExecAction},
    command,
};

/// What the probe gets beyond the usual, so that it has as long to start as a wrapped one.
pub const EXTRA_SECONDS: u64 = 1;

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
