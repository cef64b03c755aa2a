//! Runs `kubectl`, within a time limit, and tells its ways of failing apart.

use std::{io, process::Stdio, time::Duration};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

use crate::api::{duration, text};

/// For what a pod prints. The dumps of one container take 3 MiB at most.
const MAX_POD_OUTPUT: u64 = 32 << 20;
/// What `kubectl exec` adds to standard error when the command has run and failed.
const EXIT_NOTICE: &str = "command terminated with exit code ";

pub struct Kubectl {
    /// Those that every call gets, such as `--context`.
    pub flags: Vec<String>,
    /// For each call.
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum KubectlError {
    #[error("kubectl is not on PATH")]
    Missing,
    #[error("can't run kubectl: {0}")]
    Io(#[from] io::Error),
    #[error("no answer within {}", duration::rough(*.0))]
    TimedOut(Duration),
    #[error("the answer is longer than {} MiB", MAX_POD_OUTPUT >> 20)]
    TooLong,
    #[error("the answer can't be read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("not allowed: {0}")]
    Forbidden(String),
    #[error("{0}")]
    Failed(String),
    /// The command in the pod has run, and this is what it said.
    #[error("{message}")]
    Exited { code: i32, message: String },
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Kubectl {
    /// Runs a command that prints JSON, such as `get`.
    pub async fn json<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<T, KubectlError> {
        let output = self.run(&[arguments, &["--output=json"]].concat(), u64::MAX).await?;
        Ok(serde_json::from_str(&output.stdout)?)
    }

    pub async fn exec(&self, arguments: &[&str]) -> Result<Output, KubectlError> {
        self.run(&[&["exec"], arguments].concat(), MAX_POD_OUTPUT).await
    }

    /// The user's name, as the API server knows it. Before Kubernetes 1.28 it can't be asked, and
    /// the name of the kubeconfig's entry has to do.
    pub async fn user(&self) -> Option<String> {
        let ask = async |arguments: &[&str], pointer: &str| {
            let answer: Value = self.json(arguments).await.ok()?;
            text::quote(answer.pointer(pointer)?.as_str()?)
        };
        match ask(&["auth", "whoami"], "/status/userInfo/username").await {
            None => ask(&["config", "view", "--minify"], "/contexts/0/context/user").await,
            name => name,
        }
    }

    async fn run(&self, arguments: &[&str], max_bytes: u64) -> Result<Output, KubectlError> {
        let mut command = Command::new("kubectl");
        command.args(&self.flags).args(arguments).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => KubectlError::Missing,
            _ => error.into(),
        })?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let finished = async {
            tokio::try_join!(read(stdout, max_bytes), read(stderr, max_bytes), async {
                Ok(child.wait().await?)
            })
        };
        let finished = tokio::time::timeout(self.timeout, finished).await;
        let (stdout, stderr, status) = finished.or(Err(KubectlError::TimedOut(self.timeout)))??;
        if status.success() { Ok(Output { stdout, stderr }) } else { Err(failure(&stderr)) }
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, max: u64) -> Result<String, KubectlError> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(max.saturating_add(1)).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 > max {
        return Err(KubectlError::TooLong);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// kubectl's error comes after its warnings and its log, and may go on for several lines. What a
/// command in the pod has said is the one line before kubectl's notice.
fn failure(stderr: &str) -> KubectlError {
    let lines = Vec::from_iter(stderr.lines().filter(|line| !line.trim().is_empty()));
    let message = |text: &str| {
        let prefixes = ["readylatch: ", "error: ", "Error from server (Forbidden): "];
        let rest = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix));
        text::one_line(rest.unwrap_or(text), 1000)
    };
    if let [.., said, notice] = lines.as_slice()
        && let Some(code) = notice.strip_prefix(EXIT_NOTICE).and_then(|code| code.parse().ok())
    {
        return KubectlError::Exited { code, message: message(said) };
    }
    let begins_error =
        |line: &&str| ["error", "Error", "Unable to"].iter().any(|it| line.starts_with(it));
    let first = lines.iter().rposition(begins_error).unwrap_or(lines.len().saturating_sub(1));
    match lines.get(first..).unwrap_or_default().join(" ").as_str() {
        "" => KubectlError::Failed("kubectl failed, and did not say why".into()),
        error if error.contains("(Forbidden)") || error.contains(" is forbidden: ") => {
            KubectlError::Forbidden(message(error))
        }
        error => KubectlError::Failed(message(error)),
    }
}
