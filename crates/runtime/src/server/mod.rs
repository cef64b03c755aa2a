//! The one accept loop, of the sidecar and of the servers that run in the cluster. It serves each
//! connection with hyper, and passes each request to a router.

mod caller;
mod hang_up;
mod limiter;

use std::{io, os::unix, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody},
    extract::Request,
    http::{StatusCode, Version},
    response::IntoResponse,
};
use futures_util::future::{BoxFuture, OptionFuture};
use http_body_util::BodyExt;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::{conn::auto, graceful::GracefulShutdown},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpListener, UnixListener},
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::{sleep, timeout},
};
use tower::ServiceExt;
use tower_http::catch_panic::{CatchPanic, DefaultResponseForPanic};

use self::limiter::{ConnectionLimiter, InFlight, Permit};
pub use self::{caller::Caller, hang_up::HangUp};
use crate::sockets::{Descriptors, register_socket};

const MAX_HEAD_BYTES: u32 = 8 * 1024;
const MAX_STREAMS: u32 = 8;
/// Enough for a gRPC health request.
const MAX_BODY_BYTES: usize = 1024;
/// Enough for a command's output, escaped as JSON.
const MAX_CONTROL_BODY_BYTES: usize = 128 * 1024;
/// Ample for a probe. Reading more from each of thousands would keep the kubelet waiting.
const MAX_BYTES_WHEN_HALF_FULL: u64 = 4 * 1024;

/// Ample time for hyper to write an answer that is ready.
const FLUSH_TIME: Duration = Duration::from_millis(50);
/// Under the kubelet's default grace period, so that our state is still saved.
const MAX_SHUTDOWN: Duration = Duration::from_secs(25);

pub struct Incoming {
    pub port: TcpListener,
    pub socket: Option<UnixListener>,
    /// Brings a control socket that has been bound again, in place of a removed one.
    pub new_sockets: UnboundedReceiver<unix::net::UnixListener>,
    pub allows_loopback_control: bool,
}

pub struct HttpServer {
    service: CatchPanic<Router, DefaultResponseForPanic>,
    http: Arc<auto::Builder<TokioExecutor>>,
    mode: Mode,
    limiter: ConnectionLimiter,
    graceful: GracefulShutdown,
}

#[derive(Clone)]
pub enum Mode {
    /// Requests are small, and a connection lives for as long as it has one in flight.
    Probes,
    /// One call on each connection, within the limiter's time, and the router bounds its body.
    /// The API server does not repeat a call that meets a closing connection. So if connections
    /// were kept alive, some pod would be missed whenever we stopped or closed an idle one.
    OneCall(Option<Handshake>),
}

/// Turns a connection into one with TLS. The webhook brings this, so that no pod carries a TLS server.
pub type Handshake = Arc<dyn Fn(Stream) -> BoxFuture<'static, io::Result<Stream>> + Send + Sync>;
pub type Stream = Box<dyn Transport>;

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

struct Accepted {
    stream: Stream,
    caller: Caller,
    /// Only the control socket can carry any.
    descriptors: Option<Descriptors>,
    hang_up: Option<HangUp>,
}

impl Incoming {
    /// A port, with no control socket.
    pub fn on_port(port: TcpListener) -> Self {
        Self {
            port,
            socket: None,
            new_sockets: unbounded_channel().1,
            allows_loopback_control: false,
        }
    }

    async fn accept(&mut self) -> io::Result<Accepted> {
        loop {
            let on_socket = OptionFuture::from(self.socket.as_ref().map(UnixListener::accept));
            tokio::select! {
                accepted = self.port.accept() => {
                    let (stream, peer) = accepted?;
                    let local = || stream.local_addr();
                    let caller = Caller::on_port(self.allows_loopback_control, peer, local);
                    let (hang_up, stream) = HangUp::watch(stream);
                    let (stream, hang_up) = (Box::new(stream), Some(hang_up));
                    return Ok(Accepted { stream, caller, descriptors: None, hang_up });
                }
                Some(accepted) = on_socket => {
                    let (caller, descriptors) = (Caller::ON_SOCKET, Descriptors::default());
                    let stream = Box::new(descriptors.receive_from(accepted?.0));
                    let descriptors = Some(descriptors);
                    return Ok(Accepted { stream, caller, descriptors, hang_up: None });
                }
                Some(socket) = self.new_sockets.recv() => self.socket = register_socket(socket).ok(),
            }
        }
    }
}

impl HttpServer {
    pub fn new(router: Router, mode: Mode) -> Self {
        let mut http = auto::Builder::new(TokioExecutor::new());
        match mode {
            Mode::Probes => {
                // With `half_close`, a reset is carried out even if its caller has given up waiting.
                http.http1()
                    .max_buf_size(MAX_HEAD_BYTES as usize)
                    .half_close(true)
                    .title_case_headers(true);
                http.http2()
                    .max_concurrent_streams(MAX_STREAMS)
                    .max_header_list_size(MAX_HEAD_BYTES);
                http.http2().initial_connection_window_size(65_535);
            }
            Mode::OneCall(_) => {
                http = http.http1_only();
                http.http1().max_buf_size(2 * MAX_HEAD_BYTES as usize).keep_alive(false);
            }
        }
        // An API server may have 600 requests in flight, and calls a webhook for each of them at once.
        let connections = if matches!(mode, Mode::OneCall(Some(_))) { 1024 } else { 256 };
        let (limiter, graceful) = (ConnectionLimiter::new(connections), GracefulShutdown::new());
        Self { service: CatchPanic::new(router), http: http.into(), mode, limiter, graceful }
    }

    /// Serves until this future is dropped. Connections that are open then go on.
    pub async fn accept(&self, mut incoming: Incoming, on_first_connection: impl FnOnce()) -> ! {
        let mut on_first_connection = Some(on_first_connection);
        loop {
            match incoming.accept().await {
                Ok(accepted) => self.spawn(accepted),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // We are out of descriptors or memory. Free some, and do not spin.
                Err(_) => {
                    self.limiter.evict_one();
                    sleep(Duration::from_millis(5)).await;
                }
            }
            on_first_connection.take().into_iter().for_each(|report| report());
            // Open connections get their turn before new ones can evict them.
            if self.limiter.is_busy() {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Lets the requests in flight finish. hyper would also wait for a caller who has sent half a
    /// request, or who ignores HTTP/2's goodbye, and anyone could hold up our exit that way.
    pub async fn shutdown(self) {
        // A caller that has only just connected would not try again.
        while matches!(self.mode, Mode::OneCall(_)) && !self.limiter.is_empty() {
            sleep(FLUSH_TIME).await;
        }
        let all_are_answered = async {
            while self.limiter.has_requests() {
                sleep(FLUSH_TIME).await;
            }
            sleep(FLUSH_TIME).await;
        };
        tokio::select! {
            () = self.graceful.shutdown() => {}
            _ = timeout(MAX_SHUTDOWN, all_are_answered) => {}
        }
    }

    fn spawn(&self, Accepted { mut stream, caller, descriptors, hang_up }: Accepted) {
        let (permit, mut expiry) = self.limiter.admit(caller.address);
        let (is_for_probes, handshake) = match &self.mode {
            Mode::Probes => (true, None),
            Mode::OneCall(handshake) => (false, handshake.clone()),
        };
        if is_for_probes && caller.address.is_some() && self.limiter.is_half_full() {
            let (reader, writer) = tokio::io::split(stream);
            stream = Box::new(tokio::io::join(reader.take(MAX_BYTES_WHEN_HALF_FULL), writer));
        }
        let service = self.service.clone();
        let service = service_fn(move |request: Request<_>| {
            let (service, permit, mut request) =
                (service.clone(), permit.clone(), request.map(Body::new));
            request.extensions_mut().insert(caller);
            request.extensions_mut().insert(hang_up.clone());
            if let Some(descriptors) = &descriptors {
                request.extensions_mut().insert(descriptors.clone());
            }
            async move {
                let _in_flight = match is_for_probes {
                    true => match read_body(&mut request, caller, permit).await {
                        None => return Ok(StatusCode::PAYLOAD_TOO_LARGE.into_response()),
                        in_flight => in_flight,
                    },
                    false => None,
                };
                service.oneshot(request).await.map(IntoResponse::into_response)
            }
        });
        let (http, watcher) = (self.http.clone(), self.graceful.watcher());
        let serve = Box::pin(async move {
            if let Some(handshake) = handshake {
                stream = handshake(stream).await?;
            }
            watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await
        });
        tokio::spawn(async move {
            tokio::select! {
                biased;
                result = serve => if let Err(error) = result {
                    tracing::debug!(%caller, "a connection failed: {error}");
                },
                why = expiry.reached() => tracing::debug!(%caller, "closed a connection: {why}"),
            }
        });
    }
}

/// A request counts as in flight only once its body has come, so that a caller who sends a body
/// slowly counts as idle. The result is `None` if the body is too large.
async fn read_body(request: &mut Request, caller: Caller, permit: Permit) -> Option<InFlight> {
    if request.version() == Version::HTTP_2 {
        permit.count_as_http2();
    }
    let limit = if caller.has_control { MAX_CONTROL_BODY_BYTES } else { MAX_BODY_BYTES };
    let (mut body, mut whole) = (std::mem::take(request.body_mut()), Vec::new());
    while whole.len() as u64 + body.size_hint().lower() <= limit as u64 {
        let Some(frame) = body.frame().await else {
            *request.body_mut() = whole.into();
            return Some(permit.begin_request());
        };
        // Each piece is copied out, because to keep one would keep hyper's whole buffer with it.
        whole.extend_from_slice(&frame.ok()?.into_data().unwrap_or_default());
    }
    None
}

#[cfg(test)]
mod tests {
    use axum::{http::Uri, routing::get};
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_request() {
        let handler = async |uri: Uri| assert_eq!(uri, "/fine", "a planted panic");
        let server = HttpServer::new(Router::new().fallback(get(handler)), Mode::Probes);
        for (path, status) in [("/other", " 500 "), ("/fine", " 200 ")] {
            let (mut ours, theirs) = tokio::io::duplex(1024);
            server.spawn(Accepted {
                hang_up: None,
                stream: Box::new(theirs),
                caller: Caller::ON_SOCKET,
                descriptors: None,
            });
            ours.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            let mut answer = String::new();
            ours.read_to_string(&mut answer).await.unwrap();
            assert!(answer.contains(status), "{answer}");
        }
        assert_eq!(server.graceful.count(), 0);
    }
}
