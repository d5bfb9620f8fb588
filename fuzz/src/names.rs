//! Names, patterns, and the other words that people type.

use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::str::FromStr;

use jiff::Timestamp;
use outgate_api::chain::UpstreamProxy;
use outgate_policy::{
    Destination, Guard, Hostname, Judge, NamePattern, Policy, Reason, Source, escape, one_line_rule,
};
use outgate_runner::image::Reference;

use crate::{Target, assert_harmless, assert_printable, texts};

pub(crate) const TARGET: Target =
    Target { name: "names", check, seeds, max_bytes: 400, uses_files: false };

/// The input is a name, and on a second line a pattern or any other word.
fn check(input: &[u8]) -> Option<()> {
    let mut lines = input.splitn(2, |&byte| byte == b'\n');
    let (wire, word) = (lines.next()?, lines.next().unwrap_or_default());
    assert_printable(&escape(wire));
    let name = Hostname::from_wire(wire).ok();
    if let Some(name) = &name {
        assert_normal(name);
        assert!(
            name.as_str().as_bytes().eq_ignore_ascii_case(wire.strip_suffix(b".").unwrap_or(wire))
        );
    }

    let word = str::from_utf8(word).ok()?;
    let read = [
        word.parse().ok().map(|typed| assert_normal(&typed)),
        reads_back::<Destination>(word),
        reads_back::<UpstreamProxy>(word),
        reads_back::<Reference>(word),
        rule(word),
        name.and_then(|name| pattern(word, &name)),
    ];
    read.into_iter().flatten().next()
}

fn assert_normal(name: &Hostname) {
    let text = name.as_str();
    assert!(text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.')));
    assert!(text.len() <= 253 && text.split('.').all(|label| (1..=63).contains(&label.len())));
    assert_eq!((text.parse::<IpAddr>().ok(), text.parse::<u32>().ok()), (None, None));
    assert_eq!(text.parse().as_ref(), Ok(name));
}

fn reads_back<T: FromStr<Err: Debug> + Display>(word: &str) -> Option<()> {
    let written = word.parse::<T>().ok()?.to_string();
    assert_eq!(written.parse::<T>().expect("what we write, we read").to_string(), written);
    Some(())
}

/// Grants are revoked by their normal spelling, so it must mean the same and be its own.
fn rule(word: &str) -> Option<()> {
    let normal = one_line_rule(word).inspect_err(|it| assert_harmless(&it.to_string())).ok()?;
    assert_eq!(one_line_rule(&normal).ok().as_ref(), Some(&normal));
    Some(())
}

/// The lone matcher, the policy's index and the plainest reading of the language agree.
fn pattern(word: &str, name: &Hostname) -> Option<()> {
    let matches = word.parse::<NamePattern>().ok()?.matches(name.as_str());
    if word.is_ascii() {
        let word = word.to_ascii_lowercase();
        assert_eq!(matches, plainly_matches(word.trim_end_matches('.'), name.as_str()));
    }
    let policy = &Policy::compile(&[Source::allow(word)]).ok()?;
    let judge = Judge { policy, ceiling: None, guard: &Guard::default(), now: Timestamp::MIN };
    match judge.lookup(name) {
        Ok(_) => assert!(matches, "{word} opens {name}"),
        Err(denial) => assert!(!matches || denial.reason != Reason::NoRule, "{word} misses {name}"),
    }
    Some(())
}

fn plainly_matches(pattern: &str, name: &str) -> bool {
    let is = |base: &str, name: &str| crate::paths::glob(&slashed(base), &slashed(name));
    let is_below = |base| name.match_indices('.').any(|(dot, _)| is(base, &name[dot + 1..]));
    match (pattern.strip_prefix("*."), pattern.strip_prefix('.')) {
        (Some(base), _) => is_below(base),
        (None, Some(base)) => is(base, name) || is_below(base),
        (None, None) => pattern == "*" || is(pattern, name),
    }
}

fn slashed(name: &str) -> Vec<u8> {
    name.replace('.', "/").into()
}

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "A.b.Example.test.\n*.example.test",
        "api-7.eu.example.test\n.api-*.*.example.test",
        "xn--bcher-kva.test\nbücher.test",
        "0x7f.1\nudp://[2001:db8::/32]:53,6000-6010",
        "a.test\nhttps://a.test:8443/path?query",
        "a.test\n{host: a.test, ports: [22], private: [10.0.0.0/8], id: x}",
        "a.test\nhttp://user:pass%20word@[2001:db8::1]:3128/",
        "a.test\nregistry.example.com:5000/team/agent:1.2",
    ])
}
