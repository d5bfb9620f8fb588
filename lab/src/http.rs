//! Just enough HTTP/1, sharing no parser with the proxy, and keeping messages as they were sent.

use std::fs;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::path::Path;

/// A request as an origin received it.
#[derive(Clone, Debug)]
pub struct Request {
    /// The request line and the header lines, verbatim.
    pub head: String,
    /// The body, without chunk framing.
    pub body: Vec<u8>,
}

impl Request {
    /// Reads a request, granting `Expect: 100-continue`. `None` is a clean end of the stream.
    pub(crate) fn read(stream: &mut (impl BufRead + Write)) -> io::Result<Option<Self>> {
        if stream.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let head = read_head(stream)?;
        if header(&head, "expect").is_some() {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
            stream.flush()?;
        }
        let body = read_framed_body(stream, &head)?.unwrap_or_default();
        Ok(Some(Self { head, body }))
    }

    /// The request's target: usually a path and its query.
    pub fn target(&self) -> &str {
        second_word(&self.head)
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }

    pub(crate) fn is_last(&self) -> bool {
        self.head.lines().next().is_some_and(|line| line.ends_with("HTTP/1.0"))
            || self.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"))
    }
}

/// A response, for an origin to send or as a client received it.
#[derive(Clone, Debug)]
pub struct Response {
    /// The status line and the header lines, verbatim.
    pub head: String,
    /// The body, without chunk framing.
    pub body: Vec<u8>,
}

impl Response {
    /// A response with a `Content-Length`.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { head: format!("HTTP/1.1 {status} Lab\r\nContent-Length: {}\r\n", body.len()), body }
    }

    /// The file below `root` that the request names; for a folder, its `index.html`.
    pub fn file(root: &Path, request: &Request) -> Self {
        let path = request.target().split('?').next().unwrap_or_default();
        let mut file = root.to_owned();
        file.extend(path.split('/').filter(|segment| !matches!(*segment, "" | "..")));
        let (file, kind) = if file.is_dir() {
            (file.join("index.html"), "text/html")
        } else {
            (file, "application/octet-stream")
        };
        match fs::read(file) {
            Ok(content) => Self::new(200, content).with("Content-Type", kind),
            Err(_) => Self::new(404, "no such file\n"),
        }
    }

    /// Adds a header.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }

    /// Reads one response, which may be an interim one.
    pub fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let mut response = Self { head: read_head(stream)?, body: Vec::new() };
        if !matches!(response.status(), 100..200 | 204 | 304) {
            match read_framed_body(stream, &response.head)? {
                Some(body) => response.body = body,
                None => drop(stream.read_to_end(&mut response.body)?),
            }
        }
        Ok(response)
    }

    /// The status code; 0 if there is none.
    pub fn status(&self) -> u16 {
        second_word(&self.head).parse().unwrap_or(0)
    }

    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.head, name)
    }

    /// The body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The bytes to send.
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.head.as_bytes(), b"\r\n", &self.body].concat()
    }
}

fn second_word(head: &str) -> &str {
    head.split_whitespace().nth(1).unwrap_or_default()
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = head.lines().skip(1).filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// Reads lines up to an empty one, which it drops.
fn read_head(stream: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    loop {
        match read_line(stream)?.as_str() {
            "\r\n" | "\n" => return Ok(head),
            line => head += line,
        }
    }
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    match stream.read_until(b'\n', &mut line)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(String::from_utf8_lossy(&line).into_owned()),
    }
}

/// Reads the body, if the head says where it ends.
fn read_framed_body(stream: &mut impl BufRead, head: &str) -> io::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    if header(head, "transfer-encoding").is_some() {
        loop {
            let size = read_line(stream)?;
            let size = size.split(';').next().unwrap_or_default().trim();
            match u64::from_str_radix(size, 16).map_err(io::Error::other)? {
                0 => break,
                size => append(stream, size, &mut body)?,
            }
            read_line(stream)?;
        }
        let _trailers = read_head(stream)?;
    } else if let Some(length) = header(head, "content-length") {
        append(stream, length.parse().map_err(io::Error::other)?, &mut body)?;
    } else {
        return Ok(None);
    }
    Ok(Some(body))
}

fn append(stream: &mut impl Read, length: u64, body: &mut Vec<u8>) -> io::Result<()> {
    if io::copy(&mut stream.take(length), body)? < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}
