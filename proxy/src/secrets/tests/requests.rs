//! What leaves for the host.

use super::*;
use crate::secrets::fill::MAX_USES;

#[test]
fn only_its_host_gets_the_value_and_a_placeholder_that_stays_is_recorded() {
    let (fixture, bearer) = (SecretFixture::new(), [("authorization", "Bearer stand-in")]);
    let filled = format!("Bearer {VALUE}");
    for (to, line, sent, why) in [
        ((HOST, true), "GET /", filled.as_str(), None),
        (
            (HOST, true),
            "GET /?key=stand-in",
            &filled,
            Some("not the path or the query, without in=path or in=query"),
        ),
        (
            (HOST, true),
            "GET /botstand-in/send",
            &filled,
            Some("not the path or the query, without in=path or in=query"),
        ),
        ((HOST, false), "GET /", "Bearer stand-in", Some("only over HTTPS")),
        (("a.api.example.test", true), "GET /", "Bearer stand-in", Some(HOST)),
    ] {
        let (headers, _) = fixture.send_to(to, line, &bearer, "").unwrap();
        assert_eq!(headers.get("authorization").unwrap(), sent);
        assert!(!format!("{headers:?}").contains("k3y"));
        let details = fixture.details();
        assert_eq!(details.len(), usize::from(why.is_some()), "{line}");
        assert!(details.iter().zip(why).all(|(detail, why)| detail.ends_with(why)), "{details:?}");
    }
    fixture
        .send_to((HOST, false), "GET /", &[("authorization", &basic("git:stand-in"))], "")
        .unwrap();
    assert_eq!(fixture.details().len(), 1);
}

#[tokio::test]
async fn basic_credentials_are_filled_and_their_echo_is_undone() {
    let (fixture, theirs, ours) =
        (SecretFixture::new(), basic("git:stand-in"), basic(&format!("git:{VALUE}")));
    let sent = fixture.send_to((HOST, true), "GET /", &[("authorization", &theirs)], "");
    let (sent, masker) = sent.unwrap();
    assert_eq!(sent.get("authorization").unwrap(), &ours);
    let echo = [("x-echo", ours.as_str()), ("an-older-value", "1")];
    let echo = response(&echo, whole(format!("{ours} an-older-value")));
    let (head, body) = masker.unwrap().response(echo).await.unwrap().into_parts();
    assert_eq!(head.headers, headers(&[("x-echo", &theirs)]));
    assert_eq!(body.collect().await.unwrap().to_bytes(), format!("{theirs} stand-in"));
}

#[test]
fn a_request_is_refused_without_a_value_or_with_too_many_uses() {
    let lost = SecretFixture::with_value("");
    assert_eq!(lost.send(&[("x-key", PLACEHOLDER)]), Err(Reason::SecretUnavailable));
    assert!(lost.send(&[("accept", "*/*")]).is_ok());
    let uses = |count| SecretFixture::new().send(&[("x-key", &PLACEHOLDER.repeat(count))]).err();
    assert_eq!([uses(MAX_USES), uses(MAX_USES + 1)], [None, Some(Reason::MalformedRequest)]);
}

#[test]
fn an_exclusive_secret_admits_no_other_credential() {
    let mut fixture = SecretFixture::new();
    for (name, value, passes) in [
        ("authorization", "Bearer stand-in", true),
        ("authorization", "Api-Key stand-in", true),
        ("authorization", "Token token=\"stand-in\"", true),
        ("authorization", "key=stand-in", true),
        ("authorization", &basic("x-access-token:stand-in"), true),
        ("authorization", &basic("build.robot@mail.example.com:stand-in"), true),
        ("authorization", &basic("robot$a-project+its-builder:stand-in"), true),
        ("authorization", &basic("0f8fad5b-d9cb-469f-a165-70867728950e:stand-in"), true),
        ("authorization", &basic("stand-in:"), true),
        ("x-api-key", "stand-in", true),
        ("authorization", "Bearer theirs", false),
        ("authorization", "Bearer theirs stand-in", false),
        ("authorization", "Token token=theirs, other=stand-in", false),
        ("authorization", &basic("stand-in:theirs"), false),
        ("authorization", &basic("their-token-as-the-user:stand-in"), false),
        ("x_api_key", "theirs", false),
    ] {
        let refusal = fixture.send(&[("authorization", "token stand-in"), (name, value)]).err();
        assert_eq!(refusal, (!passes).then_some(Reason::ForeignCredential), "{name}: {value}");
    }
    let cookies = [("cookie", "session=theirs; key=stand-in; __cf_bm=a.b; __cf=1, session=theirs")];
    let sent = fixture.send(&cookies).unwrap();
    assert_eq!(sent.get("cookie").unwrap(), &format!("key={VALUE}; __cf_bm=a.b"));
    assert_eq!(fixture.details(), [COOKIE_REMOVED]);

    fixture.secrets.iter_mut().for_each(|secret| secret.exclusive = false);
    let theirs = [("authorization", "Bearer theirs"), ("cookie", "session=theirs")];
    assert_eq!(fixture.send(&theirs), Ok(headers(&theirs)));
}

#[test]
fn only_what_we_can_read_is_offered() {
    let extensions = "sec-websocket-extensions";
    for (name, offered, sent) in [
        ("accept-encoding", "gzip,deflate", Some("gzip,deflate")),
        ("accept-encoding", "br, GZIP;q=0.5, zstd, *", Some("GZIP;q=0.5")),
        ("accept-encoding", "br", Some("identity")),
        ("grpc-accept-encoding", "identity,snappy,gzip", Some("identity, gzip")),
        ("te", "gzip, trailers", Some("trailers")),
        (extensions, "x-zip, permessage-deflate; a", Some("permessage-deflate; a")),
        (extensions, "x-webkit-deflate-frame", None),
    ] {
        let headers = SecretFixture::new().send(&[(name, offered)]).unwrap();
        assert_eq!(headers.get(name).map(|it| it.to_str().unwrap()), sent);
    }
    let range =
        SecretFixture::new().send(&[("range", "bytes=9-"), ("accept-encoding", "gzip")]).unwrap();
    assert_eq!(range.get("accept-encoding").unwrap(), "identity");
}

#[test]
fn a_value_in_a_url_completes_no_escape_and_is_not_searched_for_other_placeholders() {
    let places = vec![SecretPlace::Path, SecretPlace::Query(None)];
    let usage = Usage { places, ..Usage::default() };
    let own = SecretConfig { usage, ..SecretFixture::with_value("Abcdefgh-1").secrets.remove(0) };
    let guess =
        SecretConfig { name: "GUESS".into(), placeholder: "Abcdefgh".into(), ..own.clone() };
    for (sent, expected) in [
        ("/%2Fstand-in?k=a%20stand-in", "/%2FAbcdefgh-1?k=a%20Abcdefgh-1"),
        ("/%stand-in?k=%4stand-in&j=%254stand-in", "/%stand-in?k=%4stand-in&j=%254stand-in"),
    ] {
        let mut uri = sent.parse().unwrap();
        let names = url::fill(&[own.clone(), guess.clone()], &mut uri).unwrap();
        assert_eq!((&*uri.to_string(), names.iter().any(|it| &**it == "GUESS")), (expected, false));
    }
}
