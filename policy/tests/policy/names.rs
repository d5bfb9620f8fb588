use std::net::IpAddr;

use outgate_policy::{Hostname, InvalidHostname, escape};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{host, seeded};

#[test]
fn people_may_type_unicode_but_the_wire_may_not() {
    assert_eq!(host("MÜNCHEN。Test.").as_str(), "xn--mnchen-3ya.test");
    assert_eq!(
        Hostname::from_wire("münchen.test".as_bytes()),
        Err(InvalidHostname::Character(0xc3))
    );
    assert_eq!(Hostname::from_wire(b"_Sip._TCP.test."), Ok(host("_sip._tcp.test")));
}

#[test]
fn malformed_names_are_refused() {
    use InvalidHostname::{Character, Empty, EmptyLabel};
    for (name, why) in [
        ("", Empty),
        (".", Empty),
        ("a..test", EmptyLabel),
        (".a.test", EmptyLabel),
        ("a.test..", EmptyLabel),
        ("[a.test]", Character(b'[')),
        ("a\0.test", Character(0)),
        ("a\r.test", Character(b'\r')),
        ("a%2e.test", Character(b'%')),
        ("*.test", Character(b'*')),
        ("a.test:443", Character(b':')),
        (" a.test", Character(b' ')),
        ("::1", Character(b':')),
    ] {
        assert_eq!(Hostname::from_wire(name.as_bytes()), Err(why), "{name:?}");
        assert_eq!(name.parse::<Hostname>(), Err(why), "{name:?}");
    }
    let dotted = Hostname::from_labels([&b"a.b"[..], b"test"].into_iter());
    assert_eq!(dotted, Err(InvalidHostname::Character(b'.')));
    assert_eq!(Hostname::from_labels([].into_iter()), Err(InvalidHostname::Empty));
}

#[test]
fn addresses_in_any_base_are_not_names() {
    for name in
        ["192.0.2.1", "3221225985", "0xC0000201", "0300.0.02.01", "192.0x201", "1.", "１.２"]
    {
        assert_eq!(name.parse::<Hostname>(), Err(InvalidHostname::Address), "{name}");
    }
    assert!("192.0.2.1.test".parse::<Hostname>().is_ok());
}

#[test]
fn lengths_are_those_of_dns() {
    let name = |last: usize| format!("{0}.{0}.{0}.{1}", "a".repeat(63), "b".repeat(last));
    assert_eq!(host(&name(61)).as_str().len(), 253);
    assert_eq!(name(62).parse::<Hostname>(), Err(InvalidHostname::TooLong));
    assert_eq!("a".repeat(64).parse::<Hostname>(), Err(InvalidHostname::LongLabel));
}

#[test]
fn escaping_is_unambiguous_and_bounded() {
    assert_eq!(escape(b"a \x1b[2J\\x00\xff"), r"a \x1b[2J\x5cx00\xff");
    assert_eq!(escape(&[b'a'; 1000]), "a".repeat(256) + "...");
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn dns_tls_and_people_agree(name in r"[a-cA-CxX0-2_*.% -]{0,12}") {
        let wire = Hostname::from_wire(name.as_bytes()).ok();
        let labels = name.strip_suffix('.').unwrap_or(&name).split('.').map(str::as_bytes);
        prop_assert_eq!(&wire, &Hostname::from_labels(labels).ok());
        prop_assert_eq!(&wire, &name.parse().ok());
    }

    #[test]
    fn case_and_a_trailing_dot_are_nothing(name in r"([a-z0-9_-]{1,20}\.){0,5}[a-z]{1,9}") {
        let loud = name.to_uppercase() + ".";
        prop_assert_eq!(Hostname::from_wire(loud.as_bytes()).unwrap().to_string(), name);
    }

    #[test]
    fn whatever_parses_is_in_normal_form(text in r"[a-zA-Z0-9.ßüİ。．＊１\u{ad}\u{200d}]{1,8}|\PC{0,8}") {
        if let Ok(name) = text.parse::<Hostname>() {
            let normal = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_' | '.');
            prop_assert!(name.as_str().chars().all(normal));
            prop_assert_eq!(name.as_str().parse::<IpAddr>().ok(), None);
            prop_assert_eq!(Hostname::from_wire(name.as_str().as_bytes()), Ok(name));
        }
    }

    #[test]
    fn any_bytes_are_read_and_escaped_safely(bytes in vec(any::<u8>(), 0..300)) {
        let shown = Hostname::from_wire(&bytes).map_or_else(|e| e.to_string(), |n| n.to_string());
        prop_assert!((shown + &escape(&bytes)).bytes().all(|byte| matches!(byte, b' '..=b'~')));
    }
}
