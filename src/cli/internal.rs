//! The commands that we start for ourselves, with hidden arguments. They run for every probe or
//! stay for good, so they are spared the time and the memory of building clap's definition.

use std::{ffi::OsString, io, path::Path, process::ExitCode};

use crate::{
    client::{
        command::DISCARD_INPUT,
        resident::{RUN, Resident, STAY},
    },
    state::Folder,
};

/// `None` if the arguments are those of an ordinary command.
pub fn run(arguments: &[OsString]) -> Option<ExitCode> {
    let has_succeeded = match arguments {
        [command] if command == DISCARD_INPUT => {
            io::copy(&mut io::stdin(), &mut io::sink()).is_ok()
        }
        [command, folder, container, word] if command == STAY || command == RUN => {
            let container = container.to_str().filter(|name| !name.is_empty()).map(String::from);
            let resident = Resident { folder: Folder(folder.into()), container };
            if command == STAY {
                resident.stay((!word.is_empty()).then_some(Path::new(word))).is_ok()
            } else {
                word.to_str().and_then(|line| resident.run(line)).is_some()
            }
        }
        _ => return None,
    };
    Some(if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
