//! Writes and removes files in a folder where another container may have left anything.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use super::clock::now;

/// Tells whether a file is still the one that we left, without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId {
    inode: u64,
    size: u64,
    mode: u32,
    changed: (i64, i64),
}

impl FileId {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().map(Self::new)
    }

    fn new(file: fs::Metadata) -> Self {
        let changed = (file.ctime(), file.ctime_nsec());
        Self { inode: file.ino(), size: file.len(), mode: file.mode(), changed }
    }

    /// Whether the file is there, and is the one that the ID was taken of.
    pub(crate) fn matches(id: Option<Self>, path: &Path) -> bool {
        id.is_some() && id == Self::of(path)
    }
}

/// Removes whatever has one of our names. A folder with something in it is someone's data, so it
/// is renamed instead.
pub(super) fn clear_way(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir(path).or_else(|_| {
            fs::rename(path, path.with_added_extension(format!("set-aside-{}", now().0)))
        }),
        Ok(_) => fs::remove_file(path),
    }
}

/// Sets the mode whatever the umask, but leaves alone a folder that is already there.
pub(super) fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// A reader sees the old file or the new one, and a running binary is never written to. There is
/// no fsync: only a reboot could lose the write, and nothing here is of use after one.
///
/// The ID is taken from the open file, since by then the path may hold someone else's.
pub(super) fn replace(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<FileId> {
    let temporary = path.with_added_extension("tmp");
    clear_way(&temporary)?;
    // `create_new` follows no symlink that another container may have left.
    let written = File::create_new(&temporary).and_then(|mut file| {
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        if path.is_dir() {
            clear_way(path)?;
        }
        fs::rename(&temporary, path)?;
        file.metadata().map(FileId::new)
    });
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}

pub(crate) const BINARY_NAME: &str = "readylatch";
const MODE: u32 = 0o755;

/// Gives the binary's ID, and whether it had to be copied.
pub(crate) fn install_to(folder: &Path) -> io::Result<(FileId, bool)> {
    create_folder(folder, MODE)?;
    let own = std::env::current_exe()?;
    let installed = folder.join(BINARY_NAME);
    // After a restart there may be no room for a second copy.
    if let Some(id) = FileId::of(&installed)
        && is_installed(&own, &installed).unwrap_or(false)
    {
        return Ok((id, false));
    }
    let id = replace(&installed, MODE, |file| io::copy(&mut File::open(&own)?, file).map(drop))?;
    Ok((id, true))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_swapped_in_during_a_write_is_not_taken_for_ours() {
        let folder = tempfile::tempdir().unwrap();
        let (path, temporary) = (folder.path().join("a"), folder.path().join("a.tmp"));
        assert!(FileId::matches(replace(&path, 0o644, |_| Ok(())).ok(), &path));
        let swap = |_: &mut File| fs::remove_file(&temporary).and(fs::write(&temporary, "rubbish"));
        assert!(!FileId::matches(Some(replace(&path, 0o644, swap).unwrap()), &path));
    }
}
