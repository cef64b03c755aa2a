//! Connections to the app: TCP, TLS and HTTP/2. Nothing of TLS is set up until it is needed.

use std::{
    io::{
        self,
        ErrorKind::{BrokenPipe, ConnectionReset},
    },
    net::SocketAddr,
    path::Path,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper::{Request, Response, body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use model::{
    Cause,
    config::{Address, Tls},
};
use p521::{
    PublicKey,
    ecdh::EphemeralSecret,
    elliptic_curve::{Generate, sec1::ToSec1Point},
};
use runtime::threads::lookup_host;
use rustix::io::Errno;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, NamedGroup, PeerMisbehaved, RootCertStore,
    SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup,
        ring::kx_group::{SECP256R1, SECP384R1, X25519},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::body::Body;

use super::{
    result::{CheckError, ErrorKind},
    secrets,
};

/// Apps and their access logs tell probes from traffic by this prefix.
pub(crate) const USER_AGENT: &str = "kube-probe/1.34";

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Each check makes a new connection, as the kubelet does (`NewWithTLSConfig` in
/// pkg/probe/http/http.go). A pooled one would hide a dead accept loop.
pub(crate) async fn tcp(address: &Address) -> Result<TcpStream, CheckError> {
    connect_to_any(address).await.map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => {
            CheckError::new(Cause::ConnectionRefused, "failed: connection refused")
                .of_kind(ErrorKind::Unanswered)
        }
        Some(Errno::CONNRESET) => CheckError::reset(),
        Some(Errno::TIMEDOUT) => CheckError::timeout("before it could connect"),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => {
            CheckError::ours(error)
        }
        // The pod is at its limit of processes, so there was no thread to look up the host.
        Some(Errno::AGAIN) => CheckError::ours(error),
        // The pod has run out of local ports. The kubelet dials from the node, which has its own.
        Some(Errno::ADDRNOTAVAIL) => CheckError::ours(error),
        _ => CheckError::new(Cause::Unreachable, format!("is unreachable: {error}")),
    })
}

async fn connect_to_any(address: &Address) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for ip in lookup_host(&address.host, address.port).await? {
        connected = connect_to(ip).await;
        if connected.is_ok() {
            break;
        }
    }
    connected
}

async fn connect_to(ip: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(ip).await?;
    // We dial an address of our own pod. If nothing listens there, the kernel may pick that very
    // port for our end and connect the socket to itself. Go's dialer guards against the same
    // (`selfConnect` in net/tcpsock_posix.go).
    if stream
        .local_addr()
        .is_ok_and(|own| own.port() == ip.port() && stream.peer_addr().ok() == Some(own))
    {
        // A reset leaves no TIME_WAIT behind, which would keep the app from binding its port.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(stream)
}

pub(crate) const H2: &[u8] = b"h2";
pub(crate) const HTTP1: &[u8] = b"http/1.1";

pub(crate) async fn tls(
    address: &Address,
    tls: &Tls,
    alpn: &[&[u8]],
) -> Result<TlsStream<TcpStream>, CheckError> {
    let mut config = client_config(tls).await?;
    config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
    config.resumption = Resumption::disabled();
    // As in Go, the name follows the URL's host and not a Host header; an IP address sends none.
    let name = ServerName::try_from(tls.server_name.as_ref().unwrap_or(&address.host).clone())
        .map_err(|error| CheckError::new(Cause::Tls, format!("has no usable TLS name: {error}")))?;
    let tcp = tcp(address).await?;
    // A request follows the handshake's last write at once, and must not wait for its ACK.
    tcp.set_nodelay(true).ok();
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, tcp);
    handshake.await.map_err(|error| CheckError::classify(&error))
}

fn provider() -> Arc<CryptoProvider> {
    let mut provider = runtime::tls_provider();
    // This is Go's order. A client computes a key for its first, and P-384 takes a millisecond.
    provider.kx_groups = vec![X25519, SECP256R1, SECP384R1, &Secp521r1];
    Arc::new(provider)
}

/// A client for plain HTTP. reqwest's own set-up would look for the system's certificates, which our
/// image does not have.
pub(crate) fn plain_reqwest() -> Result<reqwest::ClientBuilder, Error> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let config = builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    Ok(reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none()))
}

async fn client_config(tls: &Tls) -> Result<ClientConfig, CheckError> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(CheckError::ours)?;
    let builder = match &tls.ca_file {
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(path).await?);
            builder.with_root_certificates(roots)
        }
        None => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate)),
    };
    let Some((certificate, key)) = &tls.identity else { return Ok(builder.with_no_client_auth()) };
    // The parser's own error would quote a line of the key.
    let private = PrivateKeyDer::from_pem_slice(&secrets::read(key).await?)
        .map_err(|_| CheckError::ours(format!("{} holds no PEM private key", key.display())))?;
    builder
        .with_client_auth_cert(certificates(certificate).await?, private)
        .map_err(CheckError::ours)
}

async fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CheckError> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(&secrets::read(path).await?).map_while(Result::ok).collect();
    if found.is_empty() {
        return Err(CheckError::ours(format!("{} holds no PEM certificate", path.display())));
    }
    Ok(found)
}

/// The kubelet verifies no certificate (`New` in pkg/probe/http/http.go). The handshake's signature
/// is skipped too: with the certificate unchecked it proves nothing, and checking it would turn
/// away what Go accepts, such as X.509 v1, RSA-1024 and P-521.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![
            SignatureScheme::ECDSA_NISTP256_SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384,
            SignatureScheme::ECDSA_NISTP521_SHA512,
            SignatureScheme::ED25519,
            SignatureScheme::RSA_PSS_SHA256,
            SignatureScheme::RSA_PSS_SHA384,
            SignatureScheme::RSA_PSS_SHA512,
            SignatureScheme::RSA_PKCS1_SHA256,
            SignatureScheme::RSA_PKCS1_SHA384,
            SignatureScheme::RSA_PKCS1_SHA512,
        ]
    }
}

/// Key exchange on P-521, which Go offers and ring lacks. In TLS 1.2 a server with a P-521 key turns
/// away any client that does not offer it.
#[derive(Debug)]
pub(crate) struct Secp521r1;

struct Exchange {
    secret: EphemeralSecret,
    public: Vec<u8>,
}

impl SupportedKxGroup for Secp521r1 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(Exchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer = PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        Ok(self.secret.diffie_hellman(&peer).raw_secret_bytes().as_slice().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

/// The connection closes once the response is dropped.
pub(crate) async fn send_http2(
    stream: Box<dyn Stream>,
    request: Request<Body>,
) -> Result<Response<Incoming>, CheckError> {
    let greeting = Arc::new(OnceLock::new());
    let tapped = Tap { stream, greeting: greeting.clone() };
    let exchange = async {
        let (mut sender, connection) = http2::Builder::new(TokioExecutor::new())
            // The window bounds what an endless answer can make us buffer.
            .initial_stream_window_size(64 * 1024)
            .initial_connection_window_size(64 * 1024)
            .max_header_list_size(1024 * 1024)
            .handshake(TokioIo::new(tapped))
            .await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    };
    exchange.await.map_err(|error| match greeting.get().map(Vec::as_slice) {
        Some([0x15 | 0x16, 0x03, ..]) => CheckError::only_tls(),
        // Any HTTP/2 server begins with a SETTINGS frame.
        None | Some([0, _, _, 0x04, ..]) => CheckError::classify(&error),
        Some(other) => {
            let first_line = other.split(|byte| *byte == b'\n').next().unwrap_or_default();
            CheckError::new(Cause::BadResponse, "does not speak HTTP/2")
                .quoting(&String::from_utf8_lossy(first_line))
        }
    })
}

/// Keeps the first bytes that arrive, to say what the port speaks if it is not HTTP/2.
struct Tap {
    stream: Box<dyn Stream>,
    greeting: Arc<OnceLock<Vec<u8>>>,
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        if !buf.filled().is_empty() {
            self.greeting.get_or_init(|| buf.filled().iter().take(64).copied().collect());
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        match ready!(Pin::new(&mut self.stream).poll_write(cx, buf)) {
            // A server that objects hangs up at once, and its reason is still there to be read.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                Poll::Ready(Ok(buf.len()))
            }
            written => Poll::Ready(written),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
