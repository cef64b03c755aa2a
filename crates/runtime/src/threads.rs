//! The event loop, and threads for the calls that may block.
//!
//! tokio's own pool of threads does not suit us. It panics if the pod is at its limit of processes, and
//! calls that hang would fill it and hold up the saving of the gate. So each call gets its own thread.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    os::unix::net::UnixStream,
    path::Path,
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
};

use tokio::{
    runtime::{Builder, Runtime},
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
};

/// Runs `work` on this thread.
/// This fails where a seccomp profile denies the calls that an event loop needs.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    // tokio makes such a pair for its signal handling, and would panic if it could not.
    UnixStream::pair()?;
    Ok(run(builder().enable_io().build()?, work))
}

/// For work that opens no socket.
pub fn block_on_without_io<T>(work: impl Future<Output = T>) -> io::Result<T> {
    Ok(run(builder().build()?, work))
}

fn builder() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_time();
    builder
}

fn run<T>(runtime: Runtime, work: impl Future<Output = T>) -> T {
    let result = runtime.block_on(work);
    // A DNS lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// A call that hangs keeps its thread after its caller has given up. Later callers wait for a turn.
const MAX_CALLS_FOR_ONE_NAME: usize = 2;

/// By path or host name. These all come from the config, so there are few.
static TURNS: Mutex<BTreeMap<String, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());

/// For work on the disk, of which the caller starts one piece at a time. Such work is nearly always
/// quick, so if no thread can be had, it is done right here. The result is `None` if it panicked.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    match on_thread(work) {
        Ok(result) => result.await.ok(),
        Err((work, _)) => Some(work()),
    }
}

/// As [`unblock`], for work on a file that any number of probes may ask for.
pub async fn for_file<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (turn, path) = (take_turn(&path.to_string_lossy()).await, path.to_owned());
    let result = unblock(move || (work(&path), turn).0).await;
    result.unwrap_or_else(|| Err(io::Error::other("the read ended without a result")))
}

/// For work that may take long, so that it fails if no thread can be had.
pub async fn for_name<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let turn = take_turn(name).await;
    let result = on_thread(move || (work(), turn).0).map_err(|(_, error)| error)?;
    result.await.map_err(io::Error::other)
}

pub async fn lookup_host(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let address = (host.to_owned(), port);
    for_name(host, move || address.to_socket_addrs().map(Vec::from_iter)).await?
}

async fn take_turn(name: &str) -> Option<OwnedSemaphorePermit> {
    let turns = {
        let mut all = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Arc::new(Semaphore::new(MAX_CALLS_FOR_ONE_NAME));
        all.entry(name.into()).or_insert_with(new).clone()
    };
    turns.acquire_owned().await.ok()
}

/// Gives the work back if there is no thread for it.
fn on_thread<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    work: F,
) -> Result<oneshot::Receiver<T>, (F, io::Error)> {
    let ((send_work, receive_work), (send_result, result)) =
        (mpsc::channel::<F>(), oneshot::channel());
    let body = move || receive_work.recv().map(|work| send_result.send(work()).is_ok());
    match thread::Builder::new().spawn(body) {
        Ok(_) => {
            send_work.send(work).ok();
            Ok(result)
        }
        Err(error) => Err((work, error)),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        RwLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    };

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn calls_that_hang_take_few_threads_and_hold_up_no_other_work() {
        static STUCK: RwLock<()> = RwLock::new(());
        static BEGUN: AtomicUsize = AtomicUsize::new(0);
        let stuck = STUCK.write();
        for name in ["a", "b", "c", "d", "e"].repeat(20) {
            let hang = || (BEGUN.fetch_add(1, SeqCst), drop(STUCK.read()));
            assert!(for_name(name, hang).now_or_never().is_none());
        }
        assert_eq!((unblock(|| 1).await, for_name("f", || 2).await.ok()), (Some(1), Some(2)));
        assert!(BEGUN.load(SeqCst) <= 5 * MAX_CALLS_FOR_ONE_NAME);
        drop(stuck);
        assert_eq!(for_name("a", || 3).await.ok(), Some(3));
    }
}
