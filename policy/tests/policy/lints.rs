//! Each lint, beside the nearest policy that it must leave alone.

use outgate_policy::{Policy, Risk, Source, Warnings, risk};

fn warnings(text: &str) -> Warnings {
    let file = Source::file("p.yaml", text.as_bytes()).unwrap();
    let policy = Policy::compile(std::slice::from_ref(&file)).unwrap();
    policy.warnings(&file, "2030-01-01T00:00:00Z".parse().unwrap())
}

/// Each case is what follows `allow:`, and the names of its lints.
fn assert_lints(cases: &[(&str, &str)]) {
    let wrong = cases.iter().filter_map(|&(rules, expected)| {
        let found = warnings(&format!("allow: {rules}")).listed;
        let found = found.iter().map(|warning| warning.lint).collect::<Vec<_>>().join(" ");
        (found != expected).then_some((rules, found))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), []);
}

#[test]
fn a_wildcard_that_strangers_can_enter_is_reported() {
    assert_lints(&[
        ("['*']", "public-suffix"),
        ("['*.com']", "public-suffix"),
        ("[.co.uk]", "public-suffix"),
        ("['*.github.io']", "public-suffix"),
        ("['acme-*.github.io']", "public-suffix"),
        ("['example.*']", "public-suffix"),
        ("[acme.github.io, '*.example.co.uk', '*.test', 'ecr.*.example.com']", ""),
        ("['*.amazonaws.com']", "shared-storage"),
        ("['*.blob.core.windows.net']", "shared-storage"),
        ("['acme-*.s3.eu-west-1.amazonaws.com']", "shared-storage"),
        ("[storage.googleapis.com]", "shared-storage"),
        ("[s3.eu-west-1.amazonaws.com]", "shared-storage"),
        ("[acme.s3.amazonaws.com, acme.blob.core.windows.net]", ""),
    ]);
}

#[test]
fn a_way_round_request_rules_is_reported() {
    let git = "{host: github.com, git: {repo: a/b, push: refs/heads/c}}";
    let get = "{host: a.test, http: {methods: GET}}";
    let brief = "{host: a.test, http: {methods: GET}, expires: 2031-01-01}";
    assert_lints(&[
        (&format!("[{git}]"), ""),
        ("[{host: github.com, http: {path: /**}}]", "uploads"),
        (&format!("[{get}, '*.test', {{host: a.test, http: {{path: /a}}}}]"), ""),
        (&format!("[{get}, {get}]"), "duplicate"),
        (&format!("[{get}, 'a.test:22']"), "bypass"),
        (&format!("[{get}, '*.test:22']\ndeny: a.test:22"), ""),
        (&format!("[{brief}, '*.test']"), "bypass"),
        (&format!("[a.test]\ndeny: {get}"), ""),
        (&format!("['a.test:22,443']\ndeny: {get}"), "bypass"),
        ("[a.test]\ndeny: {host: a.test, ports: 443, http: {path: /a}}", "bypass"),
    ]);
}

#[test]
fn an_entry_of_ask_that_never_asks_is_reported() {
    let [get, post] =
        ["GET", "POST"].map(|it| format!("{{host: a.test, http: {{methods: {it}}}}}"));
    assert_lints(&[
        ("[a.test]\nask: ['*', '*:22', github.com:8443]", ""),
        ("['*.test']\nask: a.test", "shadowed"),
        ("[a.test:80, a.test:443]\nask: a.test", "shadowed"),
        ("[a.test:443]\nask: a.test", ""),
        ("[{host: a.test, expires: 2031-01-01}]\nask: a.test", ""),
        ("[a.test]\nask: {host: a.test, private: 10.0.0.0/8}", ""),
        ("[]\nask: a.test\ndeny: .test", "shadowed"),
        ("[a.test:80]\nask: a.test\ndeny: a.test:443", "shadowed"),
        ("[]\nask: '*.test'\ndeny: a.test", ""),
        (&format!("[{get}]\nask: a.test"), "shadowed"),
        (&format!("[]\nask: [a.test, {get}]"), "shadowed"),
        (&format!("[{get}]\nask: {get}"), "shadowed"),
        (&format!("[{get}]\nask: {post}"), ""),
        (&format!("[a.test]\nask: {post}"), "shadowed"),
        (&format!("[{get}, '*.test']\nask: {{host: '*.test', http: {{methods: POST}}}}"), ""),
        ("['tls://a.test:22']\nask: a.test:22", "shadowed"),
        ("['tls://a.test:22']\nask: 'http://a.test:22'", ""),
        ("[11.0.0.0/8:22]\nask: 11.0.0.1:22", "shadowed"),
        ("[0.0.0.0/0:22]\nask: 10.0.0.1:22", ""),
        ("['peer:db*:5432']\nask: ['peer:db:5432', 'peer:db:22']", "shadowed"),
        ("[]\nask: [a.test, A.test]", "duplicate"),
        ("[]\nask: {host: a.test, expires: 2001-01-01}", "expired"),
        ("[a.test]\nask: {host: a.test, reason: 'For later [shadowed]'}", ""),
    ]);
    let message = &warnings("allow: '*.test'\nask: a.test").listed[0].problem.message;
    assert_eq!(message, "`a.test` never asks: it is allowed by `*.test` on line 1");
}

#[test]
fn known_services_are_reported_unless_denied() {
    assert_lints(&[
        ("[github.com]", "uploads"),
        ("['*.github.com']", "uploads"),
        ("[codeload.github.com]", ""),
        ("[dns.google]", "doh"),
        ("[family.cloudflare-dns.com]", "doh"),
        ("['*.opendns.com']", "doh"),
        ("['*.he.net']\ndeny: [ordns.he.net]", ""),
        ("['*.he.net']\ndeny: ['ordns.he.net:80']", "doh"),
        ("['8.8.8.0/24:443']", "doh"),
        ("['8.8.8.0/24:443']\ndeny: [8.8.8.8]", ""),
        ("['8.8.8.0/24:22']", ""),
    ]);
}

#[test]
fn disguised_names_and_bare_tcp_are_reported() {
    assert_lints(&[
        ("[ex\u{430}mple.com]", "look-alike"),
        ("['*.xn--exmple-4nf.com']", "look-alike"),
        ("[\u{441}\u{43e}\u{440}\u{435}.test]", "look-alike"),
        ("[bücher-2.test, пример.рф, 例えa.test]", ""),
        ("['tcp://a.test:443']", "tcp-on-web-port"),
        ("[{host: a.test, protocol: tcp}]", "tcp-on-web-port"),
        ("['tcp://a.test:22', 'a.test:400-500']", ""),
    ]);
    assert_eq!(risk(&"ex\u{430}mple.com".parse().unwrap()), Some(Risk::LookAlike));
    assert_eq!(risk(&"example.com".parse().unwrap()), None);
}

#[test]
fn only_a_rule_that_does_nothing_is_called_idle() {
    assert_lints(&[
        ("[a.test, A.test.]", "duplicate"),
        ("[]\ndeny: [a.test, a.test]", "duplicate"),
        ("[]\ndeny: [.a.test, b.a.test]", "shadowed"),
        ("[b.a.test]\ndeny: ['*.a.test']", "shadowed"),
        ("[github.com]\ndeny: [github.com]", "shadowed"),
        ("[b.a.test]\ndeny: ['*.a.test:80']", ""),
        ("[.a.test]\ndeny: ['*.a.test']", ""),
        ("['*.a.test', 'c-*.a.test', 'b.a.test:443']", "shadowed shadowed"),
        ("['*.a.test:5432', 'b.a.test:5432']", ""),
        ("['*.a.test', a.test, 'b.a.test:22']", ""),
        ("['*.a.test', b.a.test]\nlimits: {wildcard_names: 5}", ""),
        ("[{host: '*.a.test', depth: 1}, '*.b.a.test']", ""),
        ("[{host: '*.a.test', depth: 1}, '*.a.test']", "shadowed"),
        ("['*.a.test', {host: b.a.test, private: 10.0.0.0/8}]", ""),
        ("[{host: '*.a.test', expires: 2031-01-01}, b.a.test]", ""),
        ("['*.a.test:8443', 'tls://b.a.test:8443', 'udp://b.a.test:8443']", ""),
        ("['10.0.0.0/8:22', '10.1.0.0/16:22']", "shadowed"),
        ("['0.0.0.0/0:22', '10.1.0.0/16:22']", ""),
        ("[{host: a.test, expires: 2029-12-31}, a.test]", "expired"),
        ("[{host: a.test, expires: 2030-01-01}]", ""),
    ]);
}

#[test]
fn a_reason_answers_a_service_and_must_name_any_other_lint() {
    assert_lints(&[
        ("[{host: github.com, reason: Pushes}, {host: dns.google, reason: Probes}]", ""),
        ("[{host: '*.github.io', reason: Manuals}]", "public-suffix"),
        ("[{host: '*.github.io', reason: 'Manuals [doh]'}]", "public-suffix"),
        ("[{host: '*.github.io', reason: 'Manuals [public-suffix]'}]", ""),
    ]);
}

#[test]
fn a_preset_can_shadow_or_expire_but_its_rules_are_not_linted() {
    assert_lints(&[
        ("[preset: github, preset: openai]", ""),
        ("[codeload.github.com, preset: github]", "duplicate"),
        ("[dns.google]\ndeny: [preset: doh]", "shadowed"),
        ("[{preset: github, expires: 2029-01-01}]", "expired"),
    ]);
}

#[test]
fn a_flood_of_warnings_is_counted_in_full() {
    let found = warnings(&format!("allow:\n{}", "- a.test\n".repeat(2000)));
    assert_eq!((found.listed.len(), found.count()), (100, 1999));
    assert_eq!(found.listed[0].problem.line, 3);
}

#[test]
fn peer_rules_that_do_nothing_and_denies_that_miss_a_peer_are_reported() {
    assert_lints(&[
        ("['peer:*:80', 'peer:db:5432', 'db:5432']", ""),
        ("['peer:db:80', 'peer:DB:80']", "duplicate"),
        ("['peer:d*:80', 'peer:db:80']", "shadowed"),
        ("['peer:db:80']\ndeny: ['peer:*']", "shadowed"),
        ("[{peer: db, ports: 80, expires: 2020-01-01}]", "expired"),
        ("['peer:db:80']\ndeny: [db]", "bypass"),
        ("['peer:*:80']\ndeny: [db, 'peer:db', a.test, '*.b.test']", ""),
    ]);
}

#[test]
fn a_forges_open_api_beside_a_git_rule_is_reported() {
    let git = |host: &str| format!("{{host: {host}, git: {{repo: a/b, push: refs/heads/c}}}}");
    let github =
        |api: &str| format!("[{}, {{host: api.github.com, reason: Ours{api}}}]", git("github.com"));
    let own = |http: &str| format!("[{}, {{host: git.test, http: {http}}}]", git("git.test"));
    assert_lints(&[
        (&github(""), "bypass"),
        (&github(", http: {methods: POST, path: /graphql}"), "bypass"),
        (&github(", http: {path: /repos/a/**}"), "bypass"),
        (&github(", graphql: {path: /graphql, mutation: create*}"), "bypass"),
        (
            &github(
                ", graphql: {path: /graphql, query: '*', mutation: addComment}, http: {methods: GET}",
            ),
            "",
        ),
        (&github(", http: {methods: POST, path: /repos/a/b/pulls}"), ""),
        (&format!("[{}, preset:github]", git("github.com")), "bypass"),
        (&format!("[{}, preset:github-read]", git("github.com")), ""),
        (&own("{path: /api/v4/**}"), "bypass"),
        (&own("{methods: GET}"), ""),
        (&format!("[{}, api.git.test]", git("git.test")), "bypass"),
        (&format!("[{}, api.other.test]", git("git.test")), ""),
    ]);
    let warning = warnings(&format!("allow: {}", github(""))).listed.remove(0).problem.message;
    assert!(
        warning.contains("POST api.github.com/graphql (mutation:createCommitOnBranch)"),
        "{warning}"
    );
}

#[test]
fn an_entry_that_lifts_anothers_condition_is_reported() {
    let model =
        "{host: api.anthropic.com, http: {methods: POST, path: /v1/messages, json: {/model: a}}}";
    assert_lints(&[
        (&format!("[{model}, preset:anthropic-no-fetch]"), "bypass"),
        ("{host: a.test, mcp: {path: /m, tools: ['*', {name: a, arguments: {/b: c}}]}}", "bypass"),
        ("{host: a.test, mcp: {path: /m, tools: [b*, {name: a, arguments: {/b: c}}]}}", ""),
        (&format!("[{model}, {}]", model.replace(": a}", ": b}")), ""),
        (
            &format!("[{model}, {}]", model.replace("messages, json: {/model", "other, json: {/x")),
            "",
        ),
    ]);
}
