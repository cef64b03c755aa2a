//! The real sidecar in front of a sample app, with this program as the kubelet.

#![allow(clippy::restriction)]

use std::{
    error::Error,
    process::{ExitCode, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
    time::sleep,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const AS_READYLATCH: &str = "DEMO_AS_READYLATCH";

#[derive(Clone, Copy)]
enum App {
    Booting { percent: u32 },
    Ready,
    Busy,
    Hung,
}

struct Pod {
    app: Arc<Mutex<App>>,
    sidecar: String,
    http: reqwest::Client,
}

fn main() -> Result<ExitCode> {
    // Cargo builds no binary for an example, so with this variable the program is `readylatch`.
    if std::env::var_os(AS_READYLATCH).is_some() {
        return Ok(readylatch::main());
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(demo())?;
    Ok(ExitCode::SUCCESS)
}

fn readylatch(arguments: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(arguments.split(' ')).env_clear().env(AS_READYLATCH, "1").kill_on_drop(true);
    Ok(command)
}

async fn demo() -> Result {
    let app = Arc::new(Mutex::new(App::Booting { percent: 0 }));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let at = listener.local_addr()?;
    tokio::spawn(serve_app(listener, app.clone()));

    let serve = format!(
        "serve --ready http://{at}/ready --live http://{at}/live --timeout 900ms --liveness-failure-threshold 3"
    );
    println!("$ readylatch {serve}");
    let mut sidecar = readylatch(&format!("{serve} --listen 127.0.0.1:0 --log-format json"))?;
    let mut sidecar = sidecar.stderr(Stdio::piped()).spawn()?;
    let mut log = BufReader::new(sidecar.stderr.take().ok_or("the sidecar has no log")?).lines();
    let first_line: Value = serde_json::from_str(&log.next_line().await?.unwrap_or_default())?;
    let address = first_line["address"].as_str().ok_or("the sidecar did not start")?;

    // reqwest wants a TLS set-up even for plain HTTP.
    #[expect(deprecated, reason = "ring is the provider that we ship")]
    rustls::crypto::ring::default_provider().install_default().ok();
    // Only the kubelet's probes count towards a restart, and the sidecar knows them by this name.
    let http = reqwest::Client::builder()
        .user_agent("kube-probe/1.34")
        .no_proxy()
        .tls_certs_only([])
        .build()?;
    Pod { app, sidecar: address.into(), http }.live_its_life().await?;

    println!("\nWhat the person on call sees afterwards:\n\n$ readylatch status");
    readylatch(&format!("status --addr {address}"))?.status().await?;
    Ok(())
}

impl Pod {
    async fn live_its_life(&self) -> Result {
        println!("\n1. Slow boot. The app fails every check, so a native probe would kill it.");
        self.boot().await?;
        println!("\n2. Ready. The latch is set, and from now on liveness is enforced.");
        self.probe(App::Ready).await?;
        println!("\n3. Busy. It leaves its Service, and is not restarted.");
        self.probe(App::Busy).await?;
        println!("\n4. Hung. Liveness fails, and says why.");
        let mut failures = 0;
        for _ in 0..3 {
            failures += u32::from(!self.probe(App::Hung).await?);
        }
        println!("\n5. Restart, after {failures} failures. The second boot is protected too.");
        self.boot().await?;
        println!("\n6. Ready again.");
        self.probe(App::Ready).await.map(drop)
    }

    async fn boot(&self) -> Result {
        self.call("/poststart").await?;
        for percent in [15, 42, 80] {
            self.probe(App::Booting { percent }).await?;
        }
        Ok(())
    }

    /// One period of the kubelet's probes. Says whether liveness passed.
    async fn probe(&self, state: App) -> Result<bool> {
        *self.app.lock().unwrap() = state;
        sleep(Duration::from_millis(600)).await;
        self.call("/readyz").await?;
        self.call("/livez").await
    }

    async fn call(&self, route: &str) -> Result<bool> {
        let response = self.http.get(format!("http://{}{route}", self.sidecar)).send().await?;
        let code = response.status();
        let body: Value = serde_json::from_slice(&response.bytes().await?)?;
        let [status, message] = ["status", "message"].map(|key| body[key].as_str().unwrap_or(""));
        println!("   {route:<10} {} {status:<4}  {message}", code.as_u16());
        Ok(code.is_success())
    }
}

async fn serve_app(listener: TcpListener, app: Arc<Mutex<App>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let state = *app.lock().unwrap();
        tokio::spawn(answer(stream, state));
    }
}

async fn answer(mut stream: TcpStream, state: App) -> std::io::Result<()> {
    let mut request = Vec::with_capacity(1024);
    stream.read_buf(&mut request).await?;
    let (status, body) = match state {
        App::Booting { percent } => (503, format!("rebuilding index, {percent}%")),
        App::Busy if request.starts_with(b"GET /ready") => (503, "the queue is full".into()),
        App::Ready | App::Busy => (200, "ok".into()),
        App::Hung => return stream.read_to_end(&mut request).await.map(drop),
    };
    stream.write_all(format!("HTTP/1.0 {status} \r\n\r\n{body}").as_bytes()).await
}
