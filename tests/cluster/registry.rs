//! A registry on the node's loopback, which sends the head of a manifest and never its body.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener},
    process::Command,
    sync::mpsc,
    thread,
};

use crate::support::process::run;

pub(crate) struct Registry {
    address: SocketAddr,
    /// It hangs up when this is dropped.
    _is_open: mpsc::Sender<()>,
}

impl Registry {
    /// A pull from it never ends.
    pub(crate) fn stalling() -> Self {
        Self::start("application/vnd.oci.image.manifest.v1+json", &format!("sha256:{:064}", 0), 99)
    }

    /// containerd fetches nothing that it has already, so a pull from it succeeds.
    pub(crate) fn with_the_nodes_copy_of(image: &str) -> Self {
        let ctr = |words: &[&str]| run(Command::new("ctr").args(["-n", "k8s.io"]).args(words)).ok();
        let table = ctr(&["images", "list", &format!("name=={image}")]);
        let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace());
        Self::start(row[1], row[2], ctr(&["content", "get", row[2]]).len())
    }

    fn start(media_type: &str, digest: &str, length: usize) -> Self {
        let (listener, (_is_open, is_over)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let address = listener.local_addr().unwrap();
        let head = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: {media_type}\r\nContent-Length: {length}\r\n\
             Docker-Content-Digest: {digest}\r\nConnection: close\r\n\r\n"
        );
        thread::spawn(move || {
            for mut socket in listener.incoming().flatten().take(10) {
                let mut method = [0; 3];
                socket.read_exact(&mut method).ok();
                socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(head.as_bytes())).ok();
                if method == *b"GET" {
                    is_over.recv().ok();
                }
            }
        });
        Self { address, _is_open }
    }

    pub(crate) fn image(&self, name: &str) -> String {
        format!("{}/{name}:1", self.address)
    }
}
