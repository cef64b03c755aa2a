//! A container's gate and checks on disk.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{files, folder::Folder};
use crate::{
    api::POD_UID_VARIABLE,
    config::{
        container::Container,
        input::{self, InputError},
    },
    gate::{Gate, Limits},
};

const FORMAT_VERSION: u32 = 1;
/// Room for the checks of the largest config.
const MAX_BYTES: u64 = 8 * input::MIB;
const GATE_SUFFIX: &str = ".gate.json";
const CHECKS_SUFFIX: &str = ".checks.json";

/// A disk emptyDir outlasts a reboot, but the app and our monotonic timers do not.
static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});

/// A backup of the folder may be restored into another pod. Only the sidecar knows its pod's UID, and
/// only if it has been given this variable.
static POD_UID: LazyLock<Option<String>> =
    LazyLock::new(|| env::var(POD_UID_VARIABLE).ok().filter(|uid| !uid.is_empty()));

/// `N` is whatever else the sidecar remembers.
#[derive(Serialize, Deserialize)]
pub struct Saved<N> {
    version: u32,
    boot_id: String,
    pod_uid: Option<String>,
    /// For `readylatch probe`, which has to judge alone while the sidecar is down.
    pub limits: Limits,
    pub gate: Gate,
    pub notes: N,
}

impl<N> Saved<N> {
    pub fn new(limits: Limits, gate: Gate, notes: N) -> Self {
        let (boot_id, pod_uid) = (BOOT_ID.clone(), POD_UID.clone());
        Self { version: FORMAT_VERSION, boot_id, pod_uid, limits, gate, notes }
    }
}

/// The sidecar writes this afresh when it starts, and only its own binary reads it.
#[derive(Serialize, Deserialize)]
struct SavedChecks<C> {
    version: u32,
    boot_id: String,
    container: C,
}

/// Why a saved file is of no use.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("it is not a file")]
    NotAFile,
    #[error("it is unreadable: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("it has format {0}, and this release reads {FORMAT_VERSION}")]
    UnknownFormat(u32),
    #[error("it is from another boot of the node")]
    OtherBoot,
    #[error("it is from another pod")]
    OtherPod,
    #[error(transparent)]
    Input(#[from] InputError),
}

/// `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, LoadError> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // Opening a pipe would block for good.
        Ok(metadata) if !metadata.is_file() => Err(LoadError::NotAFile),
        _ => decode(&input::read_file(path, MAX_BYTES)?).map(Some),
    }
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T, LoadError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
        boot_id: String,
        pod_uid: Option<String>,
    }
    match serde_json::from_str(text)? {
        Header { version, .. } if version != FORMAT_VERSION => {
            Err(LoadError::UnknownFormat(version))
        }
        Header { pod_uid: Some(uid), .. } if POD_UID.as_ref().is_some_and(|ours| *ours != uid) => {
            Err(LoadError::OtherPod)
        }
        Header { boot_id, .. } if boot_id != *BOOT_ID => Err(LoadError::OtherBoot),
        _ => Ok(serde_json::from_str(text)?),
    }
}

impl Folder {
    pub fn checks_file(&self, container: &str) -> PathBuf {
        self.0.join(format!("{container}{CHECKS_SUFFIX}"))
    }

    pub fn load_checks(&self, container: &str) -> Option<Container> {
        read::<SavedChecks<_>>(&self.checks_file(container)).ok()?.map(|saved| saved.container)
    }

    pub fn save_checks(&self, container: &Container) -> io::Result<()> {
        let saved = SavedChecks { version: FORMAT_VERSION, boot_id: BOOT_ID.clone(), container };
        let (path, json) = (self.checks_file(&container.name), serde_json::to_vec(&saved)?);
        files::replace(&path, 0o644, |file| file.write_all(&json))
    }

    pub fn gate_file(&self, container: &str) -> PathBuf {
        self.0.join(format!("{container}{GATE_SUFFIX}"))
    }

    pub fn load<N: DeserializeOwned>(
        &self,
        container: &str,
    ) -> Result<Option<Saved<N>>, LoadError> {
        read(&self.gate_file(container))
    }

    /// Keeps an unusable file for a look, in place of any earlier one.
    pub fn set_aside(&self, container: &str) -> io::Result<PathBuf> {
        let path = self.gate_file(container);
        let aside = path.with_added_extension("set-aside");
        fs::rename(path, &aside).map(|()| aside)
    }

    pub fn save(&self, container: &str, saved: &Saved<impl Serialize>) -> io::Result<()> {
        let path = self.gate_file(container);
        let json = serde_json::to_vec(saved)?;
        // The old file may say "latched" of a process that has been replaced since.
        files::replace(&path, 0o644, |file| file.write_all(&json))
            .inspect_err(|_| drop(fs::remove_file(&path)))
    }

    /// Removes the container's markers and sets its dumps aside, where they are another pod's.
    pub fn set_aside_leftovers(&self, container: &str) {
        for file in self.marker_files().unwrap_or_default() {
            if file.container().is_none_or(|name| name == container) {
                self.remove_marker_file(&file.file_name);
            }
        }
        for dump in self.dumps(Some(container)).unwrap_or_default() {
            fs::rename(&dump, dump.with_added_extension("set-aside")).ok();
        }
    }

    /// The containers that the sidecar watches. Either of a container's files will do.
    pub fn containers(&self) -> BTreeSet<String> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        BTreeSet::from_iter(files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            name.strip_suffix(GATE_SUFFIX).or(name.strip_suffix(CHECKS_SUFFIX)).map(String::from)
        }))
    }

    /// The container meant when none is named, if there is just one.
    pub fn only_container(&self) -> Option<String> {
        let mut names = self.containers();
        names.pop_first().filter(|_| names.is_empty())
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn the_only_container_is_known_by_either_of_its_files() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = Folder(temporary.path().into());
        for (file, only) in [
            ("db.checks.json", Some("db")),
            ("db.gate.json", Some("db")),
            ("web.checks.json", None),
        ] {
            fs::write(folder.0.join(file), "").unwrap();
            assert_eq!(folder.only_container().as_deref(), only);
        }
    }
}
