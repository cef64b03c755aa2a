//! The commands as people meet them: in two lists, each with an example, and in kubectl's order of words.

use std::ffi::OsString;

use clap::Command;

/// One for each command, which is its first word.
const FOR_PEOPLE: [&str; 12] = [
    "status -n shop deploy/api",
    "history -A --since 3d --cause liveness",
    "advise -n shop",
    "pause 30m -n shop deploy/api --reason 'heap dump'",
    "drain 10m -n shop pod/api-0",
    "resume -n shop deploy/api",
    "dump -n shop deploy/api",
    "check http://127.0.0.1:8080/ready",
    "inject deployment.yaml | kubectl apply -f -",
    "eject deployment.yaml",
    "completions bash",
    "version",
];
const FOR_PODS: [&str; 8] = [
    "serve --ready http://127.0.0.1:8080/ready --live http://127.0.0.1:8080/live",
    "wait --timeout 30s",
    "poststart --state-dir /readylatch",
    "prestop --state-dir /readylatch -- jcmd 1 Thread.print",
    "probe live --state-dir /readylatch -- pg_isready",
    "resident --state-dir /readylatch",
    "webhook --namespace readylatch",
    "controller --namespace readylatch --back-out",
];

fn name_of(example: &str) -> &str {
    example.split(' ').next().unwrap_or_default()
}

pub(super) fn with_example(command: Command) -> Command {
    match FOR_PEOPLE.iter().chain(&FOR_PODS).find(|it| name_of(it) == command.get_name()) {
        Some(example) => command.after_help(format!("Example:\n  readylatch {example}")),
        None => command,
    }
}

/// clap has only one list of commands, so the second is part of the text after it.
pub(super) fn with_pods_commands_apart(definition: Command) -> Command {
    let mut text = String::from("Commands that run in pods:");
    for command in FOR_PODS.into_iter().filter_map(|it| definition.find_subcommand(name_of(it))) {
        text += &format!(
            "\n  {:12} {}",
            command.get_name(),
            command.get_about().cloned().unwrap_or_default()
        );
    }
    definition.after_help(text).mut_subcommands(|command| {
        match FOR_PEOPLE.iter().position(|it| name_of(it) == command.get_name()) {
            Some(position) => command.display_order(position),
            None => command.hide(true),
        }
    })
}

/// kubectl also takes flags before its command, as in `-n shop status`. The first word is the program.
pub(super) fn put_command_first(words: &mut [OsString]) {
    let Some((_, rest)) = words.split_first_mut() else { return };
    let is_command = |word: &OsString| FOR_PEOPLE.iter().any(|it| word == name_of(it));
    // A namespace or a context may be named like a command.
    let takes_it =
        |word: &OsString| ["-n", "--namespace", "--context", "-c"].iter().any(|it| word == it);
    let begins_with_flag = rest.first().is_some_and(|it| it.as_encoded_bytes().starts_with(b"-"));
    let position = rest
        .windows(2)
        .position(|pair| matches!(pair, [before, word] if is_command(word) && !takes_it(before)));
    if let Some(moved) = position.filter(|_| begins_with_flag).and_then(|at| rest.get_mut(..at + 2))
    {
        moved.rotate_right(1);
    }
}
