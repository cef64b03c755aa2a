//! The commands that we start for ourselves, with hidden arguments. They run for every probe or
//! stay for good, so they are spared the time and the memory of building clap's definition.

use std::{ffi::OsString, io, process::ExitCode};

use crate::agent::{
    command::DISCARD_INPUT,
    resident::{RUN, Resident, STAND_IN, STAY},
    runner::{self, RUN_AND_PRINT},
};

/// `None` if the arguments are those of an ordinary command.
pub fn run(arguments: &[OsString]) -> Option<ExitCode> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str()).collect::<Option<_>>()?;
    let resident = |json| serde_json::from_str::<Resident>(json).ok();
    let succeeded = match words[..] {
        [DISCARD_INPUT] => io::copy(&mut io::stdin(), &mut io::sink()).ok().map(drop),
        [STAY, json, _] => resident(json).and_then(|it| it.stay().ok()),
        [STAND_IN, json, _] => resident(json).and_then(Resident::stand_in),
        [RUN, json, task] => resident(json).and_then(|it| it.run(task)),
        [RUN_AND_PRINT, job] => runner::run_and_print(job),
        _ => return None,
    };
    Some(succeeded.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
