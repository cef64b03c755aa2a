//! The formats of the files in the state folder: a saved gate, saved checks, and the markers that the
//! app's container leaves for a sidecar that may be down.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{self, Read},
    path::Path,
    sync::LazyLock,
    time::Duration,
};

use gate::{Gate, Limits};
use model::{
    MonotonicMs, POD_UID_VARIABLE, Probe,
    config::{SavedSpec, file},
    duration::millis,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::clock;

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
pub(crate) struct Saved<N> {
    version: u32,
    boot_id: String,
    pod_uid: Option<String>,
    /// For `readylatch probe`, which has to judge alone while the sidecar is down.
    pub limits: Limits,
    pub gate: Gate,
    pub notes: N,
}

impl<N> Saved<N> {
    pub(crate) fn new(limits: Limits, gate: Gate, notes: N) -> Self {
        let (boot_id, pod_uid) = (BOOT_ID.clone(), POD_UID.clone());
        Self { version: FORMAT_VERSION, boot_id, pod_uid, limits, gate, notes }
    }
}

/// Each sidecar writes this afresh as it starts, so it need not be readable by another release.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedChecks {
    version: u32,
    boot_id: String,
    pub spec: SavedSpec,
}

impl SavedChecks {
    pub(super) fn new(spec: SavedSpec) -> Self {
        Self { version: FORMAT_VERSION, boot_id: BOOT_ID.clone(), spec }
    }
}

/// Why a saved file is of no use.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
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
    Io(#[from] io::Error),
}

/// `None` if there is no such file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, LoadError> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // Opening a pipe would block for good.
        Ok(metadata) if !metadata.is_file() => Err(LoadError::NotAFile),
        _ => {
            // A longer file is cut short, and so found unreadable.
            let mut json = Vec::new();
            fs::File::open(path)?.take(MAX_BYTES).read_to_end(&mut json)?;
            decode(&json).map(Some)
        }
    }
}

fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, LoadError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
        boot_id: String,
        pod_uid: Option<String>,
    }
    match serde_json::from_slice(json)? {
        Header { version, .. } if version != FORMAT_VERSION => {
            Err(LoadError::UnknownFormat(version))
        }
        Header { pod_uid: Some(uid), .. } if POD_UID.as_ref().is_some_and(|ours| *ours != uid) => {
            Err(LoadError::OtherPod)
        }
        Header { boot_id, .. } if boot_id != *BOOT_ID => Err(LoadError::OtherBoot),
        _ => Ok(serde_json::from_slice(json)?),
    }
}

/// A file in the markers' folder.
pub(crate) struct Marker {
    pub file_name: OsString,
    pub content: Content,
}

pub(crate) enum Content {
    Reset(ResetFile),
    /// The gate as a `readylatch probe` left it, after it had answered without the sidecar.
    GateCopy {
        container: String,
        probe: Probe,
        saved: Box<Saved<Value>>,
    },
}

/// A reset. It is an empty file, so it needs no free block and can't be half written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ResetFile {
    /// One name resets once.
    pub name: String,
    pub container: Option<String>,
    pub pause: Option<Duration>,
}

impl ResetFile {
    /// The name is `NOW-RANDOM[-STARTED]`, with the time of the container's start if that is known.
    pub(crate) fn new(
        container: Option<String>,
        pause: Option<Duration>,
        age: Option<Duration>,
    ) -> Self {
        // The clock tells this run from earlier ones, even where each gets the same PID and seed.
        let now = clock::now().0;
        let started = age.map(|age| format!("-{:x}", now.saturating_sub(millis(age))));
        let name = format!("{now:x}-{:08x}{}", fastrand::u32(..), started.unwrap_or_default());
        Self { name, container, pause }
    }

    /// When the hook ran, if the name is one that [`ResetFile::new`] made.
    pub(crate) fn left_at(&self) -> Option<MonotonicMs> {
        u64::from_str_radix(self.name.split_once('-')?.0, 16).ok().map(MonotonicMs)
    }

    pub(crate) fn container_started_at(&self) -> Option<MonotonicMs> {
        u64::from_str_radix(self.name.split('-').nth(2)?, 16).ok().map(MonotonicMs)
    }

    pub(crate) fn is_valid_name(name: &str) -> bool {
        (1..=64).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    /// `NAME.CONTAINER.PAUSE_MS`, where the last two may be empty.
    pub(super) fn file_name(&self) -> String {
        let pause = self.pause.map(|pause| millis(pause).to_string()).unwrap_or_default();
        format!("{}.{}.{pause}", self.name, self.container.as_deref().unwrap_or_default())
    }

    fn from_file_name(file_name: &str) -> Option<Self> {
        let (name, rest) =
            file_name.split_once('.').filter(|(name, _)| Self::is_valid_name(name))?;
        let (container, pause) = rest.split_once('.')?;
        Some(Self {
            name: name.to_owned(),
            container: Some(container.to_owned()).filter(|name| !name.is_empty()),
            pause: pause.parse().ok().map(Duration::from_millis),
        })
    }
}

impl Marker {
    /// `None` if it is not a file of ours.
    pub(super) fn read(entry: &fs::DirEntry) -> Option<Self> {
        if entry.file_type().ok()?.is_dir() {
            return None;
        }
        let file_name = entry.file_name();
        let content = match file_name.to_str()?.strip_prefix('_') {
            None => Content::Reset(ResetFile::from_file_name(file_name.to_str()?)?),
            Some(name) => {
                let (container, probe) = name.split_once('.')?;
                let probe = probe.trim_end_matches(|c: char| c == '-' || c.is_ascii_digit());
                let probe = Probe::from_word(probe).ok()?;
                let saved = read(&entry.path()).ok()??;
                Content::GateCopy { container: container.into(), probe, saved: Box::new(saved) }
            }
        };
        Some(Self { file_name, content })
    }

    pub(crate) fn container(&self) -> Option<&str> {
        match &self.content {
            Content::Reset(marker) => marker.container.as_deref(),
            Content::GateCopy { container, .. } => Some(container),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Folder;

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
