//! One host with one secret, and a sandbox that talks to it.

mod encodings;
mod logins;
mod requests;
mod streams;
mod websockets;

use std::cell::RefCell;
use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::Response;
use hyper::body::Frame;
use hyper::header::{HeaderMap, HeaderName};
use outgate_api::record::Event;
use outgate_api::secret::{SecretPlace, Usage, Value};

use super::report::Withheld;

use super::coding::Coding;
use super::*;

const HOST: &str = "api.example.test";
/// Its Base64 has `+` or `/` at every alignment.
const VALUE: &str = "k3y/+=&\"<???>>>~~~ z9";
const PLACEHOLDER: &str = "stand-in";
/// The placeholder where it must be as long as the value.
const PADDED: &str = "stand-in0000000000000";

type Pairs<'a> = &'a [(&'a str, &'a str)];

struct SecretFixture {
    secrets: Vec<SecretConfig>,
    issued: Arc<IssuedTokens>,
    records: Rc<RefCell<Vec<Entry>>>,
}

impl SecretFixture {
    fn new() -> Self {
        Self::with_value(VALUE)
    }

    fn with_value(value: &str) -> Self {
        let config = SecretConfig {
            name: "KEY".into(),
            host: HOST.parse().unwrap(),
            placeholder: PLACEHOLDER.into(),
            exclusive: true,
            value: Value::new(value.as_bytes()).ok(),
            retired: Value::new(b"an-older-value").ok(),
            header: None,
            usage: Usage::default(),
        };
        Self { secrets: vec![config], issued: Arc::default(), records: Rc::default() }
    }

    /// The headers that leave for `host`. `line` is a method and a target.
    fn send_to(
        &self,
        (host, is_tls): (&str, bool),
        line: &str,
        pairs: Pairs,
        body: &str,
    ) -> Result<(HeaderMap, Option<Box<Masker>>), Reason> {
        let (method, target) = line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(target).body(whole(body)).unwrap();
        *request.headers_mut() = headers(pairs);
        let host = host.parse().unwrap();
        let (applied, request) =
            AppliedSecrets::new(&self.secrets, &self.issued, Some(&host), is_tls, None, request)?;
        let (head, body) = request.into_parts();
        body.collect().now_or_never().unwrap().unwrap();
        let records = Rc::clone(&self.records);
        let record = move |entry: &Entry| records.borrow_mut().push(entry.clone());
        Ok((head.headers, applied.record_sent(&Entry::new(Event::Request), record)))
    }

    fn send(&self, pairs: Pairs) -> Result<HeaderMap, Reason> {
        Ok(self.send_to((HOST, true), "GET /", pairs, "")?.0)
    }

    fn masker(&self) -> Box<Masker> {
        self.send_to((HOST, true), "GET /", &[], "").unwrap().1.unwrap()
    }

    /// The response to a plain GET, as the sandbox gets it.
    async fn receive(&self, pairs: Pairs<'_>, body: Body) -> Result<Response<Body>, Withheld> {
        self.masker().response(response(pairs, body)).await
    }

    async fn read(&self, pairs: Pairs<'_>, body: Body) -> Bytes {
        self.receive(pairs, body).await.unwrap().collect().await.unwrap().to_bytes()
    }

    fn details(&self) -> Vec<String> {
        self.records.take().into_iter().filter_map(|entry| entry.detail).collect()
    }
}

fn headers(pairs: Pairs) -> HeaderMap {
    let header = |&(name, value): &(&str, &str)| {
        (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
    };
    pairs.iter().map(header).collect()
}

fn response(pairs: Pairs, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.headers_mut() = headers(pairs);
    response
}

/// A body of a declared length.
fn whole(data: impl AsRef<[u8]>) -> Body {
    Box::pin(Full::from(data.as_ref().to_vec()).map_err(Into::into))
}

/// A body of no declared length, in pieces of `size` bytes.
fn chunked(data: impl AsRef<[u8]>, size: usize) -> Body {
    streamed(stream::iter(data.as_ref().chunks(size).map(data_frame).collect::<Vec<_>>()))
}

/// A body whose host says no more after `frames`.
fn stalled(frames: Vec<Frame<Bytes>>) -> Body {
    streamed(stream::iter(frames).chain(stream::pending()))
}

fn streamed(frames: impl Stream<Item = Frame<Bytes>> + 'static) -> Body {
    Box::pin(StreamBody::new(frames.map(Ok)))
}

fn data_frame(data: impl AsRef<[u8]>) -> Frame<Bytes> {
    Frame::data(data.as_ref().to_vec().into())
}

fn basic(pair: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

fn gzip(text: impl AsRef<[u8]>) -> Bytes {
    Coding::Gzip.encode(text.as_ref()).unwrap()
}

/// As much as can be read of a stream that may be unfinished.
fn gunzip(data: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    let _ = flate2::read::MultiGzDecoder::new(data).read_to_end(&mut text);
    text
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| state.to_be_bytes()[0]).take(length).collect()
}
