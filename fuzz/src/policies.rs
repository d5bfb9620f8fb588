//! Policy files: read, linted, tested, written and read again.

use jiff::Timestamp;
use outgate_policy::{Diff, Errors, Guard, Judge, Policy, Source};

use crate::{Target, assert_harmless, fixtures, texts};

pub(crate) const TARGET: Target =
    Target { name: "policies", check, seeds, max_bytes: 2048, uses_files: false };

fn check(input: &[u8]) -> Option<()> {
    let (source, policy) = compile(input).inspect_err(assert_explained).ok()?;
    let (guard, now) = (&Guard::default(), Timestamp::UNIX_EPOCH);
    for warning in policy.warnings(&source, now).listed {
        // Only our own colours may begin with an escape.
        assert_harmless(&warning.coloured().replace("\x1b[", ""));
        assert_harmless(&warning.problem.message);
    }

    let yaml = policy.to_yaml(policy.mode());
    let (_, written) = compile(yaml.as_bytes()).unwrap_or_else(|errors| panic!("{errors}"));
    let json = serde_json::to_string(&policy).expect("a policy is plain data");
    let sent: Policy = serde_json::from_str(&json).expect("the worker can read it");
    assert_eq!([written.hash(), sent.hash()], [policy.hash(); 2], "{yaml}");

    let Diff { wider, narrower } = Diff::between(&policy, &written, guard, now);
    assert!(wider.is_empty() && narrower.is_empty(), "{wider:?} {narrower:?}");
    for test in source.tests().expect("it has compiled") {
        let verdicts = [&policy, &written, &sent].map(|policy| {
            let judge = Judge { policy, ceiling: None, guard, now };
            test.destination.put_to(judge, test.resolves_to).1.verdict
        });
        assert_eq!(verdicts, [verdicts[0]; 3], "{}", test.destination);
    }
    Some(())
}

pub(crate) fn compile(bytes: &[u8]) -> Result<(Source, Policy), Errors> {
    let source = Source::file("policy.yaml", bytes)?;
    Policy::compile(std::slice::from_ref(&source)).map(|policy| (source, policy))
}

fn assert_explained(errors: &Errors) {
    assert!(!errors.problems().is_empty());
    assert!(errors.problems().iter().all(|it| !it.message.is_empty() && it.line > 0));
    assert_harmless(&errors.to_string());
}

fn seeds() -> Vec<Vec<u8>> {
    let small = texts(&[
        "allow: [a.test, '*.b.test:22', 'udp://10.0.0.0/8:53']\ndeny: [x.b.test]\nmode: audit",
        "allow:\n- {host: .a.test, ports: [1-9], protocol: tcp, private: [10.1.0.0/16], id: é}",
        "allow:\n- host: '*.a.test'\n  depth: 1\n  expires: 2030-01-01T00:00:00Z\n  reason: why",
        "allow: ['*']\ndeny:\n- host: a.test:443\n  http: [{methods: [PUT], path: /a%20/**}]",
        "allow:\n- {host: a.test, git: [{repo: a/*, push: [refs/heads/**]}]}\ntests: [deny: a.test]",
        "allow: ['peer:db-*:5432', {peer: a, ports: 1, id: b}]\ndeny: [peer: '*a']\ntests: [deny: 'peer:a:1']",
        "ingress: [{from: [host, '2001:db8::/32'], ports: 80}]\nlimits: {bandwidth: 1.5 MB/s}",
    ]);
    [small, fixtures("examples"), fixtures("policy/tests/fixtures/same")].concat()
}
