//! An app that answers as it is told to, byte for byte, and records what it was asked.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use serde::Deserialize;
use serde_json::{Value, json};
use socket2::{Domain, SockRef, Socket, Type};

/// `{host}` and `{port}` stand for the app's own.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Reply {
    status: u16,
    /// Null removes one. Content-Length is otherwise automatic.
    headers: BTreeMap<String, Value>,
    body: String,
    pad: usize,
    /// Sent in place of all the above.
    raw: Option<String>,
    /// What `{fill}` in `raw` stands for: a text, so many times.
    fill: (String, usize),
    delay_ms: u64,
    /// `stall`, `stream` without end, or `reset` instead of answering.
    then: String,
}

#[derive(Default)]
struct Script {
    /// By request target, or `*`.
    routes: BTreeMap<String, Reply>,
    requests: Vec<Vec<String>>,
    /// While set, requests are recorded but their answers wait.
    is_held: bool,
    asked_at: Option<Instant>,
}

/// For this long a sidecar answers with its last result, and does not ask the app.
const REUSE: Duration = Duration::from_millis(100);

pub struct App {
    pub address: SocketAddr,
    socket: Socket,
    script: Arc<Mutex<Script>>,
}

impl App {
    /// Holds a port that refuses connections until [`App::open`].
    pub fn closed_on(address: SocketAddr) -> Self {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        // For an app that restarts on its old port.
        socket.set_reuse_address(address.port() != 0).unwrap();
        socket.bind(&address.into()).unwrap();
        Self {
            address: socket.local_addr().unwrap().as_socket().unwrap(),
            socket,
            script: Arc::default(),
        }
    }

    pub fn closed() -> Self {
        Self::closed_on(([127, 0, 0, 1], 0).into())
    }

    pub fn answering(status: u16, body: &str) -> Self {
        Self::with_routes(&json!({"*": {"status": status, "body": body}}))
    }

    pub fn with_routes(routes: &Value) -> Self {
        Self::closed().serving(routes, None)
    }

    pub fn healthy_on(ip: IpAddr) -> Self {
        Self::closed_on((ip, 0).into()).serving(&json!({"*": {"status": 200}}), None)
    }

    pub fn serving(self, routes: &Value, certificate: Option<&str>) -> Self {
        self.set_routes(routes);
        self.listen(certificate);
        self
    }

    pub fn open(&self, certificate: Option<&str>) {
        self.listen(certificate);
        thread::sleep(REUSE);
    }

    /// After a change, this makes sure that the next probe sees it.
    fn outlast_reuse(&self) {
        let asked_at = self.script.lock().unwrap().asked_at;
        thread::sleep(asked_at.map_or(Duration::ZERO, |at| REUSE.saturating_sub(at.elapsed())));
    }

    fn listen(&self, certificate: Option<&str>) {
        self.socket.listen(1024).unwrap();
        let (listener, script, tls) =
            (self.socket.try_clone().unwrap(), self.script.clone(), certificate.map(tls_config));
        thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                script.lock().unwrap().asked_at = Some(Instant::now());
                let (script, tls) = (script.clone(), tls.clone());
                thread::spawn(move || {
                    let tcp = TcpStream::from(socket);
                    match tls {
                        Some(tls) => converse(
                            StreamOwned::new(ServerConnection::new(tls).unwrap(), &tcp),
                            &tcp,
                            &script,
                        ),
                        None => converse(&tcp, &tcp, &script),
                    }
                });
            }
        });
    }

    /// Stops accepting. Connections that are already open go on.
    pub fn stop_accepting(&self) {
        self.socket.shutdown(std::net::Shutdown::Both).ok();
        self.outlast_reuse();
    }

    pub fn set_routes(&self, routes: &Value) {
        self.script.lock().unwrap().routes = Deserialize::deserialize(routes).unwrap();
        self.outlast_reuse();
    }

    pub fn answer(&self, status: u16, body: &str) {
        self.set_routes(&json!({"*": {"status": status, "body": body}}));
    }

    pub fn hold_answers(&self, is_held: bool) {
        self.script.lock().unwrap().is_held = is_held;
        self.outlast_reuse();
    }

    pub fn requests(&self) -> Vec<Vec<String>> {
        self.script.lock().unwrap().requests.clone()
    }

    pub fn take_requests(&self) -> Vec<Vec<String>> {
        std::mem::take(&mut self.script.lock().unwrap().requests)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.script.lock().unwrap().asked_at = None;
        self.hold_answers(false);
        self.stop_accepting();
    }
}

fn converse(
    mut stream: impl Read + Write,
    tcp: &TcpStream,
    script: &Mutex<Script>,
) -> io::Result<()> {
    let mut reader = BufReader::new(&mut stream);
    let start = reader.fill_buf()?;
    if !["G", "POST ", "PUT "].iter().any(|method| start.starts_with(method.as_bytes())) {
        return stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let request: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length =
        request.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    io::copy(&mut reader.take(length.unwrap_or_default()), &mut io::sink())?;
    let reply = {
        let mut script = script.lock().unwrap();
        let target = request[0].split(' ').nth(1).unwrap_or_default();
        let reply = script.routes.get(target).or(script.routes.get("*")).cloned();
        script.requests.push(request);
        reply.unwrap_or(Reply { status: 404, ..Reply::default() })
    };
    while script.lock().unwrap().is_held {
        thread::sleep(Duration::from_millis(5));
    }
    thread::sleep(Duration::from_millis(reply.delay_ms));
    if reply.then == "reset" {
        return SockRef::from(tcp).set_linger(Some(Duration::ZERO));
    }
    let own = tcp.local_addr()?;
    let text = reply
        .text()
        .replace("{host}", &own.ip().to_string())
        .replace("{port}", &own.port().to_string());
    stream.write_all(text.as_bytes())?;
    stream.flush()?;
    match reply.then.as_str() {
        "stall" => stream.read(&mut [0]).map(drop),
        "stream" => io::copy(&mut io::repeat(b'x').take(1 << 30), &mut stream).map(drop),
        _ => Ok(()),
    }
}

impl Reply {
    fn text(&self) -> String {
        if let Some(raw) = &self.raw {
            return raw.replace("{fill}", &self.fill.0.repeat(self.fill.1));
        }
        let body = format!("{}{}", self.body, "x".repeat(self.pad));
        let mut headers = self.headers.clone();
        headers.entry("Content-Length".into()).or_insert(body.len().into());
        let lines = headers.iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| {
            format!(
                "{name}: {}\r\n",
                value.as_str().map_or_else(|| value.to_string(), String::from)
            )
        });
        format!("HTTP/1.1 {} X\r\n{}\r\n{body}", self.status, lines.collect::<String>())
    }
}

fn tls_config(certificate: &str) -> Arc<ServerConfig> {
    let pem: &[u8] = match certificate {
        "self-signed" => include_bytes!("../fixtures/tls/self-signed.pem"),
        "x509-v1" => include_bytes!("../fixtures/tls/x509-v1.pem"),
        _ => include_bytes!("../fixtures/tls/signed.pem"),
    };
    #[expect(deprecated, reason = "ring is the provider that we ship")]
    let builder = ServerConfig::builder().with_no_client_auth();
    let key = PrivateKeyDer::from_pem_slice(include_bytes!("../fixtures/tls/key.pem")).unwrap();
    let key = builder.crypto_provider().key_provider.load_private_key(key).unwrap();
    let certified = CertifiedKey::new(vec![CertificateDer::from_pem_slice(pem).unwrap()], key);
    Arc::new(builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(certified))))
}
