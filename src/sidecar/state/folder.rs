//! The folder itself, with its control socket and its folder of markers.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use super::files::{clear_way, create_folder};

/// No marker's name begins with this.
const STANDBY_PREFIX: char = '@';

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    /// Puts the folder and the folders in it in order. This also proves that it can be written to.
    pub fn prepare(&self) -> io::Result<()> {
        create_folder(&self.0, 0o755)?;
        self.create_marker_folder(0o1777)?;
        // A hook that finds none makes its own if it can, and probes need none.
        self.create_dump_folder().ok();
        let trial = self.0.join("writable");
        clear_way(&trial)?;
        File::create_new(&trial).and_then(|_| fs::remove_file(&trial))
    }

    /// The result is `None` if the control socket that is there has a listener.
    pub fn bind_unless_served(&self) -> io::Result<Option<UnixListener>> {
        let socket = self.socket();
        let is_socket = socket.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        if is_socket && UnixStream::connect(&socket).is_ok() {
            return open_to_all(&socket).map(|()| None);
        }
        bind(&socket).map(Some)
    }

    /// Where a standby in this container offers the port to a new sidecar. It is among the markers,
    /// since every container may write there.
    pub fn standby_socket(&self, container: &str) -> PathBuf {
        self.marker_folder().join(format!("{STANDBY_PREFIX}{container}"))
    }

    pub fn bind_standby_socket(&self, container: &str) -> io::Result<UnixListener> {
        self.create_marker_folder(0o777)?;
        bind(&self.standby_socket(container))
    }

    /// A standby that was killed has left its socket, so some of these may have no listener.
    pub fn standby_sockets(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.marker_folder()).into_iter().flatten().flatten();
        let sockets =
            entries.filter(|it| it.file_name().to_string_lossy().starts_with(STANDBY_PREFIX));
        sockets.map(|entry| entry.path()).collect()
    }

    pub(super) fn marker_folder(&self) -> PathBuf {
        self.0.join("markers")
    }

    pub fn has_marker_folder(&self) -> bool {
        let found = self.marker_folder().symlink_metadata();
        found.is_ok_and(|found| found.is_dir() && found.permissions().mode() & 0o777 == 0o777)
    }

    pub(super) fn dump_folder(&self) -> PathBuf {
        self.0.join("dumps")
    }

    /// It is open to every user, since each container may run as another.
    pub(super) fn create_dump_folder(&self) -> io::Result<()> {
        create_folder(&self.dump_folder(), 0o777)
    }

    /// The folder is open to every user. The sidecar makes it sticky, like /tmp. A hook does not,
    /// because the sidecar could then remove no marker.
    pub(super) fn create_marker_folder(&self, mode: u32) -> io::Result<()> {
        let folder = self.marker_folder();
        if self.has_marker_folder() {
            return Ok(());
        }
        let is_folder = folder.symlink_metadata().is_ok_and(|found| found.is_dir());
        if is_folder && fs::set_permissions(&folder, Permissions::from_mode(mode)).is_ok() {
            return Ok(());
        }
        clear_way(&folder)?;
        create_folder(&folder, mode)
    }
}

fn bind(socket: &Path) -> io::Result<UnixListener> {
    clear_way(socket)?;
    let listener = UnixListener::bind(socket)?;
    open_to_all(socket).map(|()| listener)
}

/// Each container may run as another user. Whoever can reach the folder may use its sockets.
fn open_to_all(socket: &Path) -> io::Result<()> {
    match socket.metadata()?.mode() & 0o666 {
        0o666 => Ok(()),
        _ => fs::set_permissions(socket, Permissions::from_mode(0o666)),
    }
}
