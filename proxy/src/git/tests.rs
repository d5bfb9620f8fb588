use std::convert::Infallible;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::stream::{self, StreamExt};
use http_body_util::StreamBody;

use super::report::packet;
use super::*;

#[tokio::test]
async fn an_allowed_push_passes_unchanged_however_it_is_cut() {
    let lines = [format!("shallow {OLD}\n"), first("refs/heads/agent/a"), to("refs/heads/agent/é")];
    let plain = push(&lines);
    for (body, encoding) in [(gzip(&plain), Some("gzip")), (plain, None), ("0000".into(), None)] {
        for size in [1, 7, 4096] {
            assert_eq!(check(&body, size, encoding).await, Ok(body.clone()));
        }
    }
}

#[tokio::test]
async fn one_unlisted_ref_refuses_the_push_in_gzip_too() {
    let body = push(&[first("refs/heads/agent/a"), to("refs/heads/main")]);
    let detail = Err("refs/heads/main: no rule allows a push to this ref".into());
    assert_eq!(check(&body, 5, None).await, detail);
    assert_eq!(check(&gzip(&body), 5, Some("gzip")).await, detail);
}

#[tokio::test]
async fn what_is_not_understood_is_refused() {
    let good = || first("refs/heads/agent/a");
    let many = vec![to("refs/heads/agent/a"); 2000];
    for (body, encoding, error) in [
        (push(&["push-cert\0 report-status".into()]), None, PushError::Certificate),
        (push(&[good() + " push-options"]), None, PushError::Options),
        (push(&[good() + " agent=a\tpush-options"]), None, PushError::Capability),
        (push(&[good() + " novelty"]), None, PushError::Capability),
        (push(&[first("refs/heads/agent/../main")]), None, PushError::Name),
        (push(&[first("refs/heads/agent/a refs/heads/main")]), None, PushError::Name),
        (push(&[good(), good()]), None, PushError::Name),
        (push(&[good(), format!("shallow {OLD}")]), None, PushError::Syntax),
        ([b"0000".to_vec(), push(&[first("refs/heads/main")])].concat(), None, PushError::Syntax),
        ("0001".into(), None, PushError::Syntax),
        ("+0ff".into(), None, PushError::Syntax),
        (packet(good().as_bytes()), None, PushError::Incomplete),
        (push(&many), None, PushError::TooLong),
        (gzip(&push(&many)), Some("gzip"), PushError::TooLong),
        (push(&[good()]), Some("gzip"), PushError::Encoding),
        (push(&[good()]), Some("br"), PushError::Encoding),
    ] {
        for size in [4, 4096] {
            assert_eq!(check(&body, size, encoding).await, Err(error.to_string()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_pack_is_not_waited_for_but_the_list_is() {
    let stalled = |bytes: Vec<u8>| {
        let sent = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(bytes)))]);
        let request = Request::new(StreamBody::new(sent.chain(stream::pending())));
        async { UnjudgedPush::read(request).await.check(|_| true) }
    };
    assert!(stalled(push(&[first("refs/heads/a")])).await.is_ok());
    let refused = stalled(packet(first("refs/heads/a").as_bytes())).await.err().unwrap();
    assert_eq!(refused.detail, PushError::Late.to_string());
}

/// What would go upstream, or the detail of the refusal.
async fn check(body: &[u8], size: usize, encoding: Option<&str>) -> Result<Vec<u8>, String> {
    let frame = |chunk| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(chunk)));
    let mut request = Request::new(StreamBody::new(stream::iter(body.chunks(size).map(frame))));
    if let Some(encoding) = encoding {
        request.headers_mut().insert("content-encoding", encoding.parse().unwrap());
    }
    match UnjudgedPush::read(request).await.check(|name| name.starts_with("refs/heads/agent/")) {
        Ok(passed) => Ok(passed.into_body().collect().await.unwrap().to_bytes().into()),
        Err(refused) => Err(refused.detail),
    }
}

fn push(lines: &[String]) -> Vec<u8> {
    lines.iter().flat_map(|line| packet(line.as_bytes())).chain(*b"0000PACK and so on").collect()
}

fn first(name: &str) -> String {
    to(name) + "\0 report-status-v2 side-band-64k agent=git/2"
}

fn to(name: &str) -> String {
    format!("{OLD} {} {name}", "b".repeat(40))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

const OLD: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
