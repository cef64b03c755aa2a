//! A reset left for a sidecar that may be down: an empty file, so it needs no free block and can't
//! be half written.

use std::{fs, io, path::PathBuf, time::Duration};

use super::Folder;
use crate::api::duration::millis;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// One name resets once.
    pub name: String,
    pub container: Option<String>,
    pub pause: Option<Duration>,
}

impl Marker {
    pub fn new(container: Option<String>, pause: Option<Duration>) -> Self {
        // The clock tells this run from earlier ones, even where each gets the same PID and seed.
        let name = format!("{:x}-{:08x}", super::now().0, fastrand::u32(..));
        Self { name, container, pause }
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

impl Folder {
    fn marker_folder(&self) -> PathBuf {
        self.0.join("markers")
    }

    /// Open to every user, like /tmp.
    pub(super) fn create_marker_folder(&self) -> io::Result<()> {
        super::create_folder(&self.marker_folder(), 0o1777)
    }

    pub fn leave_marker(&self, marker: &Marker) -> io::Result<()> {
        self.create_marker_folder()?;
        fs::File::create_new(self.marker_folder().join(marker.file_name())).map(drop)
    }

    pub fn markers(&self) -> Vec<Marker> {
        let entries = fs::read_dir(self.marker_folder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| Marker::from_file_name(entry.file_name().to_str()?)).collect()
    }

    /// A marker that stays is harmless, since the gate remembers its name.
    pub fn remove_markers(&self, is_done: impl Fn(&Marker) -> bool) {
        for marker in self.markers().into_iter().filter(is_done) {
            fs::remove_file(self.marker_folder().join(marker.file_name())).ok();
        }
    }
}
