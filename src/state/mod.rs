//! The folder that the sidecar shares with the app's container. Everything here blocks.
//!
//! | name | written by | holds |
//! |---|---|---|
//! | `readylatch` | the sidecar | this binary, for the app's hook and exec probes |
//! | `control.sock` | the sidecar | the socket for control calls |
//! | `CONTAINER.gate.json` | the sidecar | the gate and its history |
//! | `CONTAINER.checks.json` | the sidecar | the checks, for a `probe` that has to run them itself |
//! | `markers/` | the app's container | messages for a sidecar that may be down |
//!
//! The app can write here too, so nothing is assumed to be as we left it.

pub mod install;
pub mod marker;
pub mod saved;

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use rustix::time::{ClockId, clock_gettime};

use crate::gate::MonotonicMs;

/// The clock of saved timers. Every process on the node shares it, and nobody can set it.
pub fn now() -> MonotonicMs {
    let time = clock_gettime(ClockId::Monotonic);
    MonotonicMs(u64::try_from(time.tv_sec * 1000 + time.tv_nsec / 1_000_000).unwrap_or_default())
}

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    /// Makes the folder ours. This also proves that it can be written to.
    pub fn claim(&self) -> io::Result<UnixListener> {
        let listener = self.bind_unless_served()?;
        listener.ok_or_else(|| io::Error::other("another sidecar is using it"))
    }

    /// Puts the folder, its socket and the markers' folder in order. The result is `None` if the
    /// socket that is there has a listener.
    pub fn bind_unless_served(&self) -> io::Result<Option<UnixListener>> {
        create_folder(&self.0, 0o755)?;
        let socket = self.socket();
        let is_socket = socket.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        let listener = if is_socket && UnixStream::connect(&socket).is_ok() {
            None
        } else {
            clear_way(&socket)?;
            Some(UnixListener::bind(&socket)?)
        };
        // The app may run as any user. Whoever can reach the folder has control.
        if socket.metadata()?.mode() & 0o666 != 0o666 {
            fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        }
        self.create_marker_folder(0o1777)?;
        Ok(listener)
    }
}

/// Tells whether a file is still the one that we left, without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    mode: u32,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let file = path.symlink_metadata().ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self { inode: file.ino(), size: file.len(), mode: file.mode(), changed })
    }

    /// Whether the file is there, and is the one that the stamp was taken of.
    pub fn matches(stamp: Option<Self>, path: &Path) -> bool {
        stamp.is_some() && stamp == Self::of(path)
    }
}

/// Removes whatever has one of our names. A folder with something in it is someone's data, so it
/// is renamed instead.
fn clear_way(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir(path).or_else(|_| {
            fs::rename(path, path.with_added_extension(format!("set-aside-{}", now().0)))
        }),
        Ok(_) => fs::remove_file(path),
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
    clear_way(&temporary)?;
    // `create_new` follows no symlink that another container may have left.
    let written = File::create_new(&temporary).and_then(|mut file| {
        fill(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        if path.is_dir() {
            clear_way(path)?;
        }
        fs::rename(&temporary, path)
    });
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}
