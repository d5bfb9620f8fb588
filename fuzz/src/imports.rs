//! Other tools' files, as `outgate policy import` reads them.

use std::fs;

use jiff::Timestamp;
use outgate_authoring::import::{Format, convert};
use outgate_policy::{Guard, Judge, Mode, Preset, PresetStore, Reason};

use crate::{Target, assert_harmless, assert_printable, jail, policies, texts};

pub(crate) const TARGET: Target =
    Target { name: "imports", check, seeds, max_bytes: 1024, uses_files: true };

struct NoPresets;

impl PresetStore for NoPresets {
    fn names(&self) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }

    fn read(&self, name: &str) -> Result<Preset, String> {
        Err(format!("there is no preset {name}"))
    }
}

/// The input is a letter for the format and `--select`, and the file.
fn check(input: &[u8]) -> Option<()> {
    let (letter, file) = input.split_first()?;
    let path = format!("{}/in", jail::INSIDE);
    fs::write(&path, file).expect("the jail has room");
    let (format, select) = OPTIONS[usize::from(letter.wrapping_sub(b'a')) % OPTIONS.len()];
    let draft = convert(path.as_ref(), format, select, &NoPresets);
    let draft = draft.inspect_err(|it| assert_harmless(&format!("{it:#}"))).ok()?;

    let yaml = draft.yaml().expect("what was imported can be written");
    yaml.split('\n').for_each(assert_printable);
    let (_, policy) = &policies::compile(yaml.as_bytes()).expect("it compiles");
    let judge = Judge { policy, ceiling: None, guard: &Guard::default(), now: Timestamp::MIN };
    let stranger = "never.mentioned.example".parse().expect("it is a name");
    let is_announced = draft.footer.iter().any(|note| note.starts_with("open: "));
    let may_be_meant = file.contains(&b'*') || policy.mode() == Mode::Audit;
    let is_denied =
        judge.lookup(&stranger).is_err_and(|it| matches!(it.reason, Reason::NoRule | Reason::Rule));
    assert!(is_denied || is_announced || may_be_meant, "{yaml}");
    Some(())
}

const OPTIONS: [(Format, Option<&str>); 9] = [
    (Format::List, None),
    (Format::Squid, None),
    (Format::Squid, Some("a")),
    (Format::Smokescreen, Some("a")),
    (Format::Cilium, None),
    (Format::Cilium, Some("a")),
    (Format::E2b, None),
    (Format::SandboxRuntime, None),
    (Format::GhAw, None),
];

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "aa.test, *.b.test c.test:22,23 # d\r\n!x.b.test\n* 10.1.0.0/16\nhttps://me:pw@f.test/p",
        "bacl o dstdomain .a.test\nacl u dst 11.0.0.0/8\nacl s at_step SslBump1\n\
         http_access allow o !u\nssl_bump peek s\nssl_bump splice o\nssl_bump terminate all",
        "bacl n url_regex -i ^https?://[0-9.]+(:[0-9]+)?/ ^\\d+\\.\nacl o dstdom_regex (^|\\.)a\\.test$\n\
         acl p urlpath_regex \\.[[:alpha:]]{3}$\nhttp_access deny n\nhttp_access allow o !p",
        "cacl a src 10.1.0.0/255.255.0.0\nacl p port 80 \\\n 1025-65535\nacl o dstdomain -n b.test\n\
         acl m method GET\nhttp_access deny CONNECT !p\nhttp_access deny m !o\nhttp_access allow a o",
        "dversion: v1\nservices:\n- {name: a, action: enforce, allowed_domains: ['*.a.test']}\n\
         default: {action: report}\nglobal_allow_list: [b.test]\nglobal_deny_list: [x.a.test]",
        "ekind: CiliumNetworkPolicy\nspec:\n  egress:\n  - toEndpoints: [matchLabels: {k8s-app: d}]\n    \
         toPorts: [{ports: [port: '53'], rules: {dns: [matchName: a.b.test]}}]\n  \
         - toFQDNs: [matchPattern: '*.b.test']\n  - toEntities: [world]",
        "f---\nkind: CiliumNetworkPolicy\nmetadata: {name: a}\nspec:\n  egress:\n  \
         - toCIDRSet: [{cidr: 10.1.0.0/16, except: [10.1.2.0/24]}]\n    \
         toPorts: [ports: [{port: '60', endPort: 70, protocol: UDP}]]\n  \
         egressDeny: [toCIDR: [10.1.9.0/24]]",
        r#"g{"network": {"allowOut": ["a.test", "10.1.0.0/16"], "denyOut": ["0.0.0.0/0"]}}"#,
        r#"g{"allow_out": ["11.1.1.1"], "deny_out": ["11.1.0.0/16"]}"#,
        r#"h{"network": {"allowedDomains": ["*.a.test", "b.test:443"], "deniedDomains": ["*:22"],
            "deniedResolvedAddresses": ["11.1.0.0/16"]}}"#,
        r#"h{"sandbox": {"network": {"allowedDomains": ["*.a.test"]}},
            "permissions": {"deny": ["WebFetch(domain:x.a.test)"], "allow": ["Bash(ls)"]}}"#,
        "i---\nnetwork:\n  allowed: [python, github, a.test, 'https://b.test']\n  blocked: [x.a.test]\n---\n",
    ])
}
