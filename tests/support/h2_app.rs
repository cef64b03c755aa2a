//! An app that speaks HTTP/2 without TLS: gRPC health, and 200 for any other path.

use std::net::{SocketAddr, TcpListener};

use axum::{Router, extract::Request, routing::get};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tonic_health::ServingStatus;

/// The server as a whole is serving, and the service `db` is not.
pub fn start(address: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind(address).unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        super::block_on(async {
            let (reporter, health) = tonic_health::server::health_reporter();
            reporter.set_service_status("db", ServingStatus::NotServing).await;
            let echo =
                get(async |request: Request| format!("{:?} {}", request.version(), request.uri()));
            let router =
                Router::new().route_service("/grpc.health.v1.Health/Check", health).fallback(echo);
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(builder.serve_connection(
                    TokioIo::new(stream),
                    TowerToHyperService::new(router.clone()),
                ));
            }
        });
    });
    address
}
