//! What is asked about, the rule that approval adds, and the rules that a sandbox may ask for.

use outgate_policy::{Attempt, Lookup, Mode, NotAsked, Question, Reason, Request};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

/// `PROTOCOL PLACE PORT [METHOD TARGET [REF]]`, given to `look`.
fn with_attempt<T>(text: &str, look: impl FnOnce(&Attempt) -> T) -> T {
    let words = Vec::from_iter(text.split(' '));
    let spoken = *Protocol::ALL.iter().find(|it| it.as_str() == words[0]).unwrap();
    let (name, address) = (words[1].parse::<Hostname>().ok(), words[1].parse().ok());
    let request = words.get(4).map(|target| {
        let (path, query) = target.split_once('?').map_or((*target, None), |(a, b)| (a, Some(b)));
        Request { method: words[3], path, query, overrides: &[], body: None }
    });
    let refs = Vec::from_iter(words.get(5).map(|it| it.to_string()));
    look(&Attempt {
        name: name.as_ref(),
        addresses: address.as_slice(),
        connection: Some((words[2].parse().unwrap(), spoken)),
        request: request.as_ref(),
        refs: &refs,
    })
}

impl Case {
    /// The rule, `later` if the question waits for a request, or `no`.
    fn asks(&self, attempt: &str) -> String {
        let ask = with_attempt(attempt, |attempt| self.judge().ask(attempt));
        ask.map_or("no".into(), |ask| ask.rule.unwrap_or("later".into()))
    }

    fn passes(&self, attempt: &str) -> bool {
        with_attempt(attempt, |attempt| {
            let (judge, (port, spoken)) = (self.judge(), attempt.connection.unwrap());
            let Some(name) = attempt.name else {
                return judge.address((attempt.addresses[0], port).into(), spoken, None).is_ok();
            };
            let Some(request) = attempt.request else {
                return judge.name(name, port, spoken).is_ok();
            };
            let push = judge.request(name, port, spoken, request).map(|it| it.push);
            push.is_ok_and(|push| {
                push.is_none_or(|it| attempt.refs.iter().all(|name| it.allows(name)))
            })
        })
    }
}

#[test]
fn approval_adds_one_name_and_one_port() {
    let case = Case::new(
        "ask: ['*.a.test', 'ssh.test:22,2222', 'tls://b.test:8000-9000', 'udp://ntp.test:123', '10.0.0.0/8:5432',
               {host: 'db.test:5432', private: [10.1.0.0/16]}]",
    );
    for (attempt, rule) in [
        ("tls x.a.test 443", "x.a.test:443"),
        ("http x.a.test 80 GET /", "x.a.test:80"),
        ("tcp ssh.test 2222", "ssh.test:2222"),
        ("tls b.test 8443", "tls://b.test:8443"),
        ("udp ntp.test 123", "udp://ntp.test:123"),
        ("tcp 10.2.3.4 5432", "10.2.3.4:5432"),
        ("tcp db.test 5432", r#"{host: "db.test:5432", private: ["10.1.0.0/16"]}"#),
        ("tcp x.a.test 443", "no"),
        ("tcp x.a.test 22", "no"),
        ("tcp b.test 8443", "no"),
        ("tls a.test 443", "no"),
    ] {
        assert_eq!(case.asks(attempt), rule, "{attempt}");
        assert!(!case.passes(attempt), "{attempt}");
    }
}

#[test]
fn nothing_that_beats_an_allow_asks() {
    let ask = "ask: ['*', '0.0.0.0/0:80']";
    assert_eq!(Case::new(ask).asks("tls a.test 443"), "a.test:443");
    for (more, attempt) in [
        ("allow: [a.test]", "tls a.test 443"),
        ("deny: [a.test]", "tls a.test 443"),
        ("mode: audit", "tls a.test 443"),
        ("allow: [{host: a.test, http: [{methods: [GET]}]}]", "tls a.test 443 POST /"),
        ("deny: [{host: a.test, http: [{path: /admin}]}]", "tls a.test 443 GET /admin"),
        ("", "http metadata.google.internal 80"),
        ("", "http 169.254.169.254 80"),
        ("", "http 10.0.0.1 80"),
    ] {
        assert_eq!(Case::new(&format!("{ask}\n{more}")).asks(attempt), "no", "{more}: {attempt}");
    }
    let case = Case::new(ask).under("allow: [b.test]");
    assert_eq!([case.asks("tls a.test 443"), case.asks("tls b.test 443")], ["no", "b.test:443"]);
    assert!(policy("ask: [a.test]").check_as_ceiling().unwrap_err().contains("cannot have `ask`"));
}

#[test]
fn a_request_is_asked_about_by_itself() {
    let case = Case::new(
        "allow: [{host: git.test, git: [{repo: acme/app, push: [refs/heads/agent/*]}]}]
ask:
  - '*.test'
  - {host: api.test, http: [{methods: [POST], path: /v1/**}]}
  - {host: git.test, git: [{repo: acme/*, push: [refs/heads/*]}]}",
    );
    let git = |entry: &str| format!(r#"{{host: "git.test:443", git: [{{repo: "acme/{entry}}}]}}"#);
    let post = |path: &str| {
        format!(r#"{{host: "api.test:443", http: [{{methods: ["POST"], path: "{path}"}}]}}"#)
    };
    for (attempt, rule) in [
        ("tls api.test 443", "later".into()),
        ("tls api.test 443 POST /v1/it's?q=1", post("/v1/it%27s")),
        ("tls api.test 443 POST /v1/*", post("/v1/**")),
        ("tls api.test 443 GET /v1/x", "no".into()),
        ("tls api.test 443 POST /v1/../admin", "no".into()),
        ("http api.test 80", "no".into()),
        ("tls git.test 443 GET /acme/lib.git/info/refs?service=git-upload-pack", git("lib\"")),
        (
            "tls git.test 443 GET /acme/lib/info/refs?service=git-receive-pack",
            git(r#"lib", push: ["refs/heads/*"]"#),
        ),
        (
            "tls git.test 443 POST /acme/app/git-receive-pack refs/heads/main",
            git(r#"app", push: ["refs/heads/main"]"#),
        ),
        ("tls git.test 443 POST /acme/app/git-receive-pack refs/heads/agent/a", "no".into()),
        ("tls git.test 443 POST /acme/app/git-receive-pack refs/tags/v1", "no".into()),
    ] {
        assert_eq!(case.asks(attempt), rule, "{attempt}");
    }
}

#[test]
fn a_neighbour_is_asked_about_on_the_ports_that_are_left() {
    let case = Case::new("allow: ['peer:db:1']\nask: ['peer:d*:1-4']\ndeny: ['peer:db:2']")
        .under("allow: ['peer:db:1-3']");
    let ask = |name, port| case.judge().ask_peer(&host(name), port).map(|ask| ask.rule);
    assert_eq!(
        [1, 2, 3, 4].map(|port| ask("db", Some(port))),
        [None, None, Some(Some("peer:db:3".into())), None]
    );
    assert_eq!((ask("db", None), ask("dc", None)), (Some(None), None));
}

#[test]
fn lookups_are_answered_by_the_gateway() {
    let case = Case::new("ask: ['*']\ndeny: [bad.example.com]");
    let reason = |name, wants_address| {
        let (name, search) = (&host(name), &[host("corp.test")]);
        match case.judge().question(Question { name, wants_address, search }) {
            Ok(Lookup::Local(reason)) => Ok(reason),
            Ok(Lookup::Upstream(_)) => panic!("{name} would be looked up"),
            Err(denial) => Err(denial.reason),
        }
    };
    assert_eq!(reason("a.example.com", true), Ok(Reason::Ask));
    assert_eq!(reason("a.example.com.corp.test", true), Ok(Reason::SearchSuffix));
    assert_eq!(reason("_http._tcp.a.example.com", false), Ok(Reason::ServiceLookup));
    assert_eq!(reason("bad.example.com", true), Err(Reason::Rule));
    assert_eq!(reason("outgate.internal", true), Ok(Reason::AgentApi));
    assert_eq!(reason("outgate.internal.corp.test", true), Ok(Reason::SearchSuffix));
}

#[test]
fn a_sandbox_can_ask_for_no_more_than_ask_covers() {
    let case = Case::new(
        "allow: [ok.test]
deny: [bad.a.test]
ask:
  - '*.a.test'
  - {host: 'db.test:5432', private: [10.1.0.0/16]}
  - {host: api.test, http: [{methods: [POST], path: /v1/*}]}
  - {host: git.test, git: [{repo: acme/app, push: [refs/heads/agent/*]}]}",
    );
    for (rule, outcome) in [
        ("X.a.test.", "x.a.test:443"),
        ("https://x.a.test/", "x.a.test:443"),
        ("{host: 'db.test:5432', private: [10.1.2.0/24]}", "10.1.2.0/24"),
        ("{host: api.test, http: [{methods: [POST], path: /v1/*}]}", "/v1/*"),
        ("{host: git.test, git: [{repo: acme/app, push: [refs/heads/agent/x]}]}", "agent/x"),
        ("ok.test", "allowed already"),
        ("*.a.test", "no wildcard"),
        (".x.a.test", "no wildcard"),
        ("x*.a.test", "no wildcard"),
        ("x.a.test:1-65535", "one port"),
        ("x.a.test:22", "no rule allows it"),
        ("tcp://x.a.test:443", "does not cover"),
        ("bad.a.test", "the rule bad.a.test denies it"),
        ("other.test", "no rule allows it"),
        ("preset:github", "no preset"),
        ("{host: x.a.test, id: trusted}", "no preset, `id`"),
        ("{host: 'db.test:5432', private: [10.0.0.0/8]}", "private range"),
        ("{host: x.a.test, http: [{methods: [GET], path: /}]}", "name the host alone"),
        ("api.test:443", "one by one"),
        ("{host: api.test, http: [{methods: [POST], path: /v1/**}]}", "in full"),
        ("{host: api.test, http: [{path: /v1/x}]}", "no rule allows it"),
        ("{host: git.test, git: [{repo: acme/app, push: [refs/heads/agent/**]}]}", "in full"),
        (
            "{host: git.test, http: [{methods: [POST], path: /acme/app/git-receive-pack}]}",
            "could carry a push",
        ),
        ("a b", "two names"),
    ] {
        let said = case.judge().asked_rule(rule).map_or_else(|why| why.to_string(), |it| it.rule);
        assert!(said.contains(outcome), "{rule}: {said}");
    }
}

#[test]
fn what_is_allowed_for_now_does_not_ride_on_an_approval() {
    let case = Case::new(
        "allow: [{host: a.test, http: [{methods: [DELETE], path: /prod}], git: [{repo: r, push: [refs/heads/a]}]}]
ask: [{host: a.test, http: [{methods: [GET]}], git: [{repo: r, push: [refs/heads/b]}]}]",
    );
    for rule in [
        "{host: a.test, http: [{methods: [GET], path: /x}, {methods: [DELETE], path: /prod}]}",
        "{host: a.test, git: [{repo: r, push: [refs/heads/a, refs/heads/b]}]}",
    ] {
        assert!(matches!(case.judge().asked_rule(rule), Err(NotAsked::TooBroad(_))), "{rule}");
    }
}

#[test]
fn a_request_that_no_rule_can_spell_gets_its_pattern_for_its_method_and_never_a_push() {
    let http = "{host: a.test, http: [{path: /**}, {path: /other}]}";
    let case = Case::new(&format!("ask: [{http}, {{host: a.test, git: [{{repo: r}}]}}]"));
    let rule = r#"{host: "a.test:443", http: [{methods: ["GET"], path: "/**"}]}"#;
    assert_eq!(
        [case.asks("tls a.test 443 GET //a*"), case.asks("tls a.test 443 POST /a*")],
        [rule, "no"]
    );
    assert!(case.judge().asked_rule(http).unwrap_err().to_string().contains("could carry a push"));
}

#[test]
fn a_grant_of_requests_closes_no_other_port() {
    let grant = Source::grant("{host: a.test, http: [{path: /x}]}", Timestamp::MAX, Some("1"));
    let policy = Policy::compile(&[Source::allow("*.test:80"), grant]).unwrap();
    assert!(Case { policy, ..Case::default() }.passes("http a.test 80 GET /y"));
}

#[test]
fn ask_is_part_of_a_policys_meaning() {
    let own = policy("ask: [a.test, 'peer:db:1']");
    assert_ne!(own.hash(), policy("allow: [a.test, 'peer:db:1']").hash());
    assert_ne!(own.hash(), policy("ask: [a.test]").hash());
    assert_eq!(policy("ask: []").hash(), Policy::default().hash());
    let sent: Policy = serde_json::from_str(&serde_json::to_string(&own).unwrap()).unwrap();
    let flags = Policy::compile(&[Source::ask("a.test"), Source::ask("peer:db:1")]).unwrap();
    assert_eq!(
        [sent.hash(), policy(&own.to_yaml(Mode::Enforce)).hash(), flags.hash()],
        [own.hash(); 3]
    );
}

#[rustfmt::skip]
const RULES: &[&str] = &[
    "'*'", "a.test", "'*.test:443'", "'a.test:22,8443'", "'tls://a.test:8443'", "'tcp://*.test:443'",
    "'203.0.114.0/24:22'", "'10.0.0.0/8:22'", "'0.0.0.0/0:22'",
    "{host: a.test, http: [{methods: [GET]}]}", "{host: '*.test', http: [{path: /v1/*}]}",
    "{host: 'a.test:8443', http: [{methods: [POST, GET], path: /v1/**}]}",
    "{host: a.test, git: [{repo: r}]}", "{host: a.test, git: [{repo: '*', push: [refs/heads/*]}]}",
];
const DENIES: &[&str] =
    &["'a.test:443'", "'b.test'", "10.0.0.0/8", "{host: a.test, http: [{path: /v1/x}]}"];
#[rustfmt::skip]
const ATTEMPTS: &[&str] = &[
    "tcp a.test 22", "tcp a.test 443", "tcp a.test 8443", "tcp 10.0.0.1 22", "tcp 203.0.114.1 22",
    "http a.test 80 GET /", "tls b.test 443 GET /", "tls a.test 443 GET /v1/x", "tls a.test 443 POST /v1/y",
    "tls a.test 443 GET /v1/*", "tls a.test 8443 POST /v1/a%2Fb", "http a.test 8443 GET /v1/x",
    "tls a.test 443 GET /r/info/refs?service=git-upload-pack",
    "tls a.test 443 GET /r/info/refs?service=git-receive-pack",
    "tls a.test 443 POST /r/git-receive-pack refs/heads/main",
];

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn an_approval_lets_its_attempt_pass_and_exceeds_nothing(
        allow in vec(select(RULES), 0..3),
        ask in vec(select(RULES), 1..4),
        deny in vec(select(DENIES), 0..2),
        ceiling in proptest::option::weighted(0.3, vec(select(RULES), 1..5)),
    ) {
        let with = |allow: &[&str]| Case {
            ceiling: ceiling.as_ref().map(|rules| policy(&format!("allow: [{}]", rules.join(", ")))),
            ..Case::new(&format!("allow: [{}]\nask: [{}]\ndeny: [{}]", allow.join(", "), ask.join(", "), deny.join(", ")))
        };
        let (case, widest) = (with(&allow), with(&[&allow[..], &ask].concat()));
        for attempt in ATTEMPTS {
            let rule = case.asks(attempt);
            prop_assert_eq!(rule != "no", !case.passes(attempt) && widest.passes(attempt), "{}", attempt);
            if rule == "no" {
                continue;
            }
            let checked = case.judge().asked_rule(&rule).map(|asked| asked.rule);
            prop_assert_eq!(checked, Ok(rule.clone()), "{}", attempt);
            let entry = if rule.starts_with('{') { rule.clone() } else { format!("'{rule}'") };
            let approved = with(&[&allow[..], &[&entry]].concat());
            prop_assert!(approved.passes(attempt), "{}: {}", attempt, rule);
            prop_assert_eq!(approved.judge().asked_rule(&rule), Err(NotAsked::Allowed));
        }
    }
}
