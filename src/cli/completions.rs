use clap::Args;
use clap_complete::Shell;

use super::{CliError, emit};

#[derive(Args)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut definition: clap::Command) -> Result<(), CliError> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut definition, "readylatch", &mut script);
    emit(&script)
}
