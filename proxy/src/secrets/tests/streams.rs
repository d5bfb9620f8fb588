//! Lengths, compression and gRPC.

use hyper::StatusCode;
use proptest::prelude::*;

use super::*;
use crate::secrets::coding::Encoder;
use crate::secrets::mask_stream::MAX_GATHERED_BYTES;

const GZIP: Pairs = &[("content-encoding", "gzip")];
const GRPC: Pairs = &[("content-type", "application/grpc"), ("grpc-encoding", "gzip")];

/// What a body gives before it stalls, ends or fails, and the failure.
async fn drain(mut body: Body) -> (Vec<u8>, Option<String>) {
    let mut data = Vec::new();
    loop {
        match tokio::time::timeout(std::time::Duration::from_secs(1), body.frame()).await {
            Ok(Some(Ok(frame))) => data.extend(frame.into_data().unwrap_or_default()),
            Ok(Some(Err(error))) => return (data, Some(error.to_string())),
            Ok(None) | Err(_) => return (data, None),
        }
    }
}

fn message(flags: u8, data: impl AsRef<[u8]>) -> Vec<u8> {
    let length = u32::try_from(data.as_ref().len()).unwrap();
    [&[flags][..], &length.to_be_bytes(), data.as_ref()].concat()
}

#[tokio::test]
async fn a_declared_length_is_kept_true() {
    let (fixture, padding) = (SecretFixture::new(), " ".repeat(MAX_GATHERED_BYTES));
    for (status, kind, padding, masked) in [
        (StatusCode::OK, "application/json", "", PLACEHOLDER),
        (StatusCode::OK, "application/json", &padding, PADDED),
        (StatusCode::OK, "application/x-protobuf", "", PADDED),
        (StatusCode::PARTIAL_CONTENT, "text/plain", "", PADDED),
    ] {
        let (echo, masked) = (format!("{padding}{VALUE}"), format!("{padding}{masked}"));
        let head = [("content-type", kind), ("content-length", &echo.len().to_string())];
        let mut echo = response(&head, whole(echo));
        *echo.status_mut() = status;
        let response = fixture.masker().response(echo).await.unwrap();
        assert_eq!(response.headers().get("content-length"), Some(&masked.len().into()));
        assert!(response.collect().await.unwrap().to_bytes() == masked, "{status} {kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_is_not_held_up_and_trailers_are_masked() {
    let (start, end) = VALUE.split_at(6);
    let trailers = Frame::trailers(headers(&[("x-echo", VALUE)]));
    let frames = [format!("data: {start}"), format!("{end} k3y\n\n"), "k3y".into()];
    let frames = frames.map(data_frame).into_iter().chain([trailers]).collect();
    let mut body = SecretFixture::new().receive(&[], stalled(frames)).await.unwrap();
    let mut next = || body.frame().now_or_never().unwrap().unwrap().unwrap();
    for expected in ["data: ", "stand-in k3y\n\n", "k3y"] {
        assert_eq!(next().into_data().unwrap(), expected);
    }
    assert_eq!(next().into_trailers().unwrap(), headers(&[("x-echo", PLACEHOLDER)]));

    let event = Encoder::new(Coding::Gzip).pass(format!("data: {VALUE}\n\n").as_bytes()).unwrap();
    let body = SecretFixture::new().receive(GZIP, stalled(vec![data_frame(event)])).await.unwrap();
    assert_eq!(gunzip(&drain(body.into_body()).await.0), b"data: stand-in\n\n");
}

#[tokio::test]
async fn a_compressed_echo_is_masked_and_a_clean_body_keeps_its_bytes() {
    let (fixture, text) = (SecretFixture::new(), format!("<{VALUE}>"));
    let members = [gzip(text.split_at(9).0), gzip(text.split_at(9).1)].concat();
    let deflated = |coding: Coding| coding.encode(text.as_bytes()).unwrap().to_vec();
    for (name, coding, data) in [
        ("gzip", Coding::Gzip, members),
        ("X-Gzip, identity", Coding::Gzip, deflated(Coding::Gzip)),
        ("deflate", Coding::Zlib, deflated(Coding::Zlib)),
        ("deflate", Coding::Zlib, deflated(Coding::Raw)),
    ] {
        for body in [whole(&data), chunked(&data, 1), chunked(&data, 1000)] {
            let masked = fixture.read(&[("content-encoding", name)], body).await;
            assert_eq!(coding.decode(masked, 100), Ok(Some("<stand-in>".into())), "{name}");
        }
    }
    for length in [100, 2 * MAX_GATHERED_BYTES] {
        let clean = gzip([noise(length), b"k3y/".into()].concat());
        assert!(fixture.read(GZIP, whole(&clean)).await == clean);
    }
}

#[tokio::test]
async fn a_long_compressed_body_of_declared_length_ends_before_its_echo() {
    let fixture = SecretFixture::new();
    let (start, end) = VALUE.split_at(12);
    let mut encoder = Encoder::new(Coding::Gzip);
    let first = encoder.pass(&[noise(2 * MAX_GATHERED_BYTES), start.into()].concat()).unwrap();
    let pieces = [first, encoder.end(end.as_bytes()).unwrap()].map(data_frame);
    let head = [("content-encoding", "gzip"), ("content-length", "999999")];
    let response = fixture.receive(&head, streamed(stream::iter(pieces))).await.unwrap();
    let (sent, failure) = drain(response.into_body()).await;
    assert_eq!(failure, Some(Withheld::Echo.to_string()));
    assert!(
        sent.len() > MAX_GATHERED_BYTES && memchr::memmem::find(&gunzip(&sent), b"k3y/").is_none()
    );
    assert!(fixture.details().last().unwrap().starts_with("the response was withheld"));
}

#[test]
fn a_bomb_is_decompressed_a_little_at_a_time() {
    let mut input = gzip(vec![0; 8 << 20]);
    assert_eq!(Coding::Gzip.decode(input.clone(), 4 << 20), Ok(None));
    let (mut decoder, mut total) = (crate::secrets::coding::Decoder::new(Coding::Gzip), 0);
    while !input.is_empty() {
        let step = decoder.step(&mut input).unwrap().len();
        assert!(step <= 128 << 10, "{step}");
        total += step;
    }
    assert_eq!(total, 8 << 20);
}

#[tokio::test]
async fn other_connections_get_turns_while_a_long_text_is_searched() {
    let (fixture, turns) = (SecretFixture::new(), std::cell::Cell::new(0));
    let text = |echo: &str| format!("{}{echo}", " ".repeat((1 << 20) - 9));
    let other = async {
        loop {
            turns.set(turns.get() + 1);
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        masked = fixture.read(GZIP, whole(gzip(text(VALUE)))) => {
            assert!(gunzip(&masked) == text(PLACEHOLDER).as_bytes());
        }
        () = other => {}
    }
    assert!(turns.get() >= 32, "{turns:?}");
}

#[tokio::test]
async fn an_echo_in_the_compressed_bytes_themselves_is_withheld() {
    let fixture = SecretFixture::new();
    let named = |text: &[u8]| {
        let builder = flate2::GzBuilder::new().filename(VALUE);
        let mut data = Vec::new();
        builder.read(text, flate2::Compression::fast()).read_to_end(&mut data).unwrap();
        data
    };
    let (short, long) = (named(b"clean"), named(&noise(2 * MAX_GATHERED_BYTES)));
    // By chance, this text is the start of a valid deflate stream.
    let key = "sk-i0VpEBOWfbZAVaBSo63bbH6x";
    let (deflate, text) = ([("content-encoding", "deflate")], format!(r#"{{"key":"{key}"}}"#));
    let refusal = SecretFixture::with_value(key).receive(&deflate, whole(text)).await.err();
    assert_eq!(refusal, Some(Withheld::Echo));
    assert_eq!(fixture.receive(GZIP, whole(&short)).await.err(), Some(Withheld::Echo));
    for (pairs, data) in [(GZIP, long.clone()), (GRPC, message(1, short)), (GRPC, message(1, long))]
    {
        let (sent, failure) =
            drain(fixture.receive(pairs, whole(data)).await.unwrap().into_body()).await;
        assert_eq!(failure, Some(Withheld::Echo.to_string()));
        assert_eq!(memchr::memmem::find(&sent, b"k3y/"), None);
    }
}

#[tokio::test]
async fn grpc_web_text_is_read_only_uncompressed() {
    let (fixture, kind) =
        (SecretFixture::new(), ("content-type", "application/grpc-web-text+proto"));
    let sent = fixture.send(&[kind, ("grpc-accept-encoding", "gzip")]).unwrap();
    assert_eq!(sent.get("grpc-accept-encoding").unwrap(), "identity");
    let [echo, masked] = [VALUE, PADDED].map(|it| BASE64_STANDARD.encode(message(0, it)));
    assert_eq!(fixture.read(&[kind], whole(echo)).await, masked);
    let echo = whole(BASE64_STANDARD.encode(message(1, gzip(VALUE))));
    let refusal = fixture.receive(&[kind, ("grpc-encoding", "gzip")], echo).await.err();
    assert_eq!(refusal, Some(Withheld::Malformed("uncompressed gRPC-Web text")));
}

#[tokio::test]
async fn what_cannot_be_read_is_withheld() {
    let fixture = SecretFixture::new();
    for (name, value, why) in [
        ("content-encoding", "br", "its content-encoding is \"br\""),
        ("content-encoding", "gzip, gzip", "its content-encoding is \"gzip, gzip\""),
        ("content-encoding", VALUE, "its content-encoding is \"stand-in\""),
        ("content-encoding", "gzip", "it is not valid gzip"),
        ("transfer-encoding", "gzip, chunked", "its transfer-encoding is \"gzip\""),
    ] {
        let refusal =
            fixture.receive(&[(name, value)], whole(VALUE)).await.err().unwrap().to_string();
        assert!(refusal.starts_with(why), "{refusal}");
        assert!(fixture.details().last().unwrap().ends_with(&refusal));
        assert!(
            fixture.receive(&[(name, value)], whole("")).await.is_ok(),
            "as the answer to a HEAD"
        );
    }
    assert_eq!(fixture.read(&[("content-encoding", "UTF-8")], whole(VALUE)).await, PLACEHOLDER);
    let grpc = ("content-type", "application/grpc");
    let refusal = fixture.receive(&[grpc, ("grpc-encoding", "snappy")], whole("x")).await.err();
    assert_eq!(refusal, Some(Withheld::Unknown("grpc-encoding", "snappy".into())));
    for data in [message(1, gzip(VALUE)), VALUE.into()] {
        let (sent, failure) =
            drain(fixture.receive(&[grpc], whole(data)).await.unwrap().into_body()).await;
        assert!(sent.is_empty() && failure.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_messages_are_masked_and_none_waits_for_the_next() {
    let fixture = SecretFixture::new();
    let stream = |echo: &str| {
        let clean = [message(0, ""), message(1, gzip("clean")), message(0, "ends in k3y")];
        [message(0, echo), message(1, gzip(echo)), clean.concat()].concat()
    };
    for size in [1, 4, 1000] {
        let frames = stream(VALUE).chunks(size).map(data_frame).collect();
        let response = fixture.receive(GRPC, stalled(frames)).await.unwrap();
        assert_eq!(drain(response.into_body()).await, (stream(PADDED), None));
    }
    for long in [noise(2 * MAX_GATHERED_BYTES), vec![0; 2 * MAX_GATHERED_BYTES]] {
        let clean = message(1, gzip(&long));
        assert!(fixture.read(GRPC, whole(&clean)).await == clean);
        let echo = whole(message(1, gzip([long, VALUE.into()].concat())));
        let (_, failure) = drain(fixture.receive(GRPC, echo).await.unwrap().into_body()).await;
        assert_eq!(failure, Some(Withheld::Echo.to_string()));
    }
}

proptest! {
    #[test]
    fn damaged_compression_is_an_error_and_no_panic(
        coding in prop::sample::select(&[Coding::Gzip, Coding::Zlib, Coding::Raw][..]),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut data = coding.encode(VALUE.repeat(9).as_bytes()).unwrap().to_vec();
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut data) = *byte);
        prop_assert!(matches!(coding.decode(data.into(), 1 << 20), Ok(Some(_)) | Err(Withheld::Malformed(_))));
    }
}
