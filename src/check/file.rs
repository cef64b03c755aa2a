//! Looks at a file of the app's, for a heartbeat or for its progress.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    time::{Duration, SystemTime},
};

use model::{Cause, Task, config::Heartbeat, duration::rough};
use runtime::threads;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    resident::ResidentLink,
    result::{CheckError, CheckResult},
};
use crate::check::deadline::Deadline;

#[derive(Serialize, Deserialize)]
pub(crate) struct FileState {
    pub modified: SystemTime,
    pub size: u64,
    pub tail: String,
}

/// How the resident passes on what it found. An error is an OS error number, if it has one.
type Found = Result<FileState, Option<i32>>;

/// The app may keep its files from other users, such as ours. The resident has the app's own user,
/// so it then looks for us.
pub(super) async fn look(
    path: &Path,
    tail_bytes: u64,
    limit: Duration,
    resident: Option<&ResidentLink>,
) -> io::Result<FileState> {
    let denied = match threads::for_file(path, move |path| read(path, tail_bytes)).await {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => error,
        other => return other,
    };
    let Some(resident) = resident.filter(|it| it.is_connected()) else { return Err(denied) };
    let outcome = resident.run(Task::File { path: path.into(), tail_bytes }, limit).await;
    match serde_json::from_str::<Found>(&outcome.text.unwrap_or_default()) {
        Ok(Ok(state)) => Ok(state),
        Ok(Err(Some(number))) => Err(io::Error::from_raw_os_error(number)),
        _ => Err(denied),
    }
}

/// The resident's part. This blocks.
pub(crate) fn look_for_sidecar(path: &Path, tail_bytes: u64) -> String {
    let found: Found = read(path, tail_bytes).map_err(|error| error.raw_os_error());
    serde_json::to_string(&found).unwrap_or_default()
}

fn read(path: &Path, tail_bytes: u64) -> io::Result<FileState> {
    let (metadata, mut tail) = (path.metadata()?, Vec::new());
    if tail_bytes > 0 {
        // Opening a pipe would block this thread for good.
        if !metadata.is_file() {
            return Err(io::Error::other("not a file"));
        }
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(metadata.len().saturating_sub(tail_bytes)))?;
        file.take(tail_bytes).read_to_end(&mut tail)?;
    }
    let tail = String::from_utf8_lossy(&tail).into_owned();
    Ok(FileState { modified: metadata.modified()?, size: metadata.len(), tail })
}

/// `started` is when the app's container started, if that is known. A volume outlasts a restart,
/// so a file from before then is the last run's.
pub(super) async fn heartbeat(
    Heartbeat { path, max_age }: &Heartbeat,
    started: Option<SystemTime>,
    resident: Option<&ResidentLink>,
    deadline: Deadline<'_>,
) -> CheckResult {
    let limit = deadline.instant().saturating_duration_since(Instant::now());
    let stale = |why: String| CheckResult::from(CheckError::new(Cause::Stale, why));
    let written = match deadline.bound(look(path, 0, limit, resident)).await {
        Some(Ok(file)) => file.modified,
        Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => {
            return stale("does not exist".into());
        }
        Some(Err(error)) => return CheckError::ours(error).into(),
        None => return CheckError::ours("the disk did not answer in time").into(),
    };
    // A file server's clock may be ahead of ours.
    let age = written.elapsed().unwrap_or(Duration::ZERO);
    if started.is_some_and(|started| written < started) {
        stale(format!("was last written {} ago, before the container started", rough(age)))
    } else if age > *max_age {
        stale(format!(
            "was last written {} ago, and its max-age is {}",
            rough(age),
            rough(*max_age)
        ))
    } else {
        CheckResult::default()
    }
}
