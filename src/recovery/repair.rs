//! Puts back what the app, or a person, has removed from the shared folder. Without the binary
//! the app's postStart hook fails, and the kubelet kills the app each time that it starts.
//!
//! Nothing watches the folder. It is looked at whenever the supervisor or `/ping` asks if we are there.

use std::{io, os::unix::net::UnixListener, path::PathBuf, sync::Arc, time::Duration};

use model::config::Process;
use runtime::threads;
use tokio::{
    sync::{Mutex, mpsc::UnboundedSender},
    time::timeout,
};

use crate::{
    monitor::{Sidecar, StartReason},
    state::{FileId, Folder, files},
};

/// A disk that hangs must not keep `/ping` from answering, which would make the sidecar look dead.
const REPAIR_WAIT: Duration = Duration::from_secs(2);
const SAVE_WAIT: Duration = Duration::from_millis(250);

pub(crate) struct Repairer(Arc<Mutex<Files>>);

#[derive(Default)]
struct Files {
    folder: Option<Folder>,
    install_to: Option<PathBuf>,
    socket: Option<FileId>,
    binary: Option<FileId>,
    /// To the loop that accepts connections. `None` if the folder could hold no socket from the start.
    new_sockets: Option<UnboundedSender<UnixListener>>,
    is_failing: bool,
}

impl Repairer {
    pub(crate) fn new(
        process: &Process,
        new_sockets: Option<UnboundedSender<UnixListener>>,
        start: StartReason,
    ) -> Self {
        let (folder, install_to) =
            (process.state_dir.clone().map(Folder), process.install_to.clone());
        let mut files = Files { folder, install_to, new_sockets, ..Files::default() };
        // A replacement did not write the files, so it has to check them.
        if start == StartReason::Container {
            files.socket = files.folder.as_ref().and_then(|folder| FileId::of(&folder.socket()));
            files.binary = files.binary_path().and_then(|path| FileId::of(&path));
        }
        Self(Arc::new(Mutex::new(files)))
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.0.try_lock().is_err()
    }

    /// This is also when we look for containers that have stopped, since the kubelet sends those no probe.
    pub(crate) async fn repair(&self, sidecar: &Sidecar) {
        sidecar.notice_stops();
        let repair = async {
            let mut files = self.0.clone().lock_owned().await;
            if !files.has_socket() || !files.has_binary() {
                threads::unblock(move || files.put_back()).await;
            }
        };
        timeout(REPAIR_WAIT, repair).await.ok();
        sidecar.repair_files(SAVE_WAIT).await;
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
            (self.new_sockets.is_none() || FileId::matches(self.socket, &folder.socket()))
                && folder.has_marker_folder()
        })
    }

    /// The socket comes first, because it needs no space on the disk. The binary is put back even if that fails.
    fn put_back(&mut self) {
        let result = self.put_back_socket().and(self.put_back_binary());
        if let (Err(error), false) = (&result, self.is_failing) {
            tracing::error!("the shared folder is damaged, and can't be repaired: {error}");
        }
        self.is_failing = result.is_err();
    }

    fn put_back_socket(&mut self) -> io::Result<()> {
        let (Some(folder), false) = (&self.folder, self.has_socket()) else { return Ok(()) };
        folder.prepare()?;
        if let Some(new_sockets) = &self.new_sockets
            && let Some(listener) = folder.bind_unless_served()?
        {
            tracing::warn!("the control socket was removed, and has been put back");
            new_sockets.send(listener).ok();
        }
        self.socket = FileId::of(&folder.socket());
        Ok(())
    }

    fn put_back_binary(&mut self) -> io::Result<()> {
        let (Some(folder), false) = (&self.install_to, self.has_binary()) else { return Ok(()) };
        let (id, was_copied) = files::install_to(folder)?;
        if was_copied {
            tracing::warn!("the installed binary was removed or changed, and has been put back");
        }
        self.binary = Some(id);
        Ok(())
    }
}
