//! Accepts exactly the response heads that Go's client does (`ReadResponse` and `readTransfer` in
//! net/http).
//!
//! The options of hyper and httparse come close but differ in both directions: in versions, names
//! with spaces, repeated lengths, transfer codings and the number of headers. Only the few fields
//! that matter are kept, so megabytes of headers cost no memory.

use std::io;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use model::Cause;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::check::result::CheckError;

/// Go's limit, which informational answers count towards.
const MAX_HEAD_BYTES: usize = 10 << 20;
/// No field that we keep is longer.
const MAX_KEPT_LINE_BYTES: usize = 16 * 1024;
const KEPT_FIELDS: [&str; 5] =
    ["content-length", "transfer-encoding", "trailer", "location", "retry-after"];
const MAX_KEPT_FIELDS: usize = 32;

pub(crate) struct Head {
    pub status: u16,
    is_before_1_1: bool,
    kept: Vec<(&'static str, Vec<u8>)>,
    /// Whether the last field was kept, if there was one.
    last_was_kept: Option<bool>,
}

/// The first head that is not merely informational.
pub(crate) async fn read_head(
    stream: &mut (impl AsyncBufRead + Unpin),
) -> Result<Head, CheckError> {
    let mut lines = Lines { stream, line: Vec::with_capacity(128), seen: 0 };
    loop {
        let line = lines.next().await?;
        let mut head = Head::begin(line).ok_or_else(|| not_http(line))?;
        while let line @ [_, ..] = lines.next().await? {
            head.add(line)?;
        }
        if head.status == 101 || !(100..200).contains(&head.status) {
            return Ok(head);
        }
    }
}

struct Lines<'a, S> {
    stream: &'a mut S,
    line: Vec<u8>,
    seen: usize,
}

impl<S: AsyncBufRead + Unpin> Lines<'_, S> {
    /// Without its ending, which may be a bare LF.
    async fn next(&mut self) -> Result<&[u8], CheckError> {
        self.line.clear();
        loop {
            let arrived = match self.stream.fill_buf().await {
                Err(error) if self.seen == 0 => return Err(CheckError::classify(&error)),
                arrived => arrived.unwrap_or_default(),
            };
            let Some(piece) = arrived.split_inclusive(|byte| *byte == b'\n').next() else {
                return Err(self.broken_off());
            };
            let (length, is_whole) = (piece.len(), piece.ends_with(b"\n"));
            let room = MAX_KEPT_LINE_BYTES - self.line.len();
            self.line.extend_from_slice(piece.get(..room).unwrap_or(piece));
            self.stream.consume(length);
            self.seen += length;
            if self.seen > MAX_HEAD_BYTES {
                return Err(CheckError::new(
                    Cause::BadResponse,
                    "sent more than 10 MiB of headers",
                ));
            }
            if is_whole {
                let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
                return Ok(line.strip_suffix(b"\r").unwrap_or(line));
            }
        }
    }

    fn broken_off(&self) -> CheckError {
        let is_first_line = self.seen <= self.line.len();
        match self.seen {
            0 => CheckError::closed(),
            _ if is_first_line && !self.line.starts_with(b"HTTP/") => not_http(&self.line),
            _ => CheckError::new(Cause::BadResponse, "broke off in the middle of its headers"),
        }
    }
}

impl Head {
    fn begin(line: &[u8]) -> Option<Self> {
        let [major @ b'0'..=b'9', b'.', minor @ b'0'..=b'9', b' ', rest @ ..] =
            line.strip_prefix(b"HTTP/")?
        else {
            return None;
        };
        let code = rest.split(|byte| *byte == b' ').find(|word| !word.is_empty())?;
        Some(Self {
            status: str::from_utf8(code).ok().filter(|code| code.len() == 3)?.parse().ok()?,
            is_before_1_1: (*major, *minor) < (b'1', b'1'),
            kept: Vec::new(),
            last_was_kept: None,
        })
    }

    fn add(&mut self, line: &[u8]) -> Result<(), CheckError> {
        // A header may hold a session cookie, so no malformed line is quoted.
        let malformed = || CheckError::new(Cause::BadResponse, "sent a malformed header line");
        HeaderValue::from_bytes(line).map_err(|_| malformed())?;
        if let [b' ' | b'\t', ..] = line {
            let continues_kept = self.last_was_kept.ok_or_else(malformed)?;
            if continues_kept
                && let Some((_, value)) = self.kept.last_mut()
                && value.len() < MAX_KEPT_LINE_BYTES
            {
                value.push(b' ');
                value.extend(line.trim_ascii());
            }
            return Ok(());
        }
        let mut parts = line.splitn(2, |byte| *byte == b':');
        let (Some(name), Some(value)) = (parts.next(), parts.next()) else {
            return Err(malformed());
        };
        // A name with spaces is let through, but is then not the field that it resembles.
        let is_token = |word: &[u8]| word.is_empty() || HeaderName::from_bytes(word).is_ok();
        if name.is_empty() || !name.split(|byte| *byte == b' ').all(is_token) {
            return Err(malformed());
        }
        let kept = KEPT_FIELDS.into_iter().find(|kept| kept.as_bytes().eq_ignore_ascii_case(name));
        let kept = if self.kept.len() < MAX_KEPT_FIELDS { kept } else { None };
        self.last_was_kept = Some(kept.is_some());
        self.kept.extend(kept.map(|name| (name, value.trim_ascii().to_vec())));
        Ok(())
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = &[u8]> {
        self.kept.iter().filter(move |(kept, _)| *kept == name).map(|(_, value)| value.trim_ascii())
    }

    pub(crate) fn framing(&self) -> Result<Framing, CheckError> {
        let broken = |what: &str| {
            CheckError::new(Cause::BadResponse, format!("answered {}{what}", self.status))
        };
        if self.status < 200 {
            return Err(broken(", which is not a final HTTP status"));
        }
        let mut codings = self.values("transfer-encoding");
        let is_chunked = match (codings.next(), codings.next()) {
            _ if self.is_before_1_1 => false,
            (None, _) => false,
            (Some(coding), None) if coding.eq_ignore_ascii_case(b"chunked") => true,
            _ => return Err(broken(" with an unsupported Transfer-Encoding")),
        };
        let mut trailers = self.values("trailer").flat_map(|names| names.split(|b| *b == b','));
        let is_framing = |name: &[u8]| {
            ["content-length", "transfer-encoding", "trailer"]
                .iter()
                .any(|framing| framing.as_bytes().eq_ignore_ascii_case(name.trim_ascii()))
        };
        if is_chunked && trailers.any(is_framing) {
            return Err(broken(" with a Trailer that names a framing header"));
        }
        let first = self.values("content-length").next();
        let length = first.filter(|text| text.iter().all(u8::is_ascii_digit));
        let length = length.and_then(|text| str::from_utf8(text).ok()?.parse::<i64>().ok());
        if !self.values("content-length").all(|other| Some(other) == first && length.is_some()) {
            return Err(broken(" with an invalid Content-Length"));
        }
        Ok(match length {
            _ if matches!(self.status, 204 | 304) => Framing::Length(0),
            _ if is_chunked => Framing::Chunked,
            Some(length) => Framing::Length(length.unsigned_abs()),
            None => Framing::UntilClose,
        })
    }

    /// The two that the caller acts on.
    pub(crate) fn into_headers(self) -> HeaderMap {
        let first = |name| {
            let value = HeaderValue::from_bytes(self.values(name).next()?).ok()?;
            Some((HeaderName::from_static(name), value))
        };
        ["location", "retry-after"].into_iter().filter_map(first).collect()
    }
}

fn not_http(line: &[u8]) -> CheckError {
    match line {
        [0x15 | 0x16, 0x03, ..] => CheckError::only_tls(),
        _ => CheckError::new(Cause::BadResponse, "answered something that is not HTTP")
            .quoting(&String::from_utf8_lossy(line)),
    }
}

/// Go's limit for a chunk's size line, and for all the trailers.
const MAX_LINE_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Reads the start of a body. The result is `None` for one that Go would call broken (`body.Read` in
/// net/http, and `chunkedReader` in net/http/internal).
pub(crate) async fn read_body(
    stream: &mut (impl AsyncBufRead + Unpin),
    framing: Framing,
    limit: usize,
    into: &mut Vec<u8>,
) -> Option<()> {
    let limit = limit as u64;
    match framing {
        Framing::Length(length) => read_exactly(stream, length.min(limit), into).await,
        Framing::UntilClose => match stream.take(limit).read_to_end(into).await {
            // Go takes TLS that ends without close_notify for a plain end.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => None,
            _ => Some(()),
        },
        Framing::Chunked => loop {
            let line = read_line(stream).await.filter(|line| line != b"\r\n")?;
            let httparse::Status::Complete((_, size)) = httparse::parse_chunk_size(&line).ok()?
            else {
                return None;
            };
            if size == 0 {
                return skip_trailers(&mut stream.take(MAX_LINE_BYTES)).await;
            }
            read_exactly(stream, size.min(limit - into.len() as u64), into).await?;
            if into.len() as u64 == limit {
                return Some(());
            }
            read_line(stream).await.filter(|line| line == b"\r\n")?;
        },
    }
}

async fn read_exactly(
    stream: &mut (impl AsyncBufRead + Unpin),
    count: u64,
    into: &mut Vec<u8>,
) -> Option<()> {
    (stream.take(count).read_to_end(into).await.ok()? as u64 == count).then_some(())
}

/// Unlike a header line, one in a body has to end in CR LF.
async fn read_line(stream: &mut (impl AsyncBufRead + Unpin)) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
    line.ends_with(b"\r\n").then_some(line)
}

async fn skip_trailers(stream: &mut (impl AsyncBufRead + Unpin)) -> Option<()> {
    loop {
        match read_line(stream).await?.as_slice() {
            b"\r\n" => return Some(()),
            line if line.contains(&b':') => {}
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_result_does_not_depend_on_how_the_bytes_arrive() {
        let answer = b"HTTP/1.1 103 Hints\r\nLocation: /no\r\n\r\nHTTP/1.2  302\nA b: c\n\
            Transfer-Encoding: chunked\nLocation:\n /yes\r\n\n3\r\nbod\r\n1;a\r\ny\r\n0\r\n\r\n";
        for size in 1..=answer.len() {
            let mut stream = tokio::io::BufReader::with_capacity(size, &answer[..]);
            let (head, mut text) = (read_head(&mut stream).await.unwrap(), Vec::new());
            let body = super::read_body(&mut stream, head.framing().unwrap(), 99, &mut text);
            assert_eq!((body.await, head.status), (Some(()), 302));
            assert_eq!(text, b"body");
            assert_eq!(head.into_headers()["location"], "/yes");
        }
    }
}
