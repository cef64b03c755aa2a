//! The folder itself: what is in it, and how each file is written and read.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::{
        fs::{FileTypeExt, MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use model::{Probe, config::Container};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    FileId, clock,
    files::{self, clear_way, create_folder},
    saved::{self, Content, LoadError, Marker, ResetFile, Saved, SavedChecks},
};

/// No marker's name begins with this.
const STANDBY_PREFIX: char = '@';
const GATE_SUFFIX: &str = ".gate.json";
const CHECKS_SUFFIX: &str = ".checks.json";
pub(crate) const MAX_DUMP_BYTES: usize = 1024 * 1024;
/// For each container.
const KEPT_DUMPS: usize = 3;

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub(crate) fn socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    /// Puts the folder and the folders in it in order. This also proves that it can be written to.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        create_folder(&self.0, 0o755)?;
        self.create_marker_folder(0o1777)?;
        // A hook that finds none makes its own if it can, and probes need none.
        self.create_dump_folder().ok();
        let trial = self.0.join("writable");
        clear_way(&trial)?;
        File::create_new(&trial).and_then(|_| fs::remove_file(&trial))
    }

    /// The result is `None` if the control socket that is there has a listener.
    pub(crate) fn bind_unless_served(&self) -> io::Result<Option<UnixListener>> {
        let socket = self.socket();
        let is_socket = socket.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        if is_socket && UnixStream::connect(&socket).is_ok() {
            return open_to_all(&socket).map(|()| None);
        }
        bind(&socket).map(Some)
    }

    /// Where a standby in this container offers the port to a new sidecar. It is among the markers,
    /// since every container may write there.
    pub(crate) fn standby_socket(&self, container: &str) -> PathBuf {
        self.marker_folder().join(format!("{STANDBY_PREFIX}{container}"))
    }

    pub(crate) fn bind_standby_socket(&self, container: &str) -> io::Result<UnixListener> {
        self.create_marker_folder(0o777)?;
        bind(&self.standby_socket(container))
    }

    /// A standby that was killed has left its socket, so some of these may have no listener.
    pub(crate) fn standby_sockets(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.marker_folder()).into_iter().flatten().flatten();
        let sockets =
            entries.filter(|it| it.file_name().to_string_lossy().starts_with(STANDBY_PREFIX));
        sockets.map(|entry| entry.path()).collect()
    }

    fn marker_folder(&self) -> PathBuf {
        self.0.join("markers")
    }

    pub(crate) fn has_marker_folder(&self) -> bool {
        let found = self.marker_folder().symlink_metadata();
        found.is_ok_and(|found| found.is_dir() && found.permissions().mode() & 0o777 == 0o777)
    }

    fn dump_folder(&self) -> PathBuf {
        self.0.join("dumps")
    }

    /// It is open to every user, since each container may run as another.
    fn create_dump_folder(&self) -> io::Result<()> {
        create_folder(&self.dump_folder(), 0o777)
    }

    /// The folder is open to every user. The sidecar makes it sticky, like /tmp. A hook does not,
    /// because the sidecar could then remove no marker.
    fn create_marker_folder(&self, mode: u32) -> io::Result<()> {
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

    pub(crate) fn checks_file(&self, container: &str) -> PathBuf {
        self.0.join(format!("{container}{CHECKS_SUFFIX}"))
    }

    pub(crate) fn load_checks(&self, container: &str) -> Option<Container> {
        saved::read::<SavedChecks>(&self.checks_file(container)).ok()??.spec.resolve(container)
    }

    pub(crate) fn save_checks(&self, container: &Container) -> io::Result<FileId> {
        let saved = SavedChecks::new(container.spec.clone());
        let (path, json) = (self.checks_file(&container.name), serde_json::to_vec(&saved)?);
        files::replace(&path, 0o644, |file| file.write_all(&json))
    }

    pub(crate) fn gate_file(&self, container: &str) -> PathBuf {
        self.0.join(format!("{container}{GATE_SUFFIX}"))
    }

    pub(crate) fn load<N: DeserializeOwned>(
        &self,
        container: &str,
    ) -> Result<Option<Saved<N>>, LoadError> {
        saved::read(&self.gate_file(container))
    }

    /// Keeps an unusable file for a look, in place of any earlier one.
    pub(crate) fn set_aside(&self, container: &str) -> io::Result<PathBuf> {
        let path = self.gate_file(container);
        let aside = path.with_added_extension("set-aside");
        fs::rename(path, &aside).map(|()| aside)
    }

    pub(crate) fn save(
        &self,
        container: &str,
        saved: &Saved<impl Serialize>,
    ) -> io::Result<FileId> {
        let path = self.gate_file(container);
        let json = serde_json::to_vec(saved)?;
        // The old file may say "latched" of a process that has been replaced since.
        files::replace(&path, 0o644, |file| file.write_all(&json))
            .inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Removes the container's markers and sets its dumps aside, where they are another pod's.
    pub(crate) fn set_aside_leftovers(&self, container: &str) {
        for file in self.markers().unwrap_or_default() {
            if file.container().is_none_or(|name| name == container) {
                self.remove_marker(&file.file_name);
            }
        }
        for dump in self.dumps(Some(container)).unwrap_or_default() {
            fs::rename(&dump, dump.with_added_extension("set-aside")).ok();
        }
    }

    /// The containers that the sidecar watches. Either of a container's files will do.
    pub(crate) fn containers(&self) -> BTreeSet<String> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        BTreeSet::from_iter(files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            name.strip_suffix(GATE_SUFFIX).or(name.strip_suffix(CHECKS_SUFFIX)).map(String::from)
        }))
    }

    /// The container meant when none is named, if there is just one.
    pub(crate) fn only_container(&self) -> Option<String> {
        let mut names = self.containers();
        if names.len() == 1 { names.pop_first() } else { None }
    }

    pub(crate) fn leave_reset(&self, marker: &ResetFile) -> io::Result<()> {
        self.create_marker_folder(0o777)?;
        fs::File::create_new(self.marker_folder().join(marker.file_name())).map(drop)
    }

    /// Each probe has a file of its own, because the kubelet runs them side by side. So has each
    /// run, because its copy says why it ended. No marker's name begins with an underscore.
    pub(crate) fn leave_gate_copy(
        &self,
        container: &str,
        probe: Probe,
        saved: &Saved<impl Serialize>,
    ) -> io::Result<()> {
        self.create_marker_folder(0o777)?;
        let json = serde_json::to_vec(saved)?;
        let generation = saved.gate.run().number;
        let path = self.marker_folder().join(format!("_{container}.{probe}-{generation}"));
        files::replace(&path, 0o644, |file| file.write_all(&json)).map(drop)
    }

    /// The resets in the order that they were left, with each copy after the reset of its run.
    pub(crate) fn markers(&self) -> io::Result<Vec<Marker>> {
        let entries = fs::read_dir(self.marker_folder())?.flatten();
        let mut markers = Vec::from_iter(entries.filter_map(|entry| Marker::read(&entry)));
        markers.sort_by_key(|file| match &file.content {
            Content::Reset(marker) => (marker.left_at(), false),
            Content::GateCopy { saved, .. } => (Some(saved.gate.run().started_at), true),
        });
        Ok(markers)
    }

    /// Whether the file is gone.
    pub(crate) fn remove_marker(&self, file_name: &OsString) -> bool {
        files::clear_way(&self.marker_folder().join(file_name)).is_ok()
    }

    /// A dump is what an `on-kill` command has printed. The oldest goes only once the new one is whole.
    pub(crate) fn save_dump(&self, container: &str, text: &[u8]) -> io::Result<()> {
        self.create_dump_folder()?;
        let name = format!("{container}.{}.txt", clock::timestamp(clock::now()));
        files::replace(&self.dump_folder().join(name), 0o644, |file| file.write_all(text))?;
        self.dumps(Some(container))?.iter().rev().skip(KEPT_DUMPS).try_for_each(fs::remove_file)
    }

    /// Those of one container or of all, oldest first.
    pub(crate) fn dumps(&self, container: Option<&str>) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(self.dump_folder()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.0.is_dir() => {
                return Ok(Vec::new());
            }
            entries => entries?.flatten(),
        };
        let mut dumps = Vec::from_iter(entries.filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (owner, time) = name.strip_suffix(".txt")?.split_once('.')?;
            // A link could lead to a file that only the reader may see, and a pipe would block it.
            let is_wanted =
                entry.file_type().ok()?.is_file() && container.is_none_or(|it| it == owner);
            is_wanted.then(|| (time.to_owned(), entry.path()))
        }));
        dumps.sort();
        Ok(dumps.into_iter().map(|(_, path)| path).collect())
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

pub(crate) fn read_dump(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_DUMP_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
