//! Accepts connections, and answers one call on each.
//!
//! The API server does not repeat a call that meets a closing connection. So with connections that
//! are kept alive, some pod would be missed whenever we stopped or closed an idle one.

use std::{io, net::SocketAddr, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::sleep,
};
use tokio_rustls::TlsAcceptor;
use tower::Layer;
use tower_http::catch_panic::CatchPanicLayer;

use super::error::WebhookError;
use crate::{
    config::Listen,
    sidecar::server::{ConnectionLimiter, bind_port},
};

const MAX_BUFFER_BYTES: usize = 16 * 1024;

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    /// It gives each connection 5 s, and evicts one when there are too many.
    limiter: ConnectionLimiter,
    /// Each open connection holds a receiver.
    open: watch::Sender<()>,
}

impl Listener {
    pub fn bind(
        listen: Listen,
        tls: Option<TlsAcceptor>,
        router: Router,
    ) -> Result<Self, WebhookError> {
        let socket = TcpListener::from_std(bind_port(listen)?)?;
        let (limiter, open) = (ConnectionLimiter::new(), watch::Sender::new(()));
        Ok(Self { address: socket.local_addr()?, socket, tls, router, limiter, open })
    }

    /// Serves until this future is dropped. Connections that are open then go on.
    pub async fn accept(&self) {
        loop {
            match self.socket.accept().await {
                Ok((stream, peer)) => self.spawn(stream, peer),
                // We are out of descriptors or memory. Free some, and do not spin.
                Err(_) => {
                    self.limiter.evict_one();
                    sleep(Duration::from_millis(5)).await;
                }
            }
            tokio::task::yield_now().await;
        }
    }

    /// Refuses new connections, and waits for the open ones.
    pub async fn finish(self) {
        drop(self.socket);
        self.open.closed().await;
    }

    fn spawn(&self, stream: TcpStream, peer: SocketAddr) {
        let (_, mut expiry) = self.limiter.admit(Some(peer.ip()));
        let (tls, router, open) = (self.tls.clone(), self.router.clone(), self.open.subscribe());
        let serve = async move {
            match tls {
                Some(tls) => answer_once(tls.accept(stream).await?, router).await,
                None => answer_once(stream, router).await,
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                result = serve => {
                    if let Err(error) = result {
                        tracing::debug!(%peer, "a connection failed: {error}");
                    }
                }
                why = expiry.reached() => tracing::debug!(%peer, "closed a connection: {why}"),
            }
            drop(open);
        });
    }
}

async fn answer_once(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
) -> io::Result<()> {
    let service = TowerToHyperService::new(CatchPanicLayer::new().layer(router));
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(MAX_BUFFER_BYTES);
    http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}
