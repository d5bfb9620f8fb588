//! A request to a secret's host and its response, read as the sandbox would read it.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::DeflateEncoder;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use hyper::{HeaderMap, Request, Response, StatusCode};
use outgate_api::secret::{SecretConfig, SecretPlace, Usage, Value};
use outgate_proxy::fuzz::exchange;
use percent_encoding::percent_decode;

use crate::{Target, block_on, gzip, piece_size, prefixed};

pub(crate) const TARGET: Target =
    Target { name: "secrets", check, seeds, max_bytes: 700, uses_files: false };

/// The input is a request line, the request's headers and body, a status, and the response's
/// headers and body, with a NUL after each but the last. Both lengths are made true, and a body
/// that is declared as gzip and does not start as such is compressed.
fn check(input: &[u8]) -> Option<()> {
    let parts: Vec<_> = input.splitn(6, |&byte| byte == 0).collect();
    let [line, request_headers, upload, status, response_headers, body] = *parts else {
        return None;
    };
    let (method, target) = str::from_utf8(line).ok()?.split_once(' ')?;
    let mut request = Request::builder().method(method).uri(target).body(upload).ok()?;
    *request.headers_mut() = headers(request_headers, upload)?;
    let is_plain = !is_gzip(&headers(response_headers, body)?) || body.starts_with(GZIP_START);
    let body = if is_plain { body.to_vec() } else { gzip(body, Compression::fast()) };
    let mut response = Response::builder().status(status).body(body.as_slice()).ok()?;
    *response.headers_mut() = headers(response_headers, &body)?;

    let secret = secret(request_headers.starts_with(b"authorization: AWS"));
    let received = block_on(exchange(&secret, request, response, piece_size(input)))?;
    let (head, body) = received.into_parts();
    head.headers.values().for_each(|value| assert_masked(value.as_bytes()));
    let is_grpc = head.headers.get(CONTENT_TYPE).is_some_and(|it| it == "application/grpc");
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        websocket_messages(&body).iter().for_each(|message| assert_masked(message));
    } else if is_gzip(&head.headers) {
        assert_masked(&gunzip(&body));
    } else if is_grpc && !head.headers.contains_key(CONTENT_ENCODING) {
        grpc_messages(&body).iter().for_each(|message| assert_masked(message));
    } else if !head.headers.contains_key(CONTENT_TYPE)
        && !head.headers.contains_key(CONTENT_ENCODING)
    {
        assert_masked(&body);
        let declared = head.headers.get(CONTENT_LENGTH);
        assert!(declared.is_none_or(|it| *it == body.len().to_string()), "the length is wrong");
    }
    Some(())
}

#[track_caller]
fn assert_masked(text: &[u8]) {
    let decoded: Vec<_> = percent_decode(text).collect();
    for text in [text, &decoded] {
        let text = String::from_utf8_lossy(text).replace("\\/", "/");
        assert!(!text.contains(VALUE), "the value is in {text:?}");
        assert!(!text.to_lowercase().contains(&hex::encode(VALUE)), "its hex is in {text:?}");
    }
}

/// No input will guess a signature, so one that has a stranger's is let through.
fn secret(is_signed: bool) -> SecretConfig {
    SecretConfig {
        name: "KEY".into(),
        host: "api.example.test".parse().expect("it is a name"),
        placeholder: "stand-in".into(),
        exclusive: !is_signed,
        value: Value::new(VALUE.as_bytes()).ok(),
        retired: None,
        header: None,
        usage: Usage {
            places: vec![SecretPlace::Query(None), SecretPlace::Path],
            ..Usage::default()
        },
    }
}

fn headers(lines: &[u8], body: &[u8]) -> Option<HeaderMap> {
    let header = |line: &str| {
        let (name, value) = line.split_once(": ")?;
        name.parse().ok().zip(value.parse().ok())
    };
    let mut headers: HeaderMap =
        str::from_utf8(lines).ok()?.lines().map(header).collect::<Option<_>>()?;
    if headers.contains_key(CONTENT_LENGTH) {
        headers.insert(CONTENT_LENGTH, body.len().into());
    }
    Some(headers)
}

/// The fragments of each message joined, and the control frames between them. The last may be cut.
fn websocket_messages(mut frames: &[u8]) -> Vec<Vec<u8>> {
    let (mut messages, mut message) = (Vec::new(), Vec::new());
    while let Some(&[first, short]) = frames.split_off(..2) {
        let length = match short {
            126 => number(&mut frames, 2),
            127 => number(&mut frames, 8),
            _ => short.into(),
        };
        let payload = frames.split_off(..length.min(frames.len())).unwrap_or_default();
        match (first & 0x08 != 0, first & 0x80 != 0) {
            (true, _) => messages.push(payload.to_vec()),
            (false, false) => message.extend(payload),
            (false, true) => messages.push([&std::mem::take(&mut message), payload].concat()),
        }
    }
    messages.push(message);
    messages
}

fn grpc_messages(mut body: &[u8]) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    while let Some(flags) = body.split_off_first() {
        let length = number(&mut body, 4);
        let data = body.split_off(..length.min(body.len())).unwrap_or_default();
        messages.push(if flags & 1 == 0 { data.to_vec() } else { gunzip(data) });
    }
    messages
}

fn number(input: &mut &[u8], width: usize) -> usize {
    let digits = input.split_off(..width).unwrap_or_default();
    digits.iter().fold(0, |number, &digit| number << 8 | usize::from(digit))
}

fn is_gzip(headers: &HeaderMap) -> bool {
    headers.get_all(CONTENT_ENCODING).iter().eq(["gzip"])
}

/// As much as can be read of a stream that may be damaged.
fn gunzip(data: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    let _ = MultiGzDecoder::new(data).read_to_end(&mut text);
    text
}

fn seeds() -> Vec<Vec<u8>> {
    let get = |status: &str, headers: &str, body: &[u8]| {
        let head = format!("GET /\0authorization: Bearer stand-in\0\0{status}\0{headers}\0");
        [head.as_bytes(), body].concat()
    };
    let echo = format!("{VALUE} k3y%2F%2B%3Dz9q k3y\\/+=z9q {} azN5Lys9ejlx\n", hex::encode(VALUE));
    let (echo, (start, end)) = (echo.as_bytes(), VALUE.as_bytes().split_at(4));
    let gzipped = gzip(echo, Compression::fast());
    let mut deflated = DeflateEncoder::new(Vec::new(), Compression::none());
    deflated.write_all(echo).and_then(|()| deflated.flush()).expect("it writes to memory");
    let deflated = &deflated.get_ref()[..deflated.get_ref().len() - 4];
    let frame = |first: u8, payload: &[u8]| [vec![first], prefixed(1, payload)].concat();
    let login = format!(
        "POST /oauth/token?scope=a\0authorization: Basic eDpzdGFuZC1pbg==\ncookie: a=b; __cf_bm=c\0\
         grant_type=a&client_secret=stand-in\x00200\0set-cookie: session=a{VALUE}; Path=/\n\
         content-type: application/json\0{{\"access_token\": \"b{VALUE}\", \"expires\": [1]}}"
    );
    vec![
        get("302", "location: /?key=k3y%2F%2B%3Dz9q", echo),
        get("200", "content-length: 0", echo),
        get("200", "content-encoding: gzip", echo),
        get("200", "content-encoding: gzip\ncontent-length: 0", &gzipped),
        get("206", "content-encoding: gzip\ncontent-length: 0", b"no echo"),
        get(
            "200",
            "content-type: application/grpc\ngrpc-encoding: gzip",
            &[vec![0], prefixed(4, echo), vec![1], prefixed(4, &gzipped)].concat(),
        ),
        get(
            "101",
            "upgrade: websocket\nsec-websocket-extensions: permessage-deflate",
            &[frame(0x01, start), frame(0x89, echo), frame(0x80, end), frame(0xc2, deflated)]
                .concat(),
        ),
        get("401", "www-authenticate: Bearer realm=\"https://api.example.test/token\"", b""),
        login.into(),
        b"GET /stand-in?k=stand-in\0authorization: AWS4-HMAC-SHA256 Credential=a/20270102/r/s3/aws4_request, \
          SignedHeaders=host;x-amz-date, Signature=0\nx-amz-date: 20270102T000000Z\0\x00200\0\0".into(),
    ]
}

const VALUE: &str = "k3y/+=z9q";
const GZIP_START: &[u8] = &[0x1f, 0x8b];
