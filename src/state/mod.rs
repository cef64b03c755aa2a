//! The folder that the sidecar shares with the app's container. Everything here blocks.

pub mod install;
pub mod marker;
pub mod saved;

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use rustix::time::{ClockId, clock_gettime};

use crate::gate::Moment;

/// The clock of saved timers. Every process on the node shares it, and nobody can set it.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::Monotonic);
    Moment(u64::try_from(time.tv_sec * 1000 + time.tv_nsec / 1_000_000).unwrap_or_default())
}

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    /// Makes the folder ours. This also proves that it can be written to.
    pub fn claim(&self) -> io::Result<UnixListener> {
        create_folder(&self.0, 0o755)?;
        let socket = self.socket();
        if UnixStream::connect(&socket).is_ok() {
            return Err(io::Error::other("another sidecar is using it"));
        }
        fs::remove_file(&socket).ok();
        let listener = UnixListener::bind(&socket)?;
        // The app may run as any user. Whoever can reach the folder has control.
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        self.create_marker_folder()?;
        Ok(listener)
    }
}

/// Sets the mode whatever the umask, but leaves alone a folder that is already there.
fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// A reader sees the old file or the new one, and a running binary is never written to. There is
/// no fsync: only a reboot could lose the write, and nothing here is of use after one.
fn replace(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    fs::remove_file(&temporary).ok();
    // `create_new` follows no symlink that another container may have left.
    let written = File::create_new(&temporary).and_then(|mut file| {
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        fs::rename(&temporary, path)
    });
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}
