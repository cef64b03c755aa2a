//! A check of a file that the app keeps writing, for a worker that has no port.

use std::{
    io,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{deadline::Deadline, error::CheckError, file, outcome::Outcome, resident::Resident};
use crate::{
    api::{cause::Cause, duration::rough},
    config::check::Heartbeat,
};

/// `started` is when the app's container started, if that is known. A volume outlasts a restart,
/// so a file from before then is the last run's.
pub(super) async fn attempt(
    Heartbeat { path, max_age }: &Heartbeat,
    started: Option<SystemTime>,
    resident: Option<&Resident>,
    deadline: Deadline<'_>,
) -> Outcome {
    let limit = deadline.instant().saturating_duration_since(Instant::now());
    let stale = |why: String| Outcome::from(CheckError::new(Cause::Stale, why));
    let written = match deadline.bound(file::look(path, 0, limit, resident)).await {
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
        Outcome::default()
    }
}
