//! The spellings of an echo.

use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use proptest::prelude::*;

use super::*;

const BINARY: Pairs = &[("content-type", "application/octet-stream")];

fn spell(text: &str, escape: impl Fn(usize, char) -> String) -> String {
    text.chars().enumerate().map(|(place, letter)| escape(place, letter)).collect()
}

fn percent(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn json(text: &str) -> String {
    let quoted = serde_json::to_string(text).unwrap();
    quoted.get(1..quoted.len() - 1).unwrap().replace('/', r"\/")
}

#[tokio::test]
async fn escapes_hide_no_echo_however_it_is_cut() {
    for value in [VALUE, r"a\\b\/%41&amp;\", "%2Fnaïve-🔑-key"] {
        let fixture = SecretFixture::with_value(value);
        let html = value.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;");
        let utf16 = |it: char| {
            it.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
        };
        for spelling in [
            value.into(),
            percent(value),
            percent(&percent(value).replace('+', "%20")),
            value.bytes().map(|byte| format!("%{byte:02x}")).collect(),
            value.replace('/', "%2f"),
            json(value),
            json(&json(value)),
            spell(value, |_, it| utf16(it)),
            spell(value, |at, it| if at % 2 == 0 { utf16(it) } else { it.into() }),
            spell(value, |_, it| format!("&#{};", u32::from(it))),
            spell(value, |_, it| format!("&#x{:X};", u32::from(it))),
            html.replace('/', "&sol;").replace('+', "&plus;"),
            json(&html).replace('&', r"\u0026"),
            percent(&json(value)),
            percent(&percent(&json(value)).replace('+', "%20")),
            percent(&spell(value, |_, it| utf16(it))),
            percent(&html),
            json(value).replace('&', "&amp;").replace('/', "&#x2F;").replace('"', "&quot;"),
        ] {
            let text = format!("100% [{spelling}] &");
            for size in [1, 2, 7, 1000] {
                let masked = fixture.read(&[], chunked(&text, size)).await;
                assert_eq!(masked, "100% [stand-in] &", "{spelling} by {size}");
                let masked = fixture.read(BINARY, chunked(&text, size)).await;
                assert_eq!(masked, format!("100% [{PLACEHOLDER:0<0$}] &", spelling.len()));
            }
        }
    }
}

#[tokio::test]
async fn base64_and_hex_decode_to_the_placeholder() {
    let fixture = SecretFixture::new();
    for (before, after) in ["", "a", "ab"].into_iter().flat_map(|it| [(it, ""), (it, "?rest")]) {
        let [echo, masked] = [VALUE, PADDED].map(|it| format!("{before}{it}{after}"));
        for engine in [BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            let (echo, masked) = (engine.encode(&echo), engine.encode(&masked));
            assert_eq!(fixture.read(&[], whole(&echo)).await, masked);
            assert_eq!(fixture.read(&[], whole(json(&echo))).await, json(&masked));
            assert_eq!(fixture.read(&[], whole(echo.replace('+', "%2B"))).await, masked);
        }
    }
    for echo in [hex::encode(VALUE), hex::encode_upper(VALUE)] {
        assert_eq!(fixture.read(&[], chunked(echo, 3)).await, hex::encode(PLACEHOLDER));
    }
}

#[tokio::test]
async fn base64_is_found_across_lines_and_holds_up_none() {
    let (fixture, encoded) = (SecretFixture::new(), BASE64_STANDARD.encode(VALUE));
    for (cut, line_break) in
        (1..encoded.len()).flat_map(|it| [(it, "\n"), (it, "\r\n"), (it, r"\n")])
    {
        let (first, second) = encoded.split_at(cut);
        let lines = [data_frame(format!("{first}{line_break}")), data_frame(second)];
        let masked = fixture.read(&[], streamed(stream::iter(lines))).await;
        let masked = String::from_utf8_lossy(&masked).replace(line_break, "");
        assert!(!masked.contains(encoded.split_at(8).1), "{masked}");
    }
    let line = format!("a line that ends in {}\n", encoded.split_at(2).0);
    let mut body = fixture.receive(&[], stalled(vec![data_frame(&line)])).await.unwrap();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), line);
}

#[tokio::test]
async fn each_echo_is_counted_and_none_is_quoted() {
    let fixture = SecretFixture::new();
    fixture.read(&[("location", &format!("/?k={}", percent(VALUE)))], whole(VALUE.repeat(4))).await;
    let records = fixture.records.take();
    let counts: Vec<_> = records.iter().map(|entry| entry.count).collect();
    assert_eq!(counts, [None, None, Some(3)]);
    assert!(records.iter().all(|it| it.action == Some(Action::Echo) && it.verdict.is_none()));
    assert!(!serde_json::to_string(&records).unwrap().contains("k3y"));
}

proptest! {
    #[test]
    fn chunk_borders_change_nothing(
        value in "[ab%&]{4,5}",
        text in "([ab%&c\n]|%61|%25|&#98;|&amp;){0,40}",
        size in 1..9_usize,
    ) {
        let fixture = SecretFixture::with_value(&value);
        let read = |pairs, size| fixture.read(pairs, chunked(&text, size)).now_or_never().unwrap();
        prop_assert_eq!(read(&[], size), read(&[], 1000));
        prop_assert_eq!(read(BINARY, size).len(), text.len());
        prop_assert!(!String::from_utf8_lossy(&read(&[], size)).contains(&value));
    }
}
