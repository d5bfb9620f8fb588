use std::convert::Infallible;

use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::HeaderName;
use outgate_api::secret::Value;
use proptest::prelude::*;

use super::*;

const HOST_NAME: &str = "api.example.test";

fn terms() -> Terms {
    Terms {
        name: "KEY".into(),
        host: HOST_NAME.parse().unwrap(),
        placeholder: "stand-in".into(),
        exclusive: false,
        value: Value::new(b"the-real-value").ok(),
        retired: Value::new(b"an-older-value").ok(),
    }
}

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, it)| (HeaderName::from_static(name), it.parse().unwrap())).collect()
}

fn send(terms: Terms, headers: &mut HeaderMap) -> Result<Applied, Reason> {
    apply_terms(&[terms], &HOST_NAME.parse().unwrap(), true, headers)
}

fn basic(pair: &str) -> String {
    format!("Basic {}", BASE64.encode(pair))
}

fn text(body: impl Body<Error = Infallible>) -> Bytes {
    body.collect().now_or_never().unwrap().unwrap().to_bytes()
}

#[test]
fn only_its_host_gets_the_value_and_only_over_verified_tls() {
    for (host, verified, sent, name) in [
        (HOST_NAME, true, "Bearer the-real-value", Some("KEY")),
        (HOST_NAME, false, "Bearer stand-in", None),
        ("a.api.example.test", true, "Bearer stand-in", None),
    ] {
        let mut headers = headers(&[("authorization", "Bearer stand-in")]);
        let applied = apply_terms(&[terms()], &host.parse().unwrap(), verified, &mut headers);
        assert_eq!(headers.get("authorization").unwrap(), sent);
        assert_eq!(applied.unwrap().name().as_deref(), name);
        assert!(!format!("{headers:?}").contains("real"));
    }
}

#[test]
fn basic_credentials_are_filled_and_their_echo_is_undone() {
    let (theirs, ours) = (basic("git:stand-in"), basic("git:the-real-value"));
    let mut headers = headers(&[("authorization", &theirs)]);
    let applied = send(terms(), &mut headers).unwrap();
    assert_eq!(headers.get("authorization").unwrap(), &ours);
    let echo = Response::builder().header("x-echo", &ours).header("the-real-value", "1");
    let body = Full::from(format!("{ours} an-older-value"));
    let (head, body) = applied.scrub(echo.body(body).unwrap()).into_parts();
    assert_eq!(head.headers, self::headers(&[("x-echo", &theirs)]));
    assert_eq!(text(body), format!("{theirs} stand-in"));
}

#[test]
fn a_request_is_refused_without_a_value_or_with_too_many_uses() {
    let lost = || Terms { value: None, ..terms() };
    let refusal = send(lost(), &mut headers(&[("x-key", "stand-in")])).err();
    assert_eq!(refusal, Some(Reason::SecretUnavailable));
    assert!(send(lost(), &mut headers(&[("accept", "*/*")])).is_ok());
    let many = "stand-in".repeat(MAX_USES + 1);
    let refusal = send(terms(), &mut headers(&[("x-key", &many)])).err();
    assert_eq!(refusal, Some(Reason::MalformedRequest));
}

#[test]
fn an_exclusive_secret_admits_no_other_credential() {
    let exclusive = || Terms { exclusive: true, ..terms() };
    for (name, value, passes) in [
        ("authorization", "Bearer stand-in", true),
        ("authorization", &basic("x-access-token:stand-in"), true),
        ("authorization", &basic("stand-in:"), true),
        ("x-api-key", "stand-in", true),
        ("authorization", "Bearer theirs", false),
        ("authorization", "Bearer theirs stand-in", false),
        ("authorization", &basic("stand-in:theirs"), false),
        ("authorization", &basic("their-token-as-the-user:stand-in"), false),
        ("x_api_key", "theirs", false),
    ] {
        let mut headers = headers(&[("authorization", "token stand-in"), (name, value)]);
        let refusal = send(exclusive(), &mut headers).err();
        assert_eq!(refusal, (!passes).then_some(Reason::ForeignCredential), "{name}: {value}");
    }
    let mut headers = headers(&[("cookie", "session=theirs; key=stand-in")]);
    send(exclusive(), &mut headers).unwrap();
    assert_eq!(headers.get("cookie").unwrap(), "key=the-real-value");
}

#[test]
fn a_length_is_declared_only_where_it_is_sure_to_hold() {
    for (placeholder, coding, length, body) in [
        ("stand-in", "identity", None, "stand-in"),
        ("stand-in-00000", "identity", Some(14), "stand-in-00000"),
        ("stand-in", "gzip", Some(14), "the-real-value"),
    ] {
        let terms = Terms { placeholder: placeholder.into(), ..terms() };
        let echo = Response::builder().header("content-length", 14);
        let echo = echo.header("content-encoding", coding).body(Full::from("the-real-value"));
        let response = send(terms, &mut HeaderMap::new()).unwrap().scrub(echo.unwrap());
        assert_eq!(response.headers().get("content-length"), length.map(Into::into).as_ref());
        assert_eq!(response.body().size_hint().exact(), length);
        assert_eq!(text(response.into_body()), body);
    }
}

#[test]
fn an_event_is_not_held_up_and_trailers_are_scrubbed() {
    let data = |text: &'static str| Frame::data(Bytes::from(text));
    let trailers = Frame::trailers(headers(&[("x-echo", "the-real-value")]));
    let frames = [data("data: the-re"), data("al-value the\n\n"), data("the-"), trailers];
    let frames = stream::iter(frames).map(Ok::<_, Infallible>).chain(stream::pending());
    let applied = send(terms(), &mut HeaderMap::new()).unwrap();
    let mut body = applied.scrub(Response::new(StreamBody::new(frames))).into_body();
    let mut next = || body.frame().now_or_never().unwrap().unwrap().unwrap();
    for expected in ["data: ", "stand-in the\n\n", "the-"] {
        assert_eq!(next().into_data().unwrap(), expected);
    }
    assert_eq!(next().into_trailers().unwrap(), headers(&[("x-echo", "stand-in")]));
}

proptest! {
    #[test]
    fn chunk_borders_change_nothing(
        olds in prop::collection::vec("[ab]{1,5}", 1..4),
        chunks in prop::collection::vec("[abc]{0,7}", 0..8),
    ) {
        let whole = chunks.concat();
        let (mut expected, mut rest) = (String::new(), whole.as_str());
        while !rest.is_empty() {
            let found = olds.iter().filter(|old| rest.starts_with(*old)).max_by_key(|it| it.len());
            let (taken, after) = rest.split_at(found.map_or(1, String::len));
            expected += &if found.is_some() { format!("<{taken}>") } else { taken.into() };
            rest = after;
        }
        let mut echoes = Swaps::default();
        olds.iter().for_each(|old| echoes.add(old.as_bytes(), format!("<{old}>").as_bytes()));
        let frames = chunks.into_iter().map(|chunk| Ok(Frame::data(Bytes::from(chunk))));
        let response = scrub::response(Response::new(StreamBody::new(stream::iter(frames))), echoes);
        prop_assert_eq!(text(response.into_body()), expected);
    }
}
