//! Calls to the sidecar, on a plain blocking socket.
//!
//! The hooks and `probe` run in the app's container, whose seccomp profile may deny the calls that an
//! event loop needs. And its CPU limit may stop us for longer than a timeout, after which a timer would
//! fire although the answer has come. A blocking read takes whatever has arrived first.

use std::{
    fmt,
    io::{self, Read, Write},
    net::ToSocketAddrs,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use model::{Ack, Refusal, Sender, SidecarStatus, routes, text};
use runtime::sockets;
use serde::de::DeserializeOwned;
use socket2::{SockAddr, Socket, Type};
use url::form_urlencoded;

use crate::state::Folder;

/// For the commands that a person runs.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// One container's gate in one sidecar.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub place: Place,
    /// May be left out when the sidecar has one gate.
    pub container: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Place {
    /// The socket in this state folder.
    Folder(Folder),
    /// `HOST:PORT`.
    Address(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The sidecar is down, frozen or somewhere else.
    #[error("the sidecar does not answer at {place}: {why}")]
    NoAnswer { place: String, why: String },
    #[error("{place} answered {status}, but not as readylatch does")]
    NotASidecar { place: String, status: u16 },
    #[error("the sidecar refused: {}", text::one_line(&.0.message, 4096))]
    Refused(Refusal),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.socket().display().fmt(f),
            Self::Address(address) => f.write_str(address),
        }
    }
}

/// Room for the status of a sidecar with a thousand containers.
const MAX_ANSWER_BYTES: usize = 32 << 20;
/// To the kernel, a timeout of zero means none at all.
const MIN_TIMEOUT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct ControlCall<'a> {
    pub route: &'a str,
    pub query: &'a [(&'a str, &'a str)],
    pub token: Option<&'a str>,
    /// With a body, even an empty one, the call is a POST.
    pub body: Option<&'a [u8]>,
    /// Open files to pass, which only the control socket can carry.
    pub files: &'a [BorrowedFd<'a>],
    /// How long the sidecar has to answer, from when it has been asked.
    pub timeout: Duration,
}

impl Endpoint {
    pub(crate) fn folder(&self) -> Option<&Folder> {
        match &self.place {
            Place::Folder(folder) => Some(folder),
            Place::Address(_) => None,
        }
    }

    /// The name that was given, or else that of the only container in the state folder.
    pub(crate) fn container_name(&self) -> Option<String> {
        self.container.clone().or_else(|| self.folder()?.only_container())
    }

    pub(super) fn down(&self, why: impl fmt::Display) -> CallError {
        CallError::NoAnswer { place: self.place.to_string(), why: why.to_string() }
    }

    pub(crate) fn status(&self) -> Result<SidecarStatus, CallError> {
        self.call(&ControlCall {
            route: routes::STATUS,
            timeout: CALL_TIMEOUT,
            ..ControlCall::default()
        })
    }

    /// Calls `/pause`, `/drain` or `/resume`.
    pub(crate) fn control(&self, route: &str, query: &[(&str, &str)]) -> Result<Ack, CallError> {
        self.call(&ControlCall {
            route,
            query,
            body: Some(&[]),
            timeout: CALL_TIMEOUT,
            ..ControlCall::default()
        })
    }

    /// A standby has the sidecar's port, but fails this.
    pub(crate) fn ping(&self, timeout: Duration) -> Result<(), CallError> {
        match self.exchange(&ControlCall { route: routes::PING, timeout, ..ControlCall::default() })
        {
            Ok((200, _)) => Ok(()),
            Ok((status, _)) => Err(self.down(format!("/ping is answered with {status}"))),
            Err(error) => Err(self.down(error)),
        }
    }

    pub(super) fn call<T: DeserializeOwned>(&self, call: &ControlCall) -> Result<T, CallError> {
        let (status, body) = self.exchange(call).map_err(|error| self.down(error))?;
        serde_json::from_slice(&body).map_err(|_| match serde_json::from_slice(&body) {
            Ok(refusal) => CallError::Refused(refusal),
            Err(_) => CallError::NotASidecar { place: self.place.to_string(), status },
        })
    }

    /// In HTTP/1.0 a body ends with the connection, so there is no framing to read.
    fn exchange(&self, call: &ControlCall) -> io::Result<(u16, Vec<u8>)> {
        let mut socket = self.connect(call.timeout)?;
        let request = self.request(call);
        // Where seccomp denies passing files, the call still goes without them.
        let sent =
            (!call.files.is_empty()).then(|| sockets::send_files(&socket, &request, call.files));
        let sent = sent.and_then(Result::ok).unwrap_or_default();
        socket.write_all(request.get(sent..).unwrap_or_default())?;
        let mut answer = read_to_end(&mut socket, Instant::now() + call.timeout)?;
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        match (head.parse(&answer), head.code) {
            (Ok(httparse::Status::Complete(length)), Some(status)) => {
                Ok((status, answer.split_off(length)))
            }
            _ => Err(io::Error::other("the connection closed without an answer")),
        }
    }

    fn connect(&self, timeout: Duration) -> io::Result<Socket> {
        let addresses = match &self.place {
            Place::Folder(folder) => vec![SockAddr::unix(folder.socket())?],
            Place::Address(address) => address.to_socket_addrs()?.map(SockAddr::from).collect(),
        };
        let connect_to = |address: &SockAddr| {
            let socket = Socket::new(address.domain(), Type::STREAM, None)?;
            // Linux applies this to `connect` too.
            socket.set_write_timeout(Some(timeout.max(MIN_TIMEOUT)))?;
            socket.connect(address).map(|()| socket)
        };
        let none = Err(io::ErrorKind::NotFound.into());
        addresses.iter().fold(none, |connected, address| connected.or_else(|_| connect_to(address)))
    }

    fn request(&self, call: &ControlCall) -> Vec<u8> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(self.container.iter().map(|name| ("container", name)))
            .extend_pairs(call.query)
            .finish();
        let (method, body) = call.body.map_or(("GET", &[][..]), |body| ("POST", body));
        let token = call.token.and_then(|token| token.trim().lines().next());
        let authorization = token.map(|token| format!("Authorization: Bearer {token}\r\n"));
        let host = if let Place::Address(address) = &self.place { address } else { "readylatch" };
        let (route, length) = (call.route, body.len());
        let (agent, authorization) = (Sender::OUR_AGENT, authorization.unwrap_or_default());
        let headers = format!("Host: {host}\r\nUser-Agent: {agent}\r\n{authorization}");
        let head = format!(
            "{method} {route}?{query} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n"
        );
        [head.as_bytes(), body].concat()
    }
}

fn read_to_end(socket: &mut Socket, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut answer, mut chunk) = (Vec::new(), [0; 4096]);
    while answer.len() < MAX_ANSWER_BYTES {
        let left = deadline.saturating_duration_since(Instant::now());
        socket.set_read_timeout(Some(left.max(MIN_TIMEOUT)))?;
        match socket.read(&mut chunk) {
            Ok(0) => break,
            Ok(count) => answer.extend(chunk.iter().take(count)),
            Err(error) => match error.kind() {
                // A read with a timeout is interrupted even by a stop and a continue.
                io::ErrorKind::Interrupted => {}
                io::ErrorKind::WouldBlock => return Err(io::ErrorKind::TimedOut.into()),
                // A refusal is sent before our body is read, and Linux then resets the connection.
                io::ErrorKind::ConnectionReset if !answer.is_empty() => break,
                _ => return Err(error),
            },
        }
    }
    Ok(answer)
}
