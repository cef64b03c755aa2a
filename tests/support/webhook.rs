//! The real webhook on loopback, and a caller that checks its certificate as the API server does.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use tempfile::TempDir;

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
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(made.cert.pem().as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "ring is the provider that we ship")]
    let mut provider = rustls::crypto::ring::default_provider();
    // Of those that the webhook has, the API server offers this one first.
    provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    builder.unwrap().with_root_certificates(roots).with_no_client_auth().into()
}

pub fn review(pod: &Value) -> String {
    let request = json!({"uid": "a1", "operation": "CREATE", "namespace": "shop", "object": pod});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
}

impl Webhook {
    pub fn start(flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (client, log) = (write_certificate(folder.path()), folder.path().join("log"));
        let mut command = readylatch(&format!(
            "webhook --tls-cert tls.crt --tls-key tls.key --listen 127.0.0.1:0 --health-listen 127.0.0.1:0 {flags}"
        ));
        let process = Running::start(
            command.current_dir(&folder).stderr(std::fs::File::create(&log).unwrap()),
        );
        let (pattern, mut addresses) =
            (regex_lite::Regex::new(r"address=(\S+) health=(\S+) ").unwrap(), None);
        eventually("the webhook listens", || {
            let text = std::fs::read_to_string(&log).unwrap();
            addresses =
                pattern.captures(&text).map(|found| [1, 2].map(|n| found[n].parse().unwrap()));
            addresses.is_some()
        });
        let [address, health] = addresses.unwrap();
        Self { address, health, process, folder, client }
    }

    pub fn connect(&self) -> io::Result<impl Read + Write + use<>> {
        let connection =
            ClientConnection::new(self.client.clone(), "readylatch.test".try_into().unwrap())
                .unwrap();
        let socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        Ok(StreamOwned::new(connection, socket))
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
