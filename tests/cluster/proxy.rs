//! Reads from the API server through `kubectl proxy`. The tests look at their pods every second, and to
//! start kubectl each time would take more CPU than the whole node does.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::support::{http, process::Running};

pub struct Proxy {
    address: SocketAddr,
    _process: Running,
}

pub fn context_flag() -> String {
    let context = std::env::var("TEST_CONTEXT").expect("start these with tests/cluster/run");
    format!("--context={context}")
}

impl Proxy {
    pub fn start() -> Self {
        let mut kubectl = Command::new("kubectl");
        kubectl.arg(context_flag()).args(["proxy", "--port=0"]).stdout(Stdio::piped());
        let (mut process, mut line) = (Running::start(&mut kubectl), String::new());
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.trim().trim_start_matches("Starting to serve on ").parse().unwrap();
        Self { address, _process: process }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let mut stream = TcpStream::connect(self.address).unwrap();
        // In HTTP/1.0 the answer does not come in chunks.
        write!(stream, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
        let answer = http::read_answer(stream).unwrap();
        assert_eq!(answer.code, 200, "{path}: {}", answer.body);
        answer.json()
    }
}
