//! One request on one new connection, as the kubelet makes them.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use serde_json::Value;

pub const AS_KUBELET: &str = "User-Agent: kube-probe/1.34\r\n";

#[derive(Debug)]
pub struct Answer {
    pub code: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

pub fn request(address: SocketAddr, method_and_target: &str, headers: &str) -> io::Result<Answer> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    request_on(stream, method_and_target, headers)
}

pub fn request_on(
    mut stream: impl Read + Write,
    method_and_target: &str,
    headers: &str,
) -> io::Result<Answer> {
    stream.write_all(
        format!("{method_and_target} HTTP/1.1\r\nHost: test\r\n{headers}Connection: close\r\n\r\n")
            .as_bytes(),
    )?;
    read_answer(stream)
}

pub fn read_answer(mut stream: impl Read) -> io::Result<Answer> {
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let (head, body) = text.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Answer { code: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() })
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Such as `200 pass` or `502 fail connection_refused`.
    pub fn verdict(&self) -> String {
        let json = self.json();
        let words = ["status", "cause", "error"].into_iter().filter_map(|key| json[key].as_str());
        format!("{} {}", self.code, words.collect::<Vec<_>>().join(" "))
    }

    pub fn message(&self) -> String {
        self.json()["message"].as_str().unwrap().into()
    }
}
