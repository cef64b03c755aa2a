//! A check of a file that the app keeps writing, for a worker that has no port.

use std::{
    io,
    time::{Duration, SystemTime},
};

use super::{deadline::Deadline, error::CheckError, outcome::Outcome};
use crate::{
    api::{cause::Cause, duration::rough},
    config::check::Heartbeat,
};

/// `started` is when the app's container started, if that is known. A volume outlasts a restart,
/// so a file from before then is the last run's.
pub(super) async fn attempt(
    Heartbeat { path, max_age }: &Heartbeat,
    started: Option<SystemTime>,
    deadline: Deadline<'_>,
) -> Outcome {
    let path = path.clone();
    let stat = tokio::task::spawn_blocking(move || path.metadata()?.modified());
    let stale = |why: String| Outcome::from(CheckError::new(Cause::Stale, why));
    let written = match deadline.bound(stat).await {
        Some(Ok(Ok(written))) => written,
        Some(Ok(Err(error))) if error.kind() == io::ErrorKind::NotFound => {
            return stale("does not exist".into());
        }
        Some(Ok(Err(error))) => return CheckError::ours(error).into(),
        _ => return CheckError::ours("the disk did not answer in time").into(),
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
