//! The parts of an HTTP message that detection, the rules, secrets and the session all work with.

pub(crate) mod target;
pub(crate) mod whole;

use std::borrow::Cow;
use std::error::Error;
use std::pin::Pin;
use std::task::Poll;

use hyper::body::{self, Bytes, Frame};
use hyper::header::{AsHeaderName, HeaderMap, HeaderName};
use outgate_policy::Reason;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;
pub(crate) type Body = Pin<Box<dyn body::Body<Data = Bytes, Error = BoxError>>>;
pub(crate) type PollFrame<E = BoxError> = Poll<Option<Result<Frame<Bytes>, E>>>;

/// Why a request is refused where no rule decides, with a clause on the cause that quotes no value.
#[derive(Debug, PartialEq)]
pub(crate) struct Refusal {
    pub(crate) reason: Reason,
    pub(crate) cause: Option<Cow<'static, str>>,
}

impl Refusal {
    pub(crate) fn new(reason: Reason, cause: impl Into<Cow<'static, str>>) -> Self {
        Self { reason, cause: Some(cause.into()) }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, cause: None }
    }
}

/// Returns the trimmed items of a header that is a list. Some may be empty.
pub(crate) fn items(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&b| b == b',')).map(<[u8]>::trim_ascii)
}

pub(crate) fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    items(headers, name).map(|token| String::from_utf8_lossy(token).to_ascii_lowercase())
}

/// Returns an error and all of its causes, including what an I/O error wraps.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The largest head that is read. It is twice what common servers take.
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
/// The most headers in one HTTP/1 head, in either direction. It is what nginx takes.
pub(crate) const MAX_HEADERS: usize = 1000;
