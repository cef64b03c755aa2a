//! Work that can only be done in the app's container, such as a check that is a command. The
//! *resident*, an idle process of ours there, does it.
//!
//! The resident passes us a pipe over the control socket, and we write a line to that pipe for each
//! task. The result comes as another call on the socket. `agent/resident.rs` is the other side.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use model::{Cause, ExecResult, RunTask, Task, config::timeouts::RESIDENT_START, duration::millis};
use runtime::threads;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{net::unix::pipe, sync::watch, time::timeout};

use super::result::{self, CheckError, CheckResult, ErrorKind};

/// The kubelet's three probes may all be one command. A flood of probes must not start more.
const MAX_RUNS_OF_A_COMMAND: usize = 3;

/// Our end of one container's resident.
pub(crate) struct ResidentLink {
    link: watch::Sender<Option<Connection>>,
    /// A standby is in the app's container itself, so it needs no link.
    runner: Option<TaskRunner>,
}

/// Does a task in this process's own container, within that time. It blocks.
pub(crate) type TaskRunner = fn(Task, Duration) -> ExecResult;

struct Connection {
    /// Greater for a resident that was started later.
    rank: u64,
    pipe: Arc<pipe::Sender>,
    runs: Vec<RunningTask>,
}

struct RunningTask {
    id: u64,
    task: Task,
    result: watch::Sender<Option<ExecResult>>,
}

impl Connection {
    /// A pipe with no reader reports an error.
    fn is_open(&self) -> bool {
        let mut pipe = [PollFd::new(&*self.pipe, PollFlags::empty())];
        poll(&mut pipe, Some(&Timespec::default())) == Ok(0)
    }

    /// The runs that somebody still waits for.
    fn awaited(&self) -> impl DoubleEndedIterator<Item = &RunningTask> + Clone {
        self.runs.iter().filter(|run| !run.result.is_closed())
    }
}

impl ResidentLink {
    pub(crate) fn new(runner: Option<TaskRunner>) -> Self {
        Self { link: watch::Sender::new(None), runner }
    }

    /// Says whether this is now the container's resident. Each hook leaves one, and the newest wins.
    pub(crate) fn join(&self, rank: u64, pipe: OwnedFd) -> std::io::Result<bool> {
        let pipe = Arc::new(pipe::Sender::from_owned_fd(pipe)?);
        Ok(self.link.send_if_modified(|link| {
            let is_newest = link.as_ref().is_none_or(|old| old.rank <= rank || !old.is_open());
            if is_newest {
                *link = Some(Connection { rank, pipe, runs: Vec::new() });
            }
            is_newest
        }))
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.link.borrow().as_ref().is_some_and(Connection::is_open)
    }

    pub(crate) fn is_running_a_command(&self) -> bool {
        self.link.borrow().as_ref().is_some_and(|link| link.awaited().next().is_some())
    }

    /// Takes the result of the command with this ID.
    pub(crate) fn report(&self, id: u64, result: ExecResult) {
        if let Some(run) =
            self.link.borrow().iter().flat_map(Connection::awaited).find(|run| run.id == id)
        {
            run.result.send_replace(Some(result));
        }
    }

    /// Just after the hook, or a restart of the sidecar, the resident is on its way.
    pub(super) async fn wait_until_connected(&self, limit: Duration) {
        let mut link = self.link.subscribe();
        let joined = link.wait_for(|link| {
            self.runner.is_some() || link.as_ref().is_some_and(Connection::is_open)
        });
        timeout(limit.min(RESIDENT_START), joined).await.map(drop).ok();
    }

    pub(super) async fn run(&self, task: Task, limit: Duration) -> CheckResult {
        if let Some(runner) = self.runner {
            let name = serde_json::to_string(&task).unwrap_or_default();
            let result = threads::for_name(&name, move || runner(task, limit)).await;
            return result.map_or_else(
                |e| CheckError::ours(e).into(),
                |it| result::of_attempted_command(&it),
            );
        }
        let lost = |predicate| {
            CheckResult::from(
                CheckError::new(Cause::ResidentLost, predicate).of_kind(ErrorKind::Inconclusive),
            )
        };
        let Some((pipe, mut result)) = self.start(task, limit) else {
            return lost("can't be run, because no resident is connected");
        };
        match timeout(limit + RESIDENT_START, result.wait_for(Option::is_some)).await {
            Ok(Ok(result)) => result.as_ref().map(result::of_attempted_command).unwrap_or_default(),
            Ok(Err(_)) => lost("was not finished, because the resident was replaced"),
            Err(_) if !self.is_connected() => {
                lost("was not finished, because the resident has gone")
            }
            Err(_) if rustix::io::ioctl_fionread(&*pipe).is_ok_and(|unread| unread > 0) => {
                CheckError::timeout("before the resident had started it")
                    .of_kind(ErrorKind::Unread)
                    .into()
            }
            Err(_) => CheckError::timeout("before the resident had reported on it").into(),
        }
    }

    fn start(
        &self,
        task: Task,
        limit: Duration,
    ) -> Option<(Arc<pipe::Sender>, watch::Receiver<Option<ExecResult>>)> {
        let mut started = None;
        self.link.send_if_modified(|slot| {
            let Some(link) = slot else { return false };
            link.runs.retain(|run| !run.result.is_closed());
            let mut same = link.awaited().filter(|run| run.task == task);
            if let Some(run) = same.nth(MAX_RUNS_OF_A_COMMAND - 1) {
                started = Some((link.pipe.clone(), run.result.subscribe()));
                return false;
            }
            drop(same);
            let request = RunTask {
                id: fastrand::u64(..),
                task,
                timeout_ms: millis(limit),
                expires_at_ms: crate::state::now().after(limit + RESIDENT_START).0,
            };
            let line = serde_json::to_string(&request).unwrap_or_default() + "\n";
            if rustix::io::write(&*link.pipe, line.as_bytes()) == Ok(line.len()) {
                let (result, receiver) = watch::channel(None);
                link.runs.push(RunningTask { id: request.id, task: request.task, result });
                started = Some((link.pipe.clone(), receiver));
            } else {
                // The pipe is broken or full. A resident that is still alive will join again.
                *slot = None;
            }
            false
        });
        started
    }
}
