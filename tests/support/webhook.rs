//! The real webhook and controller on loopback, and a caller that checks the webhook's certificate as the API server does.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{
    eventually,
    http::{self, Answer},
    process::{Running, readylatch},
};

pub struct Webhook {
    pub address: SocketAddr,
    pub health: SocketAddr,
    pub process: Running,
    /// With `tls.crt`, `tls.key` and `log`.
    pub folder: TempDir,
    pub client: Arc<ClientConfig>,
}

/// Writes a new certificate and its key, and returns a client that trusts only that one.
pub fn write_certificate(folder: &Path) -> Arc<ClientConfig> {
    let made = rcgen::generate_simple_self_signed(["readylatch.test".into()]).unwrap();
    std::fs::write(folder.join("tls.key"), made.signing_key.serialize_pem()).unwrap();
    std::fs::write(folder.join("tls.crt"), made.cert.pem()).unwrap();
    client_trusting(&made.cert.pem())
}

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring is the provider that we ship")]
    let mut provider = rustls::crypto::ring::default_provider();
    // Of those that the webhook has, the API server offers this one first.
    provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    provider.into()
}

pub fn client_trusting(pem: &str) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    builder.unwrap().with_root_certificates(roots).with_no_client_auth().into()
}

pub fn connect(
    address: SocketAddr,
    name: &str,
    client: &Arc<ClientConfig>,
) -> io::Result<impl Read + Write + use<>> {
    let connection =
        ClientConnection::new(client.clone(), name.to_owned().try_into().unwrap()).unwrap();
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    Ok(StreamOwned::new(connection, socket))
}

pub fn review(pod: &Value) -> String {
    let request = json!({"uid": "a1", "operation": "CREATE", "namespace": "shop", "object": pod});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
}

/// Waits for the line of the log that has the addresses.
fn start<const N: usize>(
    command: &mut Command,
    log: &Path,
    pattern: &str,
) -> (Running, [SocketAddr; N]) {
    let process = Running::start(command.stderr(std::fs::File::create(log).unwrap()));
    let (pattern, mut addresses) = (regex_lite::Regex::new(pattern).unwrap(), None);
    eventually("it listens", || {
        let text = std::fs::read_to_string(log).unwrap();
        addresses =
            pattern.captures(&text).map(|found| found.extract().1.map(|it| it.parse().unwrap()));
        addresses.is_some()
    });
    (process, addresses.unwrap())
}

pub fn kubeconfig_of(server: &str) -> NamedTempFile {
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
    });
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

pub fn kubeconfig_of_a_closed_port() -> NamedTempFile {
    kubeconfig_of("http://127.0.0.1:1")
}

/// The stand-in answers one request on each connection, and the client has to be told.
pub fn api_answer(body: &Value) -> Value {
    json!({"status": 200, "headers": {"Connection": "close"}, "body": format!("{body}\n"), "delay_ms": 100})
}

/// The routes of an API server that has these objects and no events, and whose watches bring nothing.
pub fn listing(pods: &[Value], reports: &[Value]) -> Value {
    let list = |items: &[Value]| {
        api_answer(&json!({"metadata": {"resourceVersion": "1"}, "items": items}))
    };
    json!({
        "/apis/readylatch.internal/v1/probereports?&limit=10": list(reports),
        "/api/v1/pods?&limit=100": list(pods),
        "/api/v1/events?&limit=100": list(&[]),
        "*": {"status": 200, "headers": {"Connection": "close"}, "delay_ms": 500},
    })
}

pub struct Controller {
    pub health: SocketAddr,
    _process: Running,
    _log: NamedTempFile,
}

impl Controller {
    pub fn start(kubeconfig: &Path) -> Self {
        let (mut command, _log) =
            (readylatch("controller --health-listen 127.0.0.1:0"), NamedTempFile::new().unwrap());
        let (_process, [health]) =
            start(command.env("KUBECONFIG", kubeconfig), _log.path(), r#""health":"([^"]+)""#);
        Self { health, _process, _log }
    }

    pub fn get(&self, route: &str) -> Answer {
        http::request(self.health, &format!("GET {route}"), "").unwrap()
    }
}

impl Webhook {
    pub fn start(flags: &str) -> Self {
        Self::start_with(flags, None)
    }

    pub fn start_with(flags: &str, kubeconfig: Option<&Path>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (client, log) = (write_certificate(folder.path()), folder.path().join("log"));
        let mut command = readylatch(&format!(
            "webhook --tls-cert tls.crt --tls-key tls.key --listen 127.0.0.1:0 --health-listen 127.0.0.1:0 {flags}"
        ));
        command.current_dir(&folder).envs(kubeconfig.map(|path| ("KUBECONFIG", path)));
        let (process, [address, health]) =
            start(&mut command, &log, r"address=(\S+) health=(\S+) ");
        Self { address, health, process, folder, client }
    }

    pub fn connect(&self) -> io::Result<impl Read + Write + use<>> {
        connect(self.address, "readylatch.test", &self.client)
    }

    pub fn mutate(&self, body: &str) -> io::Result<Answer> {
        let mut stream = self.connect()?;
        stream.write_all(format!("{}{body}", head(body.len())).as_bytes())?;
        http::read_answer(stream)
    }

    pub fn get(&self, route: &str) -> Answer {
        http::request(self.health, &format!("GET {route}"), "").unwrap()
    }
}

pub fn head(length: usize) -> String {
    format!(
        "POST /mutate?timeout=5s HTTP/1.1\r\nHost: readylatch.test\r\nContent-Length: {length}\r\n\r\n"
    )
}
