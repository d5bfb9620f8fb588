//! The rule that a sandbox sends to `outgate.internal/ask`.

use std::sync::LazyLock;

use jiff::Timestamp;
use outgate_policy::{Diff, Guard, Judge, Policy, Source};

use crate::policies::compile;
use crate::{Target, assert_harmless, texts};

pub(crate) const TARGET: Target =
    Target { name: "asking", check, seeds, max_bytes: 1024, uses_files: false };

fn check(input: &[u8]) -> Option<()> {
    let (guard, now) = (&Guard::default(), Timestamp::UNIX_EPOCH);
    let judge = Judge { policy: &POLICY, ceiling: None, guard, now };
    let asked = judge.asked_rule(str::from_utf8(input).ok()?).ok()?;
    assert_harmless(&asked.rule);
    // The supervisor checks the normal spelling again.
    assert_eq!(judge.asked_rule(&asked.rule).as_ref(), Ok(&asked));

    let granted = Policy::compile(&[Source::allow(&asked.rule)]).expect("it is a rule");
    let Diff { wider, .. } = Diff::between(&POLICY.with_asks_allowed(), &granted, guard, now);
    assert!(wider.is_empty(), "{} exceeds `ask`: {wider:?}", asked.rule);
    Some(())
}

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let yaml = "ask: ['*.a.test', 'udp://b.test:1-99', '10.0.0.0/8:22', 'peer:db*:5432',
        {host: 'db.test:5432', private: [10.1.0.0/16]},
        {host: api.test, http: [{methods: [POST], path: /v1/*}, {path: /docs/**}]},
        {host: git.test, git: [{repo: acme/*, push: [refs/heads/agent/*]}]}]";
    compile(yaml.as_bytes()).expect("it is valid").1
});

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "https://x.a.test/",
        "udp://b.test:7",
        "10.0.0.1:22",
        "peer:db1:5432",
        "{host: 'db.test:5432', private: [10.1.2.3/32]}",
        "{host: api.test, http: [{methods: [POST], path: /v1/a%20b}, {path: /docs/**}]}",
        "{host: git.test, git: [{repo: acme/app, push: [refs/heads/agent/a, refs/heads/agent/*]}]}",
    ])
}
