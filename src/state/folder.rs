//! The folder itself, with its control socket and its folder of markers.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::PathBuf,
};

use super::files::{clear_way, create_folder};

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
        // A hook that finds none makes its own if it can, and probes need none.
        self.create_dump_folder().ok();
        Ok(listener)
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
