//! What the app's container leaves for a sidecar that may be down.

use std::{
    ffi::OsString,
    fs,
    io::{self, Write},
    time::Duration,
};

use serde::Serialize;
use serde_json::Value;

use super::{
    clock, files,
    folder::Folder,
    saved::{self, Saved},
};
use crate::{
    api::{duration::millis, probe::Probe},
    gate::MonotonicMs,
};

/// A file in the markers' folder.
pub struct MarkerFile {
    pub file_name: OsString,
    pub content: Content,
}

pub enum Content {
    Reset(Marker),
    /// The gate as a `readylatch probe` left it, after it had answered without the sidecar.
    GateCopy {
        container: String,
        probe: Probe,
        saved: Box<Saved<Value>>,
    },
}

/// A reset. It is an empty file, so it needs no free block and can't be half written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// One name resets once.
    pub name: String,
    pub container: Option<String>,
    pub pause: Option<Duration>,
}

impl Marker {
    /// The name is `NOW-RANDOM[-STARTED]`, with the time of the container's start if that is known.
    pub fn new(container: Option<String>, pause: Option<Duration>, age: Option<Duration>) -> Self {
        // The clock tells this run from earlier ones, even where each gets the same PID and seed.
        let now = clock::now().0;
        let started = age.map(|age| format!("-{:x}", now.saturating_sub(millis(age))));
        let name = format!("{now:x}-{:08x}{}", fastrand::u32(..), started.unwrap_or_default());
        Self { name, container, pause }
    }

    /// When the hook ran, if the name is one that [`Marker::new`] made.
    pub fn left_at(&self) -> Option<MonotonicMs> {
        u64::from_str_radix(self.name.split_once('-')?.0, 16).ok().map(MonotonicMs)
    }

    pub fn container_started_at(&self) -> Option<MonotonicMs> {
        u64::from_str_radix(self.name.split('-').nth(2)?, 16).ok().map(MonotonicMs)
    }

    pub fn is_valid_name(name: &str) -> bool {
        (1..=64).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    /// `NAME.CONTAINER.PAUSE_MS`, where the last two may be empty.
    fn file_name(&self) -> String {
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

impl MarkerFile {
    pub fn container(&self) -> Option<&str> {
        match &self.content {
            Content::Reset(marker) => marker.container.as_deref(),
            Content::GateCopy { container, .. } => Some(container),
        }
    }
}

impl Folder {
    pub fn leave_marker(&self, marker: &Marker) -> io::Result<()> {
        self.create_marker_folder(0o777)?;
        fs::File::create_new(self.marker_folder().join(marker.file_name())).map(drop)
    }

    /// Each probe has a file of its own, because the kubelet runs them side by side. So has each
    /// generation, because its copy says why it ended. No marker's name begins with an underscore.
    pub fn leave_gate_copy(
        &self,
        container: &str,
        probe: Probe,
        saved: &Saved<impl Serialize>,
    ) -> io::Result<()> {
        self.create_marker_folder(0o777)?;
        let json = serde_json::to_vec(saved)?;
        let generation = saved.gate.generation().number;
        let path = self.marker_folder().join(format!("_{container}.{probe}-{generation}"));
        files::replace(&path, 0o644, |file| file.write_all(&json))
    }

    /// The resets in the order that they were left, with each copy after the reset of its generation.
    pub fn marker_files(&self) -> io::Result<Vec<MarkerFile>> {
        let entries = fs::read_dir(self.marker_folder())?.flatten();
        let mut marker_files = Vec::from_iter(entries.filter_map(|entry| read_marker_file(&entry)));
        marker_files.sort_by_key(|file| match &file.content {
            Content::Reset(marker) => (marker.left_at(), false),
            Content::GateCopy { saved, .. } => (Some(saved.gate.generation().started_at), true),
        });
        Ok(marker_files)
    }

    /// Whether the file is gone.
    pub fn remove_marker_file(&self, file_name: &OsString) -> bool {
        files::clear_way(&self.marker_folder().join(file_name)).is_ok()
    }
}

fn read_marker_file(entry: &fs::DirEntry) -> Option<MarkerFile> {
    if entry.file_type().ok()?.is_dir() {
        return None;
    }
    let file_name = entry.file_name();
    let content = match file_name.to_str()?.strip_prefix('_') {
        None => Content::Reset(Marker::from_file_name(file_name.to_str()?)?),
        Some(name) => {
            let (container, probe) = name.split_once('.')?;
            let probe = probe.trim_end_matches(|c: char| c == '-' || c.is_ascii_digit());
            let probe = Probe::from_word(probe).ok()?;
            let saved = saved::read(&entry.path()).ok()??;
            Content::GateCopy { container: container.into(), probe, saved: Box::new(saved) }
        }
    };
    Some(MarkerFile { file_name, content })
}
