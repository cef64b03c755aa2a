//! A port of the webhook or the controller, and the routes for health and metrics that both have.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use futures_util::{FutureExt, TryFutureExt};
use model::{config::Listen, routes};
use runtime::{
    server::{Handshake, HttpServer, Incoming, Mode, Stream},
    sockets::bind_port,
    terminal::CliError,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub(crate) trait Health: Send + Sync + 'static {
    /// The error says why it is not ready.
    fn check_ready(&self) -> Result<(), String>;

    fn render_metrics(&self) -> prometheus::Result<String>;
}

pub(crate) fn health_routes(of: Arc<dyn Health>) -> Router {
    let health = of.clone();
    let readyz = async move || match health.check_ready() {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    let metrics = async move || {
        let text = of.render_metrics().or(Err(StatusCode::INTERNAL_SERVER_ERROR));
        text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
    };
    let live = Router::new().route(routes::LIVEZ, get("ok\n"));
    live.route(routes::READYZ, get(readyz)).route(routes::METRICS, get(metrics))
}

pub(crate) struct Server {
    pub address: SocketAddr,
    port: TcpListener,
    http: HttpServer,
}

impl Server {
    pub(crate) fn bind(
        listen: Listen,
        routes: Router,
        tls: Option<TlsAcceptor>,
    ) -> Result<Self, CliError> {
        let port = bind_port(listen).map_err(CliError::cannot_start)?;
        let address = port.local_addr().map_err(CliError::cannot_start)?;
        let port = TcpListener::from_std(port).map_err(CliError::cannot_start)?;
        let handshake = tls.map(|tls| -> Handshake {
            Arc::new(move |stream| tls.accept(stream).map_ok(|it| Box::new(it) as Stream).boxed())
        });
        Ok(Self { address, port, http: HttpServer::new(routes, Mode::OneCall(handshake)) })
    }

    /// Serves until `work` has ended, and then lets the calls in flight finish.
    pub(crate) async fn serve_during(self, work: impl Future<Output = ()>) {
        tokio::select! {
            () = work => {}
            never = self.http.accept(Incoming::on_port(self.port), || {}) => match never {},
        }
        self.http.shutdown().await;
    }
}
