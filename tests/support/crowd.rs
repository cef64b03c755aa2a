//! Many connections to a sidecar of our own, each stuck at some point of a request.

use std::{
    io::Write,
    net::{SocketAddr, TcpStream},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

type Opening = fn() -> Vec<u8>;

pub const OPENINGS: [(&str, Opening); 6] = [
    ("idle", Vec::new),
    ("unfinished headers", || format!("GET /readyz HTTP/1.1\r\nX: {}", "a".repeat(4000)).into()),
    ("unfinished body", || {
        format!(
            "POST /poststart HTTP/1.1\r\nX: {}\r\nContent-Length: 999\r\n\r\na",
            "a".repeat(3900)
        )
        .into()
    }),
    ("unfinished HTTP/2 streams", || http2_streams(2)),
    ("HTTP/2 streams with large headers", || http2_streams(54)),
    ("an unfinished HTTP/2 head", || http2_streams(120)[..15_000].into()),
];

/// More streams than are allowed, each with a body that never comes.
fn http2_streams(blocks: u8) -> Vec<u8> {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
            .concat()
    };
    // POST, http, the path /, and a user-agent of 127 bytes and that many blocks of 128.
    let headers = [
        &[0x83, 0x86, 0x84, 0x0f, 0x2b, 0x7f, 0x80, blocks][..],
        &vec![b'a'; 127 + 128 * usize::from(blocks)],
    ]
    .concat();
    let streams = (0..10).flat_map(|n| frame(1, 4, 2 * n + 1, &headers));
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        .iter()
        .copied()
        .chain(frame(4, 0, 0, &[]))
        .chain(streams)
        .collect()
}

pub fn gather(address: SocketAddr, count: usize, opening: &[u8]) -> Vec<TcpStream> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let connect = |_| {
        let mut stream = TcpStream::connect(address).unwrap();
        // It may have been evicted already.
        stream.write_all(opening).ok();
        stream
    };
    (0..count).map(connect).collect()
}

pub fn connect_from(source: [u8; 4], address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.into()
}
