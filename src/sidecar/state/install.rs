//! Puts this binary where the app's container can run it.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use super::files;

pub const BINARY_NAME: &str = "readylatch";
const MODE: u32 = 0o755;

/// Says whether the binary had to be copied.
pub fn install_to(folder: &Path) -> io::Result<bool> {
    files::create_folder(folder, MODE)?;
    let own = std::env::current_exe()?;
    let installed = folder.join(BINARY_NAME);
    // After a restart there may be no room for a second copy.
    if is_installed(&own, &installed).unwrap_or(false) {
        return Ok(false);
    }
    files::replace(&installed, MODE, |file| io::copy(&mut File::open(&own)?, file).map(drop))?;
    Ok(true)
}

fn is_installed(own: &Path, installed: &Path) -> io::Result<bool> {
    let found = installed.symlink_metadata()?;
    let can_be_run = found.is_file() && found.permissions().mode() & MODE == MODE;
    if !can_be_run || found.len() != own.metadata()?.len() {
        return Ok(false);
    }
    let (mut own, mut installed) = (File::open(own)?, File::open(installed)?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    loop {
        for (file, chunk) in [(&mut own, &mut ours), (&mut installed, &mut theirs)] {
            chunk.clear();
            file.take(32 * 1024).read_to_end(chunk)?;
        }
        if ours != theirs || ours.is_empty() {
            return Ok(ours == theirs);
        }
    }
}
