//! Accepts connections, and serves each with hyper, through tower's layers to the router.

use std::{io, os::unix, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{StatusCode, Version},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use futures_util::{TryStreamExt, future::OptionFuture};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::{conn::auto, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpListener, UnixListener},
    sync::mpsc::UnboundedReceiver,
    time::{sleep, timeout},
};
use tower::ServiceBuilder;
use tower_http::{
    add_extension::AddExtensionLayer, catch_panic::CatchPanicLayer, limit::RequestBodyLimitLayer,
};

use super::{
    access::Caller,
    limiter::{ConnectionLimiter, Permit},
    sockets::{Descriptors, register_socket},
};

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
    router: Router,
    http: auto::Builder<TokioExecutor>,
    limiter: ConnectionLimiter,
    graceful: GracefulShutdown,
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

struct Accepted {
    stream: Box<dyn Transport>,
    caller: Caller,
    /// Only the control socket can carry any.
    descriptors: Option<Descriptors>,
}

impl Incoming {
    async fn accept(&mut self) -> io::Result<Accepted> {
        loop {
            let on_socket = OptionFuture::from(self.socket.as_ref().map(UnixListener::accept));
            tokio::select! {
                accepted = self.port.accept() => {
                    let (stream, peer) = accepted?;
                    let local = || stream.local_addr();
                    let caller = Caller::on_port(self.allows_loopback_control, peer, local);
                    return Ok(Accepted { stream: Box::new(stream), caller, descriptors: None });
                }
                Some(accepted) = on_socket => {
                    let (caller, descriptors) = (Caller::ON_SOCKET, Descriptors::default());
                    let stream = Box::new(descriptors.receive_from(accepted?.0));
                    return Ok(Accepted { stream, caller, descriptors: Some(descriptors) });
                }
                Some(socket) = self.new_sockets.recv() => self.socket = register_socket(socket).ok(),
            }
        }
    }
}

impl HttpServer {
    pub fn new(router: Router) -> Self {
        let mut http = auto::Builder::new(TokioExecutor::new());
        // With `half_close`, a reset is carried out even if its caller has given up waiting.
        http.http1()
            .max_buf_size(MAX_HEAD_BYTES as usize)
            .half_close(true)
            .title_case_headers(true);
        http.http2().max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES);
        http.http2().initial_connection_window_size(65_535);
        Self { router, http, limiter: ConnectionLimiter::new(), graceful: GracefulShutdown::new() }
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

    fn spawn(&self, Accepted { mut stream, caller, descriptors }: Accepted) {
        let (permit, mut expiry) = self.limiter.admit(caller.address);
        if caller.address.is_some() && self.limiter.is_half_full() {
            let (reader, writer) = tokio::io::split(stream);
            stream = Box::new(tokio::io::join(reader.take(MAX_BYTES_WHEN_HALF_FULL), writer));
        }
        let max_body = if caller.has_control { MAX_CONTROL_BODY_BYTES } else { MAX_BODY_BYTES };
        let service = ServiceBuilder::new()
            .layer(CatchPanicLayer::new())
            .layer(AddExtensionLayer::new(caller))
            .layer(AddExtensionLayer::new(descriptors))
            .layer(RequestBodyLimitLayer::new(max_body))
            .map_request(|request: Request<_>| request.map(Body::new))
            .layer(from_fn_with_state(permit, track_request))
            .service(self.router.clone());
        let connection =
            self.http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        let connection = Box::pin(self.graceful.watch(connection.into_owned()));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = connection => {}
                why = expiry.reached() => tracing::debug!(%caller, "closed a connection: {why}"),
            }
        });
    }
}

/// Counts a request as in flight, but only once its body has come, so that a caller who sends a
/// body slowly counts as idle.
async fn track_request(State(permit): State<Permit>, request: Request, next: Next) -> Response {
    if request.version() == Version::HTTP_2 {
        permit.count_as_http2();
    }
    let (head, body) = request.into_parts();
    // Each piece is copied out, because to keep one would keep hyper's whole buffer with it.
    let read = body.into_data_stream().try_fold(Vec::new(), async |mut body, piece| {
        body.extend_from_slice(&piece);
        Ok(body)
    });
    let Ok(body) = read.await else { return StatusCode::PAYLOAD_TOO_LARGE.into_response() };
    let _in_flight = permit.begin_request();
    next.run(Request::from_parts(head, body.into())).await
}

#[cfg(test)]
mod tests {

    use axum::{http::Uri, routing::get};
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_panic_costs_one_request() {
        let handler = async |uri: Uri| assert_eq!(uri, "/fine", "a planted panic");
        let server = HttpServer::new(Router::new().fallback(get(handler)));
        for (path, status) in [("/other", " 500 "), ("/fine", " 200 ")] {
            let (mut ours, theirs) = tokio::io::duplex(1024);
            server.spawn(Accepted {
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
