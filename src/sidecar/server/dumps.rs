//! Copies the newest dump of each container into our log as we stop. The state folder ends with the
//! pod, and a pod that is not restarted ends as soon as liveness has killed its app.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::time::{sleep, timeout};

use crate::{
    api::text,
    sidecar::state::{Folder, dumps},
};

/// It comes out of the pod's grace period.
const MAX_TIME: Duration = Duration::from_secs(5);

pub async fn log_newest(folder: &Folder, container: &str) {
    let newest = folder.dumps(Some(container)).unwrap_or_default().pop();
    let Some(dump) = newest.and_then(|path| dumps::read(&path).ok()) else { return };
    let log = async {
        for line in text::inert_lines(&dump).lines() {
            // The log drops a line that it can't write at once, and a dump is larger than a pipe.
            while !is_log_writable() {
                sleep(Duration::from_millis(1)).await;
            }
            tracing::warn!(container, "dump: {line}");
            tokio::task::consume_budget().await;
        }
    };
    timeout(MAX_TIME, log).await.ok();
}

fn is_log_writable() -> bool {
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    poll(&mut stderr, Some(&Timespec::default())) == Ok(1)
}
