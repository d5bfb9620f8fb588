//! `http` and `git` rules, request by request.

use outgate_policy::{Decision, Protocol, Request, RequestDecision, Verdict};

use crate::{Case, host, policy, words};

impl Case {
    /// Judges a request to `a.test:443`, given as `METHOD[>OVERRIDE] PATH[?QUERY]`.
    pub(crate) fn request_decision(&self, line: &str) -> Result<RequestDecision, Decision> {
        let (methods, target) = line.split_once(' ').unwrap();
        let methods: Vec<_> = methods.split('>').collect();
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let request =
            Request { method: methods[0], path, query, overrides: &methods[1..], body: None };
        self.judge().request(&host("a.test"), 443, Protocol::Tls, &request)
    }

    #[track_caller]
    fn assert_requests(&self, expected: &str, lines: &[&str]) {
        for line in lines {
            assert_eq!(
                words(self.request_decision(line).map(|it| it.decision)),
                expected,
                "{line}"
            );
        }
    }

    fn push(&self, name: &str) -> Verdict {
        let refs =
            self.request_decision("POST /acme/app.git/git-receive-pack").unwrap().push.unwrap();
        let verdict = refs.objection(name).map_or(Verdict::Allow, |decision| decision.verdict);
        assert_eq!(refs.allows(name), verdict != Verdict::Deny);
        verdict
    }
}

const OPEN: &str = "{host: a.test, http: [{methods: [get, HEAD], path: /open/**}]}";
const APP: &str =
    "{host: a.test, git: [{repo: acme/app.git, push: refs/heads/agent/*}, {repo: acme/lib}]}";
const UNLISTED: &str = "deny unlisted-request";

#[test]
fn only_listed_requests_pass_whatever_else_allows_the_host() {
    let case = Case::new(&format!(
        "allow: [{OPEN}, {{host: '*.test', http: {{path: /v*/x}}}}, '*', a.test, 'tcp://a.test:1-999']"
    ));
    case.assert_requests("allow", &["GET /open/", "HEAD /open/a/b?c=/../d", "PUT /v1/x"]);
    case.assert_requests(UNLISTED, &["POST /open/a", "get /open/a", "GET /opener", "GET /v1/2/x"]);
    assert!(case.judge().inspects(&host("a.test"), 443) && case.policy.inspects_anything());
    assert!(!case.judge().inspects(&host("a.test"), 22));
    assert!(!case.judge().inspects(&host("example.com"), 443));

    let case = Case::new("allow: [preset: github, {host: github.com, git: {repo: a/b}}]");
    let request = Request { method: "GET", path: "/c/d", query: None, overrides: &[], body: None };
    let judged = |name| case.judge().request(&host(name), 443, Protocol::Tls, &request).is_ok();
    assert_eq!((judged("github.com"), judged("api.github.com")), (false, true));
}

#[test]
fn no_other_protocol_port_80_or_range_leads_round_them() {
    let wide = "'tcp://*.test:22,80,443', 'udp://*.test:443', 'tcp://0.0.0.0/0:80,443'";
    let case = Case::new(&format!("allow: [{OPEN}, {wide}]"));
    for (port, spoken) in [(443, Protocol::Tcp), (443, Protocol::Udp), (80, Protocol::Http)] {
        assert_eq!(case.name("a.test", port, spoken), "deny restricted");
        assert_eq!(case.name("b.test", port, spoken), "allow");
    }
    assert_eq!(case.name("a.test", 22, Protocol::Tcp), "allow");
    assert_eq!(case.address("11.0.0.1:443", Some("a.test")), "deny restricted");
    assert_eq!(case.address("11.0.0.1:443", Some("b.test")), "allow");

    let case = Case::new(&format!("mode: audit\nallow: [{wide}]\ndeny: [{OPEN}]"));
    assert_eq!(case.lookup("a.test"), "allow");
    assert_eq!(case.name("a.test", 443, Protocol::Tcp), "deny restricted");
    assert_eq!(case.name("a.test", 443, Protocol::Udp), "deny restricted");
    assert_eq!(case.name("a.test", 22, Protocol::Tcp), "allow");
    assert_eq!(case.address("11.0.0.1:443", Some("a.test")), "deny restricted");
    assert!(case.judge().inspects(&host("a.test"), 80));
}

#[test]
fn on_other_ports_they_take_tls_and_plain_http() {
    let case = Case::new("allow: {host: a.test, ports: [80, 8443], http: {path: /}}");
    assert_eq!(case.name("a.test", 80, Protocol::Http), "allow");
    assert_eq!(case.name("a.test", 8443, Protocol::Tls), "allow");
    assert_eq!(case.name("a.test", 8443, Protocol::Http), "allow");
    assert_eq!(case.name("a.test", 8443, Protocol::Tcp), "deny restricted");
    assert!(case.judge().reads_names(8443));
}

#[test]
fn a_path_passes_only_if_every_reading_does_and_a_deny_catches_any() {
    let detours = [
        "GET /open/../shut/x",
        "GET /open/%2e%2E/shut/x",
        "GET /open/.%2e%2fshut/x",
        "GET /open/%252e%252e/shut/x",
        "GET /open/..;a=b/shut/x",
        "GET /open/..\\shut/x",
        "GET /open/..%5cshut/x",
        "GET /open//../shut/x",
        "GET /open/a%2fb/../../shut/x",
        "GET /shut/../open/x",
        "GET //shut/x",
        "GET /shut;a/x",
        "GET /%73hut/x",
        "GET /SHUT/x",
        "GET /shut",
        "GET /shut%00/x",
    ];
    let harmless =
        ["GET /open/a/../b", "GET /open/a%20b;c", "GET /open//a", "GET /open/%", "GET /open/é"];
    let listing = Case::new(&format!("allow: [{OPEN}]"));
    let denying = Case::new("allow: a.test\ndeny: {host: a.test, http: {path: /shut/**}}");
    for (case, refusal) in [(listing, UNLISTED), (denying, "deny rule")] {
        case.assert_requests(refusal, &detours);
        case.assert_requests("allow", &harmless);
        let tangle = "GET /open/a;b//c\\d/./%2e/%252e/%2f/%00";
        case.assert_requests("deny malformed-request", &["OPTIONS *", "GET /open/a#b", tangle]);
    }
}

#[test]
fn an_overriding_method_is_judged_too() {
    let overridden = [
        "GET>delete /open/a",
        "GET>HEAD,DELETE /open/a",
        "GET /open/a?b&_method=DELETE",
        "DELETE>GET /open/a",
    ];
    let listing = Case::new(&format!("allow: [{OPEN}]"));
    let denying = Case::new("allow: a.test\ndeny: {host: a.test, http: {methods: DELETE}}");
    for (case, refusal) in [(listing, UNLISTED), (denying, "deny rule")] {
        case.assert_requests(refusal, &overridden);
        case.assert_requests("allow", &["GET>HEAD /open/a"]);
    }
}

#[test]
fn a_scoped_package_passes_however_its_rule_is_spelt() {
    for path in ["/**", "/@scope/*", "/@scope/**", "/@scope/name", "/@scope%2fname", "/@scope**"] {
        let case = Case::new(&format!("allow: {{host: a.test, http: {{path: '{path}'}}}}"));
        case.assert_requests("allow", &["GET /@scope%2fname", "GET /@scope%2Fname"]);
        if path != "/**" {
            case.assert_requests(UNLISTED, &["GET /@other%2fname", "GET /@scope%2f..%2fname"]);
        }
    }
}

#[test]
fn many_stars_do_not_make_matching_backtrack() {
    let stars = "**a".repeat(80);
    let case = Case::new(&format!("allow: {{host: a.test, http: {{path: '/{stars}b'}}}}"));
    let path = "a".repeat(16_000);
    case.assert_requests(UNLISTED, &[&format!("GET /{path}")]);
    case.assert_requests("allow", &[&format!("GET /{path}b")]);
}

#[test]
fn git_fetches_listed_repositories_and_pushes_listed_refs() {
    let case = Case::new(&format!("allow: [{APP}]"));
    let fetches = [
        "GET /acme/app/info/refs?service=git-upload-pack",
        "GET /acme/app.git/info/refs?service=git-receive-pack",
        "POST /acme/lib.git/git-upload-pack",
    ];
    case.assert_requests("allow", &fetches);
    assert!(fetches.iter().all(|line| case.request_decision(line).unwrap().push.is_none()));
    let others = [
        "GET /acme/apple/info/refs?service=git-upload-pack",
        "GET /acme/app/info/refs",
        "GET /acme/lib/info/refs?service=git-upload-pack&service=git-receive-pack",
        "POST /acme/app/../other/git-upload-pack",
        "POST /acme/app.git/info/lfs/objects/batch",
    ];
    case.assert_requests(UNLISTED, &others);
    let pushes =
        ["GET /acme/lib/info/refs?service=git-receive-pack", "POST /acme/lib/git-receive-pack"];
    case.assert_requests("deny git-ref", &pushes);
    assert_eq!(case.push("refs/heads/agent/fix"), Verdict::Allow);
    for name in ["refs/heads/main", "refs/heads/agent/a/b", "refs/heads/agent/..", ""] {
        assert_eq!(case.push(name), Verdict::Deny, "{name}");
    }
}

#[test]
fn a_wide_http_entry_does_not_void_the_refs() {
    let case = Case::new(&format!("allow: [{APP}, {{host: a.test, http: {{path: /**}}}}]"));
    assert_eq!(case.push("refs/heads/main"), Verdict::Deny);
    let pushes = [
        "POST /other/app/git-receive-pack",
        "POST /acme/app/git-receive-pack/",
        "POST /acme/app/git-receive-pack?a",
        "POST /acme/app/%67it-receive-pack",
    ];
    let refused = |line| {
        case.request_decision(line)
            .map_or(true, |it| it.push.is_some_and(|it| !it.allows("refs/heads/main")))
    };
    assert!(pushes.into_iter().all(refused));
    case.assert_requests("allow", &["POST /other"]);
}

#[test]
fn audit_mode_relaxes_neither_a_deny_nor_the_ceiling() {
    let case = Case::new(&format!(
        "mode: audit\nallow: [{OPEN}, {APP}]\ndeny: {{host: a.test, http: {{methods: DELETE}}}}"
    ));
    case.assert_requests("would-deny unlisted-request", &["PUT /a"]);
    case.assert_requests("deny rule", &["DELETE /a"]);
    assert_eq!(case.push("refs/tags/v1"), Verdict::WouldDeny);

    let case = case.under(
        "mode: audit
allow: {host: a.test, http: {methods: GET}, git: {repo: acme/*, push: refs/heads/**}}
deny: {host: a.test, http: {path: /open/key}}",
    );
    case.assert_requests("allow", &["GET /open/a"]);
    case.assert_requests("deny ceiling", &["PUT /a", "HEAD /open/a", "GET /open/key"]);
    let pushes = ["refs/heads/agent/a", "refs/heads/main", "refs/tags/v1"].map(|it| case.push(it));
    assert_eq!(pushes, [Verdict::Allow, Verdict::WouldDeny, Verdict::Deny]);
}

#[test]
fn a_ceiling_restricts_a_policy_that_has_no_such_rules() {
    let wide = "allow: ['tcp://*.test', 'tcp://0.0.0.0/0:443']";
    let case = Case::new(wide).under(&format!("allow: [{OPEN}, 'tcp://0.0.0.0/0:80,443']"));
    assert!(case.judge().inspects(&host("a.test"), 443));
    case.assert_requests("allow", &["GET /open/a"]);
    case.assert_requests("deny ceiling", &["GET /shut"]);
    assert_eq!(case.name("a.test", 443, Protocol::Tcp), "deny ceiling");
    assert_eq!(case.name("a.test", 80, Protocol::Http), "deny ceiling");
    assert_eq!(case.address("11.0.0.1:443", Some("a.test")), "deny ceiling");
    assert_eq!(case.address("11.0.0.1:443", Some("b.test")), "allow");
}

#[test]
fn the_hash_takes_in_their_meaning_and_not_their_spelling() {
    let hash =
        |list: &str| policy(&format!("allow: ['*', {{host: a.test:443, {list}}}]")).hash().clone();
    assert_eq!(
        hash("http: {methods: [put, GET]}"),
        hash("http: [{methods: [GET, PUT], path: /**}]")
    );
    assert_eq!(hash("git: {repo: /a/b.git}"), hash("git: {repo: a/b}"));
    let lists = [
        "reason: none",
        "http: {path: /a}",
        "http: {path: /b}",
        "git: {repo: a}",
        "git: {repo: a, push: refs/a}",
    ];
    assert_eq!(std::collections::BTreeSet::from(lists.map(hash)).len(), lists.len());
}
