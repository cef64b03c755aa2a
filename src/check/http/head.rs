//! Accepts exactly the response heads that Go's client does.
//!
//! hyper's options come close but differ in both directions: in versions, names with spaces,
//! repeated lengths, transfer codings and the number of headers. Only the few fields that matter
//! are kept, so megabytes of headers cost no memory.

use hyper::header::{HeaderName, HeaderValue};

use super::super::outcome::Problem;
use crate::api::cause::Cause;

/// Go's limit, which informational answers count towards.
const MAX_HEAD_BYTES: usize = 10 << 20;
/// No field that we keep is longer.
const MAX_KEPT_LINE_BYTES: usize = 16 * 1024;
const KEPT_FIELDS: [&str; 5] =
    ["content-length", "transfer-encoding", "trailer", "location", "retry-after"];
const MAX_KEPT_FIELDS: usize = 32;

#[derive(Default)]
pub struct HeadReader {
    seen: usize,
    line: Vec<u8>,
    head: Option<Head>,
}

struct Head {
    status: u16,
    is_before_1_1: bool,
    kept: Vec<(&'static str, Vec<u8>)>,
    /// Whether the last field was kept, if there was one.
    last_was_kept: Option<bool>,
}

impl HeadReader {
    /// Once the head is complete: its tidy form, then the bytes that followed it.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<Option<Vec<u8>>, Problem> {
        while let Some(piece) = bytes.split_inclusive(|byte| *byte == b'\n').next() {
            bytes = bytes.get(piece.len()..).unwrap_or_default();
            self.seen += piece.len();
            if self.seen > MAX_HEAD_BYTES {
                return Err(Problem::new(Cause::BadResponse, "sent more than 10 MiB of headers"));
            }
            self.line.extend(piece.iter().take(MAX_KEPT_LINE_BYTES - self.line.len()));
            if piece.ends_with(b"\n")
                && let Some(mut tidy) = self.end_line()?
            {
                tidy.extend(bytes);
                return Ok(Some(tidy));
            }
        }
        Ok(None)
    }

    /// What is wrong if the connection ends here, unless nothing at all had come.
    pub fn broken_off(&self) -> Option<Problem> {
        match &self.head {
            _ if self.seen == 0 => None,
            None if !self.line.starts_with(b"HTTP/") => Some(not_http(&self.line)),
            _ => Some(Problem::new(Cause::BadResponse, "broke off in the middle of its headers")),
        }
    }

    fn end_line(&mut self) -> Result<Option<Vec<u8>>, Problem> {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let mut tidy = None;
        match &mut self.head {
            None => self.head = Some(Head::begin(line).ok_or_else(|| not_http(line))?),
            Some(head) if !line.is_empty() => head.add(line)?,
            Some(head) if head.status != 101 && (100..200).contains(&head.status) => {
                self.head = None
            }
            Some(head) => tidy = Some(head.tidy()?),
        }
        self.line.clear();
        Ok(tidy)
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

    fn add(&mut self, line: &[u8]) -> Result<(), Problem> {
        // A header may hold a session cookie, so no malformed line is quoted.
        let malformed = || Problem::new(Cause::BadResponse, "sent a malformed header line");
        HeaderValue::from_bytes(line).map_err(|_| malformed())?;
        if let [b' ' | b'\t', ..] = line {
            let continues_kept = self.last_was_kept.ok_or_else(malformed)?;
            if let Some((_, value)) = self
                .kept
                .last_mut()
                .filter(|(_, v)| continues_kept && v.len() < MAX_KEPT_LINE_BYTES)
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
        let kept = kept.filter(|_| self.kept.len() < MAX_KEPT_FIELDS);
        self.last_was_kept = Some(kept.is_some());
        self.kept.extend(kept.map(|name| (name, value.trim_ascii().to_vec())));
        Ok(())
    }

    fn values(&self, name: &'static str) -> impl Iterator<Item = &[u8]> {
        self.kept.iter().filter(move |(kept, _)| *kept == name).map(|(_, value)| value.trim_ascii())
    }

    fn tidy(&self) -> Result<Vec<u8>, Problem> {
        let broken = |what: &str| {
            Problem::new(Cause::BadResponse, format!("answered {}{what}", self.status))
        };
        if self.status < 200 {
            return Err(broken(", which is no final status"));
        }
        let mut codings = self.values("transfer-encoding").filter(|_| !self.is_before_1_1);
        let is_chunked = match (codings.next(), codings.next()) {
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
        let length = self.values("content-length").next();
        let is_number = |text: &[u8]| {
            text.iter().all(u8::is_ascii_digit)
                && str::from_utf8(text).is_ok_and(|text| text.parse::<i64>().is_ok())
        };
        if !self.values("content-length").all(|other| Some(other) == length && is_number(other)) {
            return Err(broken(" with an invalid Content-Length"));
        }
        let framing = if is_chunked { "transfer-encoding" } else { "content-length" };
        let mut tidy = format!("HTTP/1.1 {} \r\n", self.status).into_bytes();
        for name in [framing, "location", "retry-after"] {
            if let Some(value) = self.values(name).next() {
                tidy.extend([name.as_bytes(), b": ", value, b"\r\n"].into_iter().flatten());
            }
        }
        tidy.extend(b"\r\n");
        Ok(tidy)
    }
}

fn not_http(line: &[u8]) -> Problem {
    match line {
        [0x15 | 0x16, 0x03, ..] => super::super::h2::only_tls(),
        _ => Problem::new(Cause::BadResponse, "answered something that is not HTTP")
            .quoting(&String::from_utf8_lossy(line)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_does_not_depend_on_how_the_bytes_arrive() {
        let answer = b"HTTP/1.1 103 Hints\r\nLocation: /no\r\n\r\nHTTP/1.2  302\nA b: c\nLocation:\n /yes\r\n\nbody";
        for size in 1..=answer.len() {
            let mut reader = HeadReader::default();
            let mut chunks = answer.chunks(size);
            let mut tidy = chunks.find_map(|chunk| reader.feed(chunk).unwrap()).unwrap();
            tidy.extend(chunks.flatten());
            assert_eq!(tidy, b"HTTP/1.1 302 \r\nlocation: /yes\r\n\r\nbody", "in chunks of {size}");
        }
    }
}
