use clap::Args;
use clap_complete::Shell;

use super::{Failure, emit};

#[derive(Args)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut definition: clap::Command) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut definition, "readylatch", &mut script);
    emit(&script)
}
