//! Reads the start of an HTTP/1 body. Each function gives `None` for a body that Go would call
//! broken (`body.Read` in net/http, and `chunkedReader` in net/http/internal).

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Go's limit for a chunk's size line, and for all the trailers.
const MAX_LINE_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

pub async fn read(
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
