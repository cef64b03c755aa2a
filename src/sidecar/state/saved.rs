//! A container's gate and checks on disk.

use std::{env, fs, io, path::Path, sync::LazyLock};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    api::POD_UID_VARIABLE,
    config::file::{self, InputError},
    gate::{Gate, Limits},
};

const FORMAT_VERSION: u32 = 1;
/// Room for the checks of the largest config.
const MAX_BYTES: u64 = 8 * file::MIB;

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
pub(super) struct SavedChecks<C> {
    version: u32,
    boot_id: String,
    pub container: C,
}

impl<C> SavedChecks<C> {
    pub fn new(container: C) -> Self {
        Self { version: FORMAT_VERSION, boot_id: BOOT_ID.clone(), container }
    }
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
        _ => decode(&file::read_file(path, MAX_BYTES)?).map(Some),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sidecar::state::Folder;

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
