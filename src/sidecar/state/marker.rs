//! What the app's container leaves for a sidecar that may be down.

use std::{ffi::OsString, fs, time::Duration};

use serde_json::Value;

use super::{
    clock,
    saved::{self, Saved},
};
use crate::api::{
    duration::{MonotonicMs, millis},
    probe::Probe,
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

impl MarkerFile {
    /// `None` if it is not a file of ours.
    pub(super) fn read(entry: &fs::DirEntry) -> Option<Self> {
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
        Some(Self { file_name, content })
    }

    pub fn container(&self) -> Option<&str> {
        match &self.content {
            Content::Reset(marker) => marker.container.as_deref(),
            Content::GateCopy { container, .. } => Some(container),
        }
    }
}
