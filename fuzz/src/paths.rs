//! Request rules, beside a plain matcher and several servers' ways to read a path.

use jiff::Timestamp;
use outgate_policy::{Guard, Judge, Policy, Protocol, Request, Source};
use percent_encoding::percent_decode;
use serde_json::json;

use crate::{Target, texts};

pub(crate) const TARGET: Target =
    Target { name: "paths", check, seeds, max_bytes: 160, uses_files: false };

/// The input is a pattern and some paths, a line each.
fn check(input: &[u8]) -> Option<()> {
    let (pattern, paths) = str::from_utf8(input).ok()?.split_once('\n')?;
    let rule = |host| json!({ "host": host, "http": [{ "path": pattern }] }).to_string();
    let sources =
        [Source::allow(&rule(LISTED)), Source::allow(FILTERED), Source::deny(&rule(FILTERED))];
    let policy = &Policy::compile(&sources).ok()?;
    let judge = Judge { policy, ceiling: None, guard: &Guard::default(), now: Timestamp::MIN };

    let pattern = decoded(pattern.trim().as_bytes());
    for path in paths.lines() {
        let request = Request { method: "GET", path, query: None, overrides: &[], body: None };
        let [is_listed, is_spared] = [LISTED, FILTERED].map(|host| {
            let host = host.parse().expect("it is a name");
            judge.request(&host, 443, Protocol::Tls, &request).is_ok()
        });
        let served = served(path.as_bytes());
        for reading in &served {
            let (matches, reading) = (glob(&pattern, reading), reading.escape_ascii());
            assert!(matches || !is_listed, "{path} is allowed, and may be {reading}");
            assert!(!matches || !is_spared, "{path} is not denied, and may be {reading}");
        }
        let is_plain = path.starts_with('/')
            && !input.contains(&b'%')
            && !path.contains(['?', '#', '\0'])
            && served.iter().all(|reading| reading == path.as_bytes());
        assert!(is_listed || !is_plain || !glob(&pattern, path.as_bytes()), "{path} is refused");
    }
    Some(())
}

/// The path as it is routed by a server that only decodes, one that decodes and then tidies, one
/// that first drops parameters, and one that first tidies as URL parsers do.
fn served(path: &[u8]) -> [Vec<u8>; 4] {
    let bare = segments(path).map(|it| it.split(|&byte| byte == b';').next().unwrap_or_default());
    let turned: Vec<_> = path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect();
    [
        decoded(path),
        tidied(&decoded(path), true, <[u8]>::to_vec),
        tidied(&decoded(&Vec::from_iter(bare).join(&b'/')), true, <[u8]>::to_vec),
        decoded(&tidied(&turned, false, decoded)),
    ]
}

fn tidied(path: &[u8], merges_slashes: bool, read: fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let (mut kept, mut ends_in_slash) = (vec![&b""[..]], false);
    for segment in segments(path).skip(1) {
        ends_in_slash = true;
        match &read(segment)[..] {
            b".." => kept.truncate(1.max(kept.len() - 1)),
            b"." => {}
            b"" if merges_slashes => {}
            _ => {
                kept.push(segment);
                ends_in_slash = false;
            }
        }
    }
    kept.extend(ends_in_slash.then_some(&b""[..]));
    kept.join(&b'/')
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

fn decoded(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// By a table of which ends of the pattern match which ends of the text.
pub(crate) fn glob(pattern: &[u8], text: &[u8]) -> bool {
    let mut table = vec![vec![false; text.len() + 1]; pattern.len() + 1];
    table[pattern.len()][text.len()] = true;
    for p in (0..pattern.len()).rev() {
        for t in (0..=text.len()).rev() {
            table[p][t] = match (&pattern[p..], text.get(t)) {
                ([b'*', b'*', ..], next) => table[p + 2][t] || next.is_some() && table[p][t + 1],
                ([b'*', ..], next) => {
                    table[p + 1][t] || next.is_some_and(|&byte| byte != b'/') && table[p][t + 1]
                }
                ([b'/', b'*', b'*', b'/', ..], _) if table[p + 3][t] => true,
                (rest, next) => rest.first() == next && table[p + 1][t + 1],
            };
        }
    }
    table[0][0]
}

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "/open/**\n/open/a\n/open/../shut\n/open/a%2Fb/../../shut\n/open/%2e%2e/shut",
        "/a/*/c\n/a/b/c\n/a/b;x/c\n/a//c\n/a/b\\..\\d/c\n/a/..;/c",
        "/**/x*.json\n/x.json\n/a/b/xy.json\n/a/./x%00.json",
        "/a%20b/*\n/a%20b/c\n/%61%20b/%252e\n/a%20b/@s%2Fn",
    ])
}

const LISTED: &str = "listed.test";
const FILTERED: &str = "filtered.test";
