//! The app's termination log, whose text the kubelet puts in the container's last state
//! (`getTerminationMessage` in pkg/kubelet/kuberuntime/kuberuntime_container.go).

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use model::TERMINATION_PREFIX as PREFIX;
use rustix::fs::{Mode, OFlags};

pub(crate) const DEFAULT_PATH: &str = "/dev/termination-log";
/// The kubelet keeps only this much of the end, so more of ours would cut off the app's words.
const MAX_BYTES: usize = 4096;

pub(crate) struct TerminationLog {
    file: File,
    /// What we last added.
    ours: Vec<u8>,
}

/// For the hook. The kubelet makes the file, so where there is none, nothing would read one.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    // If this is a pipe or a terminal, the hook must not wait for it or be given it.
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Leaves the reason for a fatal error of the sidecar in its own container's status. The kubelet's
/// `FallbackToLogsOnError` would copy our log there instead, with all that the app has said.
pub(crate) fn write_own(message: &str) {
    let log = open(Path::new(DEFAULT_PATH)).ok().and_then(TerminationLog::new);
    log.map(|mut log| log.set(Some(message)));
}

impl TerminationLog {
    /// `None` unless it is a plain file.
    pub(crate) fn new(file: File) -> Option<Self> {
        file.metadata().ok()?.is_file().then_some(Self { file, ours: Vec::new() })
    }

    /// Puts this line, after our [`PREFIX`], in place of our last one, or takes that out. The app's own text stays.
    pub(crate) fn set(&mut self, line: Option<&str>) -> io::Result<()> {
        let mut text = vec![0; 2 * MAX_BYTES];
        let count = self.file.read_at(&mut text, 0)?;
        if count == text.len() {
            return Ok(());
        }
        text.truncate(count);
        let mut ours = std::mem::take(&mut self.ours);
        if ours.is_empty() {
            let mut lines = text.split_inclusive(|byte| *byte == b'\n');
            ours.extend(
                lines.rfind(|line| line.starts_with(PREFIX.as_bytes())).unwrap_or_default(),
            );
        }
        if !ours.is_empty()
            && let Some(at) = text.windows(ours.len()).rposition(|window| window == ours)
        {
            text.drain(at..at + ours.len());
            self.file.set_len(at as u64)?;
            self.file.write_all(text.get(at..).unwrap_or_default())?;
        }
        let Some(line) = line else { return Ok(()) };
        let gap = if text.last().is_none_or(|byte| *byte == b'\n') { "" } else { "\n" };
        let line = format!("{gap}{PREFIX}{line}\n").into_bytes();
        if text.len() + line.len() <= MAX_BYTES {
            self.ours = line;
            self.file.write_all(&self.ours)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn our_line_comes_and_goes_and_the_apps_text_stays_whenever_it_was_written() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut log = TerminationLog::new(open(file.path()).unwrap()).unwrap();
        let mut after = |line| {
            log.set(line).unwrap();
            fs::read_to_string(&file).unwrap().replace(PREFIX, "")
        };
        fs::write(&file, "before").unwrap();
        assert_eq!(after(Some("first")), "before\nfirst\n");
        assert_eq!(after(Some("second")), "before\nsecond\n");
        assert_eq!(after(None), "before");
        after(Some("third"));
        open(file.path()).unwrap().write_all(b", later\n").unwrap();
        assert_eq!(after(None), "before, later\n");
        after(Some("fourth"));
        fs::write(&file, "instead").unwrap();
        assert_eq!(after(None), "instead");
        fs::write(&file, format!("own\n{PREFIX}by an earlier sidecar\n")).unwrap();
        assert_eq!(after(None), "own\n");
        for length in [MAX_BYTES - 3, 3 * MAX_BYTES] {
            fs::write(&file, "x".repeat(length)).unwrap();
            assert_eq!(after(Some("no room")).len(), length);
        }
    }
}
