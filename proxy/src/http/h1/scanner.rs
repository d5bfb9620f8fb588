//! Finds each request line in a client's bytes, and escapes its [target](crate::message::target).
//!
//! The scanner decides nothing. hyper still parses and refuses, and tells it each body's length, so
//! a mistake here could garble a request but could not hide one.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use hyper::header::{HeaderMap, TE};
use memchr::{memchr, memchr2};

use crate::http::filter::{FilterStep, StreamFilter};
use crate::message::target;

/// Clones share one position in the stream.
#[derive(Clone, Default)]
pub(crate) struct RequestScanner(Rc<Cell<ScanState>>);

#[derive(Clone, Copy, Default, PartialEq)]
enum ScanState {
    /// Before a request, where empty lines may stand.
    #[default]
    Start,
    Method,
    /// In the rest of the request line.
    RequestLine,
    /// At the start of a line of the head or the trailers.
    LineStart(FieldSection),
    /// In a line that is not empty.
    Field(FieldSection),
    /// In the empty line that ends them.
    LastLine(FieldSection),
    /// The head has passed, and hyper has yet to say how long the body is.
    AwaitingLength,
    Body(u64),
    /// In a chunk's size. The number is the value of its digits so far.
    ChunkSize(u64),
    ChunkExtension(u64),
    /// In a chunk. The number is how many bytes are left, including its line end.
    Chunk(u64),
    /// The request has passed. What follows it is no request if the origin switches protocols.
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum FieldSection {
    Head,
    Trailers,
}

impl RequestScanner {
    /// Takes the head that hyper has just parsed, and removes the header that was added to it. A
    /// body without a length is chunked.
    pub(crate) fn begin_body(&self, headers: &mut HeaderMap, length: Option<u64>) {
        self.0.set(length.map_or(ScanState::ChunkSize(0), ScanState::body));
        if headers.get_all(TE).iter().nth(1).is_none() {
            headers.remove(TE);
            return;
        }
        let mut values: Vec<_> = headers.get_all(TE).iter().cloned().collect();
        values.pop();
        let mut values = values.into_iter();
        if let Some(first) = values.next() {
            headers.insert(TE, first);
        }
        for value in values {
            headers.append(TE, value);
        }
    }

    /// Whether no part of a request is still to come.
    pub(crate) fn is_between_requests(&self) -> bool {
        matches!(self.0.get(), ScanState::Start | ScanState::End)
    }

    /// Whether a whole request has passed, and hyper has not asked for the next.
    pub(crate) fn is_at_end(&self) -> bool {
        self.0.get() == ScanState::End
    }
}

impl ScanState {
    fn body(left: u64) -> Self {
        if left == 0 { Self::End } else { Self::Body(left) }
    }

    fn chunk(left: u64) -> Self {
        if left == 0 { Self::ChunkSize(0) } else { Self::Chunk(left) }
    }
}

impl StreamFilter for RequestScanner {
    fn step(&mut self, input: &[u8], output: &mut Vec<u8>) -> io::Result<FilterStep> {
        let (state, first) = (self.0.get(), input.first().copied().unwrap_or_default());
        let is_line_end = matches!(first, b'\r' | b'\n');
        let through_line = |next| match memchr(b'\n', input) {
            Some(end) => (FilterStep::Pass(end + 1), next),
            None => (FilterStep::Pass(input.len()), state),
        };
        let through = |left: u64, next: fn(u64) -> ScanState| {
            let size = usize::try_from(left).map_or(input.len(), |left| left.min(input.len()));
            (FilterStep::Pass(size), next(left - size as u64))
        };
        let (step, next) = match state {
            ScanState::Start if is_line_end => (FilterStep::Pass(1), state),
            ScanState::Start => (FilterStep::Pass(0), ScanState::Method),
            ScanState::Method => match memchr2(b' ', b'\n', input) {
                Some(end) => (FilterStep::Pass(end), ScanState::RequestLine),
                None => (FilterStep::Pass(input.len()), state),
            },
            ScanState::RequestLine => {
                match through_line(ScanState::LineStart(FieldSection::Head)) {
                    (FilterStep::Pass(size), next) => (escape(input, size, output), next),
                    other => other,
                }
            }
            ScanState::LineStart(FieldSection::Head) if is_line_end => {
                // hyper passes on a response's trailers only with this header, but origins send them
                // unasked.
                output.reserve("TE: trailers\r\n\r\n".len());
                output.extend_from_slice(b"TE: trailers\r\n");
                (FilterStep::Replace(0), ScanState::LastLine(FieldSection::Head))
            }
            ScanState::LineStart(section) if is_line_end => {
                (FilterStep::Pass(0), ScanState::LastLine(section))
            }
            ScanState::LineStart(section) => (FilterStep::Pass(0), ScanState::Field(section)),
            ScanState::Field(section) => through_line(ScanState::LineStart(section)),
            ScanState::LastLine(FieldSection::Head) => through_line(ScanState::AwaitingLength),
            ScanState::LastLine(FieldSection::Trailers) => through_line(ScanState::End),
            ScanState::Body(left) => through(left, ScanState::body),
            ScanState::ChunkSize(size) => match char::from(first).to_digit(16) {
                Some(digit) => {
                    (FilterStep::Pass(1), ScanState::ChunkSize(size << 4 | u64::from(digit)))
                }
                None => (FilterStep::Pass(0), ScanState::ChunkExtension(size)),
            },
            ScanState::ChunkExtension(0) => {
                through_line(ScanState::LineStart(FieldSection::Trailers))
            }
            ScanState::ChunkExtension(size) => {
                through_line(ScanState::Chunk(size.saturating_add(2)))
            }
            ScanState::Chunk(left) => through(left, ScanState::chunk),
            ScanState::AwaitingLength | ScanState::End => (FilterStep::Pause, state),
        };
        self.0.set(next);
        Ok(step)
    }

    fn resume(&mut self) {
        if self.is_at_end() {
            self.0.set(ScanState::Start);
        }
    }
}

/// Escapes the first `size` bytes, which are of a request line and follow its method.
fn escape(input: &[u8], size: usize, output: &mut Vec<u8>) -> FilterStep {
    let escaped = target::escape(input.get(..size).unwrap_or_default());
    if escaped.len() == size {
        return FilterStep::Pass(size);
    }
    output.extend_from_slice(&escaped);
    FilterStep::Replace(size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::filter::run;

    #[test]
    fn only_the_target_is_escaped_however_the_line_is_cut() {
        let sent = b"\r\nA`# /`# HTTP/1.1\r\nx: `#\r\n";
        for size in 1..=sent.len() {
            let (mut scanner, mut scanned) = (RequestScanner::default(), Vec::new());
            for piece in sent.chunks(size) {
                let mut output = Vec::new();
                scanned.extend(run(&mut scanner, piece, &mut output).unwrap().0);
                scanned.extend(output);
            }
            assert_eq!(scanned, "\r\nA`# /\u{160}\u{123} HTTP/1.1\r\nx: `#\r\n".as_bytes());
        }
    }
}
