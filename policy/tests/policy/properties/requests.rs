//! Random `http` and `git` rules, asked about every short request.

use std::net::SocketAddr;

use outgate_policy::{Change, Diff, Mode, Protocol, Request, Verdict};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{at, check_copies};
use crate::{Case, host, seeded};

/// Whether it is a deny, and its text.
type Rule = (bool, String);

/// The manual, read literally.
fn naive(pattern: &[u8], text: &[u8]) -> bool {
    let splits = || (0..=text.len()).map(|at| text.split_at(at));
    match pattern {
        [] => text.is_empty(),
        [b'/', b'*', b'*', rest @ ..] if rest.starts_with(b"/") && naive(rest, text) => true,
        [b'*', b'*', rest @ ..] => splits().any(|(_, left)| naive(rest, left)),
        [b'*', rest @ ..] => {
            splits().any(|(used, left)| !used.contains(&b'/') && naive(rest, left))
        }
        [first, rest @ ..] => text.first() == Some(first) && naive(rest, &text[1..]),
    }
}

fn pattern() -> impl Strategy<Value = String> {
    "(/(a|b|\\*|\\*\\*|a\\*|\\*\\*b)){1,3}"
}

fn rule() -> impl Strategy<Value = Rule> {
    let http = || {
        (select(&["", "methods: GET, ", "methods: [GET, POST], "][..]), pattern())
            .prop_map(|(methods, path)| format!("http: {{{methods}path: '{path}'}}"))
    };
    let git = "git: \\{repo: '(a|b|\\*)'(, push: 'refs/(a|b|\\*)')?\\}";
    let place = || "host: '(a|\\*)\\.test'(|||, ports: 80|, ports: \\[443, 444\\])";
    let expiry = "(|||, expires: '1970-01-01T00:00:01Z')";
    let plain = "'(a.test|a.test:444|tcp://a.test|udp://a.test:443|tcp://0.0.0.0/0:80,443,444)'"
        .replace('.', "\\.");
    prop_oneof![
        4 => (place(), prop_oneof![http(), git], expiry)
            .prop_map(|(place, list, expiry)| (false, format!("{{{place}, {list}{expiry}}}"))),
        2 => (place(), http()).prop_map(|(place, list)| (true, format!("{{{place}, {list}}}"))),
        3 => proptest::string::string_regex(&plain).unwrap().prop_map(|text| (false, text)),
    ]
}

fn case(rules: &[Rule], mode: Mode) -> Case {
    let list =
        |deny| Vec::from_iter(rules.iter().filter(|it| it.0 == deny).map(|it| &*it.1)).join(", ");
    Case::new(&format!("mode: {mode}\nallow: [{}]\ndeny: [{}]", list(false), list(true)))
}

/// Whether each attempt of the small world passes at this second.
fn passes(case: &Case, second: i64) -> Vec<(String, bool)> {
    let judge = outgate_policy::Judge { now: at(second), ..case.judge() };
    let name = host("a.test");
    let mut all = Vec::new();
    for port in [80, 443, 444] {
        for &spoken in Protocol::ALL {
            let connects = judge.name(&name, port, spoken).is_ok();
            all.push((format!("{spoken} {port}"), connects));
            if spoken != Protocol::Udp {
                let permit =
                    judge.address(SocketAddr::from(([11, 0, 0, 1], port)), spoken, Some(&name));
                all.push((format!("claimed {spoken} {port}"), permit.is_ok()));
            }
            if matches!(spoken, Protocol::Tcp | Protocol::Udp) {
                continue;
            }
            for (method, path) in
                ["GET", "POST", "PUT"].into_iter().flat_map(|it| PATHS.map(|path| (it, path)))
            {
                let request = Request { method, path, query: None, overrides: &[], body: None };
                let request_decision = judge.request(&name, port, spoken, &request).ok();
                assert!(connects || request_decision.is_none());
                for pushed in ["refs/a", "refs/c"] {
                    let ok = request_decision
                        .as_ref()
                        .is_some_and(|it| it.push.iter().all(|it| it.allows(pushed)));
                    all.push((format!("{spoken} {port} {method} {path} {pushed}"), ok));
                }
            }
        }
    }
    all
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn matching_agrees_with_a_naive_matcher(pattern in pattern(), paths in vec("(/[ab]{1,2}){1,4}/?", 20)) {
        let case = Case::new(&format!("allow: {{host: a.test, http: {{path: '{pattern}'}}}}"));
        for path in paths {
            let expected = naive(pattern.as_bytes(), path.as_bytes());
            prop_assert_eq!(case.request_decision(&format!("GET {path}")).is_ok(), expected, "{}", path);
        }
    }

    #[test]
    fn what_an_allow_takes_for_a_path_a_deny_does_too(
        pattern in pattern(),
        path in "/(a|b|/|/|\\.\\.|\\.|%2e|%2F|%25|%|;|\\\\|é){0,10}",
    ) {
        let rule = format!("{{host: a.test, http: {{path: '{pattern}'}}}}");
        let passes = |yaml: String| Case::new(&yaml).request_decision(&format!("GET {path}")).is_ok();
        let (listed, spared) = (passes(format!("allow: {rule}")), passes(format!("allow: a.test\ndeny: {rule}")));
        prop_assert!(!(listed && spared));
        prop_assert!(!listed || naive(pattern.as_bytes(), path.as_bytes()));
    }

    #[test]
    fn writing_and_serialising_keep_the_meaning(rules in vec(rule(), 0..5)) {
        check_copies(&case(&rules, Mode::Enforce))?;
    }

    #[test]
    fn no_request_exceeds_a_ceiling(
        own in vec(rule(), 0..4), ceiling in vec(rule(), 0..4), mode in select(Mode::ALL),
    ) {
        // A range of the ceiling consents to a name only once its address is known.
        let ceiling: Vec<_> = ceiling.into_iter().filter(|it| !it.1.contains("0.0.0.0")).collect();
        let capped = Case { ceiling: Some(case(&ceiling, mode).policy), ..case(&own, mode) };
        let apart = passes(&case(&own, mode), 0).into_iter().zip(passes(&case(&ceiling, Mode::Enforce), 0));
        for ((attempt, together), (own, ceiling)) in passes(&capped, 0).into_iter().zip(apart) {
            prop_assert_eq!(together, own.1 && ceiling.1, "{}", attempt);
        }
    }

    #[test]
    fn no_gained_request_is_missed(
        kept in vec(rule(), 0..4), old in vec(rule(), 0..2), new in vec(rule(), 0..2),
        mode in select(&[Mode::Enforce, Mode::Enforce, Mode::Audit][..]),
    ) {
        let courts = [old, new].map(|own| case(&[kept.clone(), own].concat(), mode));
        for (old, new) in [(&courts[0], &courts[1]), (&courts[1], &courts[0])] {
            let wider = Diff::between(&old.policy, &new.policy, &old.guard, at(0)).wider;
            for second in [0, 1] {
                let by_then = |it: &Change| matches!(it, Change::Access(it) if it.from.is_none_or(|from| from <= at(second)));
                if !wider.iter().any(by_then) {
                    for ((attempt, before), (_, after)) in passes(old, second).into_iter().zip(passes(new, second)) {
                        prop_assert!(before || !after, "missed {} at second {}", attempt, second);
                    }
                }
            }
        }
    }

    #[test]
    fn an_allow_without_requests_never_voids_a_restriction(rules in vec(rule(), 1..5)) {
        let narrow = case(&rules, Mode::Enforce);
        let wide = case(&[rules, vec![(false, "'tcp://*'".into())]].concat(), Mode::Enforce);
        for line in PATHS.map(|path| format!("POST {path}")) {
            if narrow.request_decision(&line).is_err_and(|it| it.rule.is_some()) {
                prop_assert_eq!(wide.request_decision(&line).err().map(|it| it.verdict), Some(Verdict::Deny));
            }
        }
    }
}

const PATHS: [&str; 11] = [
    "/a",
    "/b",
    "/c",
    "/ab",
    "/a/",
    "/a/b",
    "/b/a/b",
    "/a/../b",
    "/a/git-upload-pack",
    "/a/git-receive-pack",
    "/c.git/git-receive-pack",
];
