//! Tells a handler that its caller has closed the connection.
//!
//! Some clients close their half as soon as they have asked, so hyper is told to overlook that. But the
//! kubelet does it only when its probe has timed out.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{TcpStream, tcp::OwnedReadHalf},
    time::sleep,
};

/// Nearly every probe is answered sooner, and so costs no look at all.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct HangUp(Arc<OwnedReadHalf>);

impl HangUp {
    /// Gives the stream back too.
    pub fn watch(stream: TcpStream) -> (Self, impl AsyncRead + AsyncWrite) {
        let (reader, writer) = stream.into_split();
        let hang_up = Self(reader.into());
        (hang_up.clone(), tokio::io::join(hang_up, writer))
    }

    pub async fn happened(&self) {
        sleep(LOOK_INTERVAL).await;
        // A socket stays readable until it has been read, and that is hyper's to do.
        while self.0.ready(Interest::READABLE).await.is_ok_and(|it| !it.is_read_closed()) {
            sleep(LOOK_INTERVAL).await;
        }
    }
}

impl AsyncRead for HangUp {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!((*self.0).as_ref().poll_read_ready(cx))?;
            match self.0.try_read_buf(buf) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(drop)),
            }
        }
    }
}
