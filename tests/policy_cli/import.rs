//! `policy import`: each test asks the judge about the policy that was printed.

use crate::{Folder, Output};

/// Imports `text`, and checks which targets pass. Targets are parted by commas.
#[track_caller]
fn judged(from: &str, text: &str, passes: &str, denied: &str) -> Output {
    let folder = Folder::with(&[("in", text), ("names.txt", "# ours\n.example.com\napi.test\n")]);
    let out = folder.policy(&format!("import in --from {from}"));
    assert_eq!(out.status, 0, "{}", out.stderr);
    for note in out.stderr.lines() {
        assert!(out.stdout.contains(&format!("# {note}\n")), "{note} is not in {}", out.stdout);
    }
    folder.write("out.yaml", &out.stdout);
    for (targets, status) in [(passes, 0), (denied, 1)] {
        for target in targets.split(", ").filter(|target| !target.is_empty()) {
            let verdict = folder.policy(&format!("explain --policy out.yaml {target}"));
            assert_eq!(verdict.status, status, "{target}: {}\n{}", verdict.stderr, out.stdout);
        }
    }
    out
}

#[track_caller]
fn reports(out: &Output, notes: &[&str]) {
    for note in notes {
        assert!(out.stderr.contains(note), "no `{note}` in:\n{}", out.stderr);
    }
}

#[test]
fn list_takes_lines_commas_and_spaces() {
    let out = judged(
        "list",
        "a.test, *.b.test c.test:22,23 # d.test\r\n!x.b.test\n// e.test\n* 10.1.0.0/16\n\
         https://f.test/path https://me:secret@g.test localhost \x1b[2J.test\n",
        "a.test, y.b.test, c.test:23, 10.1.2.3",
        "a.test:22, b.test, x.b.test, d.test, e.test, f.test, g.test, 10.1.2.3:22",
    );
    reports(&out, &["dropped: line 5, https://f.test/path", "changed: line 4, 10.1.0.0/16"]);
    assert!(!out.stdout.contains("secret") && !out.stderr.contains('\x1b'), "{}", out.stdout);
}

#[test]
fn squid_keeps_its_order_and_its_port_checks() {
    let text = "acl agents src 10.1.0.0/16\nacl staff src 10.2.0.0/255.255.0.0\n\
        acl SSL_ports port 443\nacl Safe_ports port 80 443 \\\n 1025-65535\n\
        acl ours dstdomain -n \"names.txt\"\nacl bad dstdomain .up.example.com\n\
        acl late dstdomain late.example.com\nhttp_access deny !Safe_ports\n\
        http_access deny CONNECT !SSL_ports\nhttp_access deny manager\nhttp_access allow staff\n\
        http_access deny bad\nhttp_access allow agents ours\nhttp_access deny late\n\
        http_access deny all\n";
    let passes = "example.com, a.example.com:80, late.example.com, api.test";
    judged("squid --select agents", text, passes, "x.up.example.com, a.api.test, api.test:8443");
    judged("squid --select staff", text, "other.test, up.example.com", "other.test:22");
}

#[test]
fn squid_negations_keep_their_meaning() {
    let acls = "acl ours dstdomain .example.com\nacl up dstdomain up.example.com\n";
    let squid = |lines, passes, denied| judged("squid", &format!("{acls}{lines}"), passes, denied);
    squid("http_access deny !ours\nhttp_access allow all", "a.example.com", "other.test");
    squid("http_access allow ours !up", "a.example.com", "up.example.com, other.test");
    squid("http_access allow !ours\nhttp_access allow up", "b.test", "a.example.com");
    reports(&squid("http_access deny up", "other.test", "up.example.com"), &["open: the default"]);
    let bump = "acl s1 at_step SslBump1\nhttp_access allow all\nssl_bump peek s1\n\
                ssl_bump splice ours\nssl_bump terminate all";
    squid(bump, "example.com, other.test:80", "other.test");
}

#[test]
fn squid_conditions_that_cannot_be_tested_narrow() {
    let text = "acl a dstdomain a.test\nacl b dstdomain b.test\nacl c dstdomain c.test\n\
        acl day time 09:00-17:00\nacl admin urlpath_regex ^/admin\nhttp_access allow a day\n\
        http_access deny b admin\nhttp_access allow b\nhttp_access allow c\n";
    let out = judged("squid", text, "c.test", "a.test, b.test");
    reports(&out, &["dropped: in:6", "changed: in:7", "dropped: in:8"]);
}

const SMOKESCREEN: &str = "version: v1\nservices:\n\
    - {name: strict, action: enforce, allowed_domains: ['*.example.com', ok.bad.test]}\n\
    - {name: trial, action: report}\n- {name: free, action: open, allowed_domains: [ok.bad.test]}\n\
    global_allow_list: [all.test, no.bad.test]\nglobal_deny_list: ['*.bad.test', x.example.com]\n";

#[test]
fn smokescreen_ranks_a_service_above_the_global_lists() {
    let passes = "a.b.example.com:22, x.example.com, ok.bad.test, all.test";
    judged("smokescreen --select strict", SMOKESCREEN, passes, "example.com, no.bad.test, b.test");
    let out = judged("smokescreen --select trial", SMOKESCREEN, "b.test", "no.bad.test");
    assert!(out.stdout.contains("mode: audit"));
    let out = judged("smokescreen --select free", SMOKESCREEN, "b.test", "ok.bad.test");
    reports(&out, &["changed: allowed_domains ok.bad.test", "open: action: open"]);
}

#[test]
fn cilium_keeps_depth_ports_and_denies() {
    let text = "---\nkind: CiliumNetworkPolicy\nmetadata: {name: agent}\nspec:
  endpointSelector: {matchLabels: {app: agent}}
  egress:
  - toFQDNs: [matchPattern: '*.one.test', matchPattern: '**.deep.test', matchPattern: '*end.test']
    toPorts: [ports: [{port: '443', protocol: TCP}, {port: '6000', endPort: 6010}]]
  - toFQDNs: [matchName: get.test]
    toPorts: [{ports: [port: '80'], rules: {http: [method: GET]}}]
  - toCIDRSet: [{cidr: 10.1.0.0/16, except: [10.1.2.0/24]}]
---\nkind: CiliumClusterwideNetworkPolicy\nmetadata: {name: base}\nspec:
  endpointSelector: {}
  egress: [toFQDNs: [matchName: base.test]]
  egressDeny: [toCIDR: [10.1.9.0/24]]\n";
    let out = judged(
        "cilium --select agent",
        text,
        "a.one.test, udp://a.one.test:6005, a.b.deep.test, end.test, 10.1.3.1:22",
        "one.test, a.b.one.test, a.one.test:80, udp://a.one.test:443, deep.test, weekend.test, \
         get.test:80, 10.1.2.1, 10.1.9.1, base.test",
    );
    reports(&out, &["dropped: agent egress 2", "changed: agent egress 1, *end.test"]);
}

#[test]
fn cilium_allows_only_names_that_can_be_looked_up() {
    let text = "kind: CiliumNetworkPolicy\nspec:\n  egress:
  - toEndpoints: [matchLabels: {k8s-app: kube-dns}]
    toPorts: [{ports: [port: '53'], rules: {dns: [matchName: a.example.com]}}]
  - toFQDNs: [matchPattern: '*.example.com']\n";
    judged("cilium", text, "a.example.com", "b.example.com");
}

#[test]
fn cilium_opens_no_address_for_a_wildcard_or_an_empty_selector() {
    let text = "kind: CiliumNetworkPolicy\nspec:\n  egress:
  - {toEndpoints: [], toPorts: [ports: [port: '22']]}
  - {toFQDNs: [matchPattern: '*'], toPorts: [ports: [port: '443']]}\n";
    judged("cilium", text, "a.b.test", "11.1.1.1, 11.1.1.1:22, a.test:22");
}

#[test]
fn e2b_allows_beat_denies_and_the_default_is_open() {
    let closed = r#"{"network": {"allowOut": ["*.example.com", "10.1.0.0/16"],
        "denyOut": ["0.0.0.0/0", "10.0.0.0/8"]}}"#;
    let denied = "example.com, a.example.com:22, other.test, 10.2.0.1";
    judged("e2b", closed, "a.example.com, udp://10.1.0.1:53", denied);
    let open = r#"{"allow_out": ["11.1.1.1"], "deny_out": ["11.1.0.0/16"]}"#;
    let denied = "11.1.1.2, other.test --resolves-to 11.1.2.3";
    reports(&judged("e2b", open, "other.test:22, 11.1.1.1, 11.2.0.1", denied), &["open: "]);
    judged("e2b", r#"{"allowInternetAccess": false}"#, "", "other.test");
}

#[test]
fn sandbox_runtime_denies_first() {
    let text = r#"{"network": {"allowedDomains": ["*.example.com", "a.test:443"],
        "deniedDomains": ["up.example.com", "*:22"], "deniedResolvedAddresses": ["11.1.0.0/16"],
        "allowLocalBinding": true}}"#;
    let denied = "example.com, up.example.com, a.example.com:22, a.test:80, \
                  a.test --resolves-to 11.1.0.1";
    let out = judged("sandbox-runtime", text, "a.b.example.com:8080, a.test", denied);
    reports(&out, &["dropped: allowLocalBinding"]);
}

#[test]
fn gh_aw_implies_subdomains_and_expands_no_ecosystem() {
    let text = "---\non: push\nnetwork:\n  allowed: [python, example.com, 'https://*.b.test']\n  \
                blocked: [up.example.com]\n---\n# Task\nnetwork: [\n";
    let denied = "x.up.example.com, b.test:80, example.com:22, python";
    let out = judged("gh-aw", text, "example.com, a.b.example.com:80, b.test", denied);
    reports(&out, &["dropped: allowed python"]);
    let out = judged("gh-aw", &text.replace("up.example.com", "node"), "", "example.com");
    reports(&out, &["changed: blocked node", "dropped: allowed example.com"]);
}

#[test]
fn json_holds_the_policy_and_the_notes() {
    let folder = Folder::with(&[("in", "a.test b.test/path")]);
    let out = folder.policy("import --from list --json in");
    let report: serde_json::Value = serde_json::from_str(&out.stdout).unwrap();
    assert_eq!(report["policy"], folder.policy("import --from list in").stdout);
    assert_eq!(report["notes"][0]["kind"], "dropped");
}

#[test]
fn what_cannot_be_understood_prints_no_policy() {
    for (from, text, cause) in [
        ("list --select a", "a.test", "nothing for --select"),
        ("list", "0.0.0.0 ads.test", "hosts file"),
        ("list", "*.a.test !b.a.test/path", "exception"),
        ("squid", "http_access deny missing", "no ACL missing"),
        ("squid", "acl a dstdomain \"gone.txt\"", "cannot read gone.txt"),
        ("squid", "include in", "files are included"),
        ("squid", "acl lan src 10.0.0.0/8\nhttp_access allow lan", "--select: lan"),
        ("smokescreen --select stirct", SMOKESCREEN, "strict, trial, free"),
        ("cilium", "kind: Pod", "no CiliumNetworkPolicy"),
        ("e2b", "{\"name\": \"other\"}", "no allowOut"),
        ("e2b", "{\"denyOut\": [\"a.test\"]}", "only addresses"),
        ("sandbox-runtime", "{\"network\": {\"deniedDomains\": \"a.test\"}}", "must be a list"),
        ("gh-aw", "---\nnetwork: {}\n", "never ends"),
    ] {
        let out = Folder::with(&[("in", text)]).policy(&format!("import in --from {from}"));
        assert!(out.status != 0 && out.stdout.is_empty(), "{text}: {}", out.stdout);
        assert!(out.stderr.contains(cause), "{text}: {}", out.stderr);
    }
}
