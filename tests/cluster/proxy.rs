//! Calls the API server through `kubectl proxy`. The tests look at their pods every second, and to
//! start kubectl each time would take more CPU than the whole node does.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::support::{
    http::{self, Answer},
    process::Running,
};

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

    pub fn call(&self, method: &str, path: &str, json: &str) -> Answer {
        let mut stream = TcpStream::connect(self.address).unwrap();
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let headers = format!("Content-Type: application/{kind}\r\nContent-Length: {}", json.len());
        // In HTTP/1.0 the answer does not come in chunks.
        let request =
            format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\n{headers}\r\n\r\n{json}");
        stream.write_all(request.as_bytes()).unwrap();
        http::read_answer(stream).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        let answer = self.call("GET", path, "");
        assert_eq!(answer.code, 200, "{path}: {}", answer.body);
        answer
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) {
        let path = format!("{path}?fieldValidation=Strict");
        let answer = self.call("POST", &path, &object.to_string());
        assert_eq!(answer.code, 201, "{path}: {}", answer.body);
    }
}
