//! Runs `kubectl`, within a time limit, and tells its ways of failing apart.

use std::{
    env,
    io::{self, BufRead, BufReader},
    process::Stdio,
    time::Duration,
};

use model::{duration, text};
use runtime::{terminal, threads};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::{Child, Command},
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

/// Each `exec` is a kubectl process here, and a stream through the API server.
pub(crate) const CALLS_AT_ONCE: usize = 16;
/// For what a pod prints. The dumps of one container take 3 MiB at most.
const MAX_POD_OUTPUT: u64 = 32 << 20;
/// What `kubectl exec` adds to standard error when the command has run and failed.
const EXIT_NOTICE: &str = "command terminated with exit code ";
/// kubectl exits just after it has printed an error. If it runs on for this long, it has asked for something.
const PROMPT_DELAY: Duration = Duration::from_millis(300);
/// How long a person gets to log in.
const LOGIN_TIME: Duration = Duration::from_secs(900);

pub struct Kubectl {
    /// Those that every call gets, such as `--context`.
    flags: Vec<String>,
    /// For each call.
    pub timeout: Duration,
    execs: Semaphore,
}

#[derive(Debug, thiserror::Error)]
pub enum KubectlError {
    #[error("kubectl is not on PATH, or is not where KUBECTL_PATH says")]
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
    NotFound(String),
    #[error("the pod has ended")]
    PodEnded,
    #[error("{0}")]
    Failed(String),
    /// The command in the pod has run, and this is what it said.
    #[error("{message}")]
    Exited { code: i32, message: String },
}

impl Kubectl {
    pub fn new(flags: Vec<String>, timeout: Duration) -> Self {
        Self { flags, timeout, execs: Semaphore::new(CALLS_AT_ONCE) }
    }

    pub fn has_flags(&self) -> bool {
        !self.flags.is_empty()
    }

    /// How a command that we print has to begin, to reach the same cluster. A token is never shown, and whoever
    /// looks as another user will hardly want to make changes as that user.
    pub fn words_to_paste(&self) -> Vec<String> {
        let is_left_out =
            |flag: &str| ["--token=", "--as", "--v="].iter().any(|it| flag.starts_with(it));
        let flags = self.flags.iter().filter(|flag| !is_left_out(flag)).cloned();
        ["kubectl".into()].into_iter().chain(flags).collect()
    }

    /// Runs a command that prints JSON, such as `get`. Such a call always comes first, so this is
    /// where the user may have to log in. A list of pods can be hundreds of megabytes, and is parsed
    /// as it comes. kubectl prints nothing until it has the whole answer, so the timeout ends there.
    pub async fn json<T>(&self, arguments: &[&str]) -> Result<T, KubectlError>
    where
        T: DeserializeOwned + Send + 'static,
    {
        self.read_json(&[arguments, &["--output=json"]].concat()).await
    }

    /// The API server's own answer for this path. kubectl does not parse it, which for a long list
    /// saves most of its time and memory.
    pub async fn raw<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
    ) -> Result<T, KubectlError> {
        self.read_json(&["get", "--raw", path]).await
    }

    async fn read_json<T>(&self, arguments: &[&str]) -> Result<T, KubectlError>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let (reader, writer) = io::pipe()?;
        let mut child = self.spawn(arguments, [Stdio::inherit(), writer.into(), Stdio::piped()])?;
        let no_thread = || io::Error::other("no thread could read its output");
        let mut stderr = child.stderr.take().ok_or_else(no_thread)?;
        let (mut reader, mut said) = (BufReader::new(reader), Vec::new());
        let has_begun = threads::unblock(move || reader.fill_buf().map(drop).map(|()| reader));
        let mut reader = tokio::select! {
            reader = has_begun => reader.ok_or_else(no_thread)??,
            timed_out = self.relay_prompts(&mut stderr, &mut said) => return Err(timed_out),
        };
        let parse = threads::unblock(move || {
            let parsed = serde_json::from_reader(&mut reader);
            io::copy(&mut reader, &mut io::sink()).map(|_| parsed)
        });
        let parsed = parse.await.ok_or_else(no_thread)??;
        let status = timeout(self.timeout, child.wait()).await;
        let status = status.or(Err(KubectlError::TimedOut(self.timeout)))??;
        // A browser that a login plugin has opened may still hold the pipe.
        timeout(PROMPT_DELAY, stderr.read_to_end(&mut said)).await.ok();
        let said = self.without_log(&String::from_utf8_lossy(&said));
        if status.success() { Ok(parsed?) } else { Err(failure(&said)) }
    }

    /// With `-v`, shows kubectl's log and gives the rest of its standard error.
    fn without_log(&self, stderr: &str) -> String {
        if !self.flags.iter().any(|flag| flag.starts_with("--v=")) {
            return stderr.into();
        }
        // klog indents the further lines of an entry with a tab.
        let is_logged = |line: &&str| is_log(line) || line.starts_with('\t');
        let (log, rest): (String, String) = stderr.split_inclusive('\n').partition(is_logged);
        terminal::prompt(&log);
        rest
    }

    /// Collects standard error in `said`, and returns only when the call has timed out.
    async fn relay_prompts(
        &self,
        stderr: &mut (impl AsyncRead + Unpin),
        said: &mut Vec<u8>,
    ) -> KubectlError {
        let (started, mut limit, mut seen) = (Instant::now(), self.timeout, 0);
        while started.elapsed() < limit {
            match timeout(PROMPT_DELAY, stderr.read_buf(said)).await {
                Ok(Ok(1..)) => {}
                Ok(_) => sleep(PROMPT_DELAY).await,
                Err(_) => {
                    let new = String::from_utf8_lossy(said.get(seen..).unwrap_or_default());
                    let prompt =
                        String::from_iter(new.split_inclusive('\n').filter(|it| !is_log(it)));
                    if !prompt.trim().is_empty() {
                        terminal::prompt(&prompt);
                        limit = limit.max(LOGIN_TIME);
                    }
                    seen = said.len();
                }
            }
        }
        KubectlError::TimedOut(limit)
    }

    /// Returns what the command has printed.
    pub async fn exec(&self, arguments: &[&str]) -> Result<String, KubectlError> {
        let _turn = self.execs.acquire().await;
        let mut child = self.spawn(
            &[&["exec"], arguments].concat(),
            [Stdio::null(), Stdio::piped(), Stdio::piped()],
        )?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let finished = async {
            tokio::try_join!(read(stdout), read(stderr), async { Ok(child.wait().await?) })
        };
        let finished = timeout(self.timeout, finished).await;
        let (stdout, stderr, status) = finished.or(Err(KubectlError::TimedOut(self.timeout)))??;
        let stderr = self.without_log(&stderr);
        if status.success() { Ok(stdout) } else { Err(failure(&stderr)) }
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

    pub(super) fn spawn(
        &self,
        arguments: &[&str],
        [stdin, stdout, stderr]: [Stdio; 3],
    ) -> Result<Child, KubectlError> {
        // kubectl tells its plugins where it is.
        let program = env::var_os("KUBECTL_PATH").filter(|path| !path.is_empty());
        let mut command = Command::new(program.unwrap_or("kubectl".into()));
        command.args(&self.flags).args(arguments).kill_on_drop(true);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => KubectlError::Missing,
            _ => error.into(),
        })
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> Result<String, KubectlError> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_POD_OUTPUT + 1).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 > MAX_POD_OUTPUT {
        return Err(KubectlError::TooLong);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A warning of the API server's, or a line of klog, which begins like `E0102 `.
fn is_log(line: &str) -> bool {
    let date = line.strip_prefix(['I', 'W', 'E']).and_then(|rest| rest.get(..4));
    line.starts_with("Warning: ") || date.is_some_and(|date| date.parse::<u16>().is_ok())
}

/// kubectl's error comes after its warnings and its log, and may go on for several lines. What a
/// command in the pod has said is the one line before kubectl's notice.
fn failure(stderr: &str) -> KubectlError {
    let lines = Vec::from_iter(stderr.lines().filter(|line| !line.trim().is_empty()));
    let message = |text: &str| {
        let prefixes = [terminal::PREFIX, "error: ", "Error from server (Forbidden): "];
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
        error if error.contains("(NotFound)") || error.contains("have a resource type") => {
            KubectlError::NotFound(message(error))
        }
        error if error.contains(" in a completed pod") => KubectlError::PodEnded,
        error => KubectlError::Failed(message(error)),
    }
}
