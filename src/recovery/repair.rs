//! Puts back what the app, or a person, has removed from the shared folder. Without the binary
//! the app's postStart hook fails, and the kubelet kills the app each time that it starts.
//!
//! Nothing watches the folder. It is looked at with each heartbeat to the supervisor, and whenever
//! `/ping` is asked.

use std::{io, os::unix::net::UnixListener, path::PathBuf, sync::Arc, time::Duration};

use runtime::threads;
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};

use crate::{
    monitor::StartReason,
    state::{FileId, Folder, files},
};

/// A stuck disk must not keep `/ping` from answering.
const REPAIR_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Repairer(Arc<Mutex<Files>>);

struct Files {
    folder: Option<Folder>,
    /// False if the folder could hold no socket from the start.
    binds_socket: bool,
    install_to: Option<PathBuf>,
    socket: Option<FileId>,
    binary: Option<FileId>,
    /// To the loop that accepts connections.
    new_sockets: mpsc::UnboundedSender<UnixListener>,
    is_failing: bool,
}

impl Repairer {
    pub(crate) fn new(
        folder: Option<Folder>,
        binds_socket: bool,
        install_to: Option<PathBuf>,
        start: StartReason,
    ) -> (Self, mpsc::UnboundedReceiver<UnixListener>) {
        let (new_sockets, receiver) = mpsc::unbounded_channel();
        let (socket, binary) = (None, None);
        let mut files = Files {
            folder,
            binds_socket,
            install_to,
            socket,
            binary,
            new_sockets,
            is_failing: false,
        };
        // A replacement did not write the files, so it has to check them.
        if start == StartReason::Container {
            files.take_ids();
        }
        (Self(Arc::new(Mutex::new(files))), receiver)
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.0.try_lock().is_err()
    }

    pub(crate) async fn repair(&self) {
        timeout(REPAIR_WAIT, self.repair_however_long()).await.ok();
    }

    async fn repair_however_long(&self) {
        let mut files = self.0.clone().lock_owned().await;
        if files.has_socket() && files.has_binary() {
            return;
        }
        let repair = threads::unblock(move || {
            let result = files.put_back();
            if let Err(error) = &result
                && !files.is_failing
            {
                tracing::error!("the shared folder is damaged, and can't be repaired: {error}");
            }
            files.is_failing = result.is_err();
        });
        repair.await;
    }
}

impl Files {
    fn binary_path(&self) -> Option<PathBuf> {
        self.install_to.as_ref().map(|folder| folder.join(files::BINARY_NAME))
    }

    fn has_binary(&self) -> bool {
        self.binary_path().is_none_or(|path| FileId::matches(self.binary, &path))
    }

    fn has_socket(&self) -> bool {
        self.folder.as_ref().is_none_or(|folder| {
            (!self.binds_socket || FileId::matches(self.socket, &folder.socket()))
                && folder.has_marker_folder()
        })
    }

    fn take_ids(&mut self) {
        self.socket = self.folder.as_ref().and_then(|folder| FileId::of(&folder.socket()));
        self.binary = self.binary_path().and_then(|path| FileId::of(&path));
    }

    /// The socket comes first, because it needs no space on the disk. The binary is put back even
    /// if that fails.
    fn put_back(&mut self) -> io::Result<()> {
        self.put_back_socket().and(self.put_back_binary())
    }

    fn put_back_socket(&mut self) -> io::Result<()> {
        if let Some(folder) = self.folder.as_ref().filter(|_| !self.has_socket()) {
            folder.prepare()?;
            if self.binds_socket
                && let Some(listener) = folder.bind_unless_served()?
            {
                tracing::warn!("the control socket was removed, and has been put back");
                self.new_sockets.send(listener).ok();
            }
            self.socket = FileId::of(&folder.socket());
        }
        Ok(())
    }

    fn put_back_binary(&mut self) -> io::Result<()> {
        if let Some(folder) = self.install_to.as_ref().filter(|_| !self.has_binary()) {
            if files::install_to(folder)? {
                tracing::warn!(
                    "the installed binary was removed or changed, and has been put back"
                );
            }
            self.binary = FileId::of(&folder.join(files::BINARY_NAME));
        }
        Ok(())
    }
}
