//! Advice that works: each hint is taken from real output, pasted into a real shell, and retried.

use std::fs;
use std::io::Write;
use std::net::IpAddr;
use std::process::{self, Output, Stdio};

use outgate_lab::{Command, Origin};

use crate::ca::{BOX, Created};
use crate::support::live::*;
use crate::support::*;

#[test]
fn a_grant_that_exec_advises_cures_its_denial() -> Result<()> {
    let lab = lab()?;
    let (good, api) = (lab.site(GOOD)?, lab.site(API)?);
    let (db, forge) = (private_server(&lab)?, banner(&lab, lab.name(FORGE), 22)?);
    let cache = banner(&lab, db.address(), 6379)?;
    let rules = [
        format!("--allow={DB}:5432"),
        format!("--allow={{host: {API}, http: [{{methods: [GET], path: /listed}}]}}"),
    ];
    let _sandbox = Created::create(&lab, &[&rules[0], &rules[1]])?;

    // A lookup tells no port, so the connection to another port gets a hint of its own.
    for (script, origin, hints) in [
        (format!("curl -fsS http://{GOOD}/"), &good, 1),
        (format!("curl -fsS http://{}/", good.address()), &good, 1),
        (format!("cat </dev/tcp/{FORGE}/22"), &forge, 2),
        (format!("cat </dev/tcp/{DB}/5432"), &db, 1),
        (format!("cat </dev/tcp/{DB}/6379"), &cache, 1),
        (format!("curl -fsS -X PUT https://{API}/new"), &api, 1),
        (format!("curl -fsS \"https://{API}/it's(1)\""), &api, 1),
        (format!("curl -fsS http://{API}/listed"), &api, 1),
    ] {
        // An inspected host is dialled before a request is judged.
        let count = |it: &Origin| {
            if it.address() == api.address() { it.requests().len() } else { it.visits().len() }
        };
        let arrivals = || count(origin);
        let (before, attempt) = (arrivals(), || exec(&lab, &script));
        for _ in 0..hints {
            let denied = attempt()?;
            assert!(denied.stdout.is_empty() && arrivals() == before, "{script}: {denied:?}");
            let hint = hint(&String::from_utf8(denied.stderr)?)?;
            assert!(hint.starts_with(&format!("outgate grant {BOX} ")), "{hint}");
            shell(&lab, &hint).read()?;
        }
        let cured = attempt()?;
        assert!(cured.stdout.starts_with(b"hello"), "{script}: {cured:?}");
        assert!(arrivals() > before, "{script}");
    }
    let unlisted = exec(&lab, &format!("curl -fsS -X DELETE https://{API}/new"))?;
    assert!(!unlisted.status.success(), "a hint allowed more than its request");

    // The kernel reports a packet in its own time, so this hint is taken from the journal.
    lab.echo_udp((good.address(), 7000))?;
    let udp = format!("exec 3<>/dev/udp/{}/7000; echo hello >&3", good.address());
    exec(&lab, &udp)?;
    let record = lab.journal().wait_for(&json!({"reason": "udp", "remedy": "grant"}))?;
    outgate(&lab, &["grant", BOX, record["allow_with"].as_str().context("no rule")?, "--for=1h"])?;
    assert_eq!(exec(&lab, &format!("{udp}; head -c5 <&3"))?.stdout, b"hello");

    // The 403 that the sandbox reads, and the journal's views, have the same line.
    let body = exec(&lab, &format!("curl -sS -H 'Host: {BAD}' http://{API}/"))?.stdout;
    let grant = hint(&String::from_utf8(body)?)?;
    assert_eq!(grant, format!("outgate grant {BOX} {BAD} --for 1h"));
    lab.journal().wait_for(&json!({"host": BAD, "remedy": "grant", "allow_with": BAD}))?;
    assert_contains(&outgate(&lab, &["log", "report", "--html", "-"])?, &grant);
    assert_contains(&outgate(&lab, &["top", "--json"])?, &grant);
    Ok(())
}

#[test]
fn a_flag_that_run_advises_cures_its_denial_and_none_is_offered_past_the_ceiling() -> Result<()> {
    let lab = lab()?;
    let (bad, db) = (lab.site(BAD)?, private_server(&lab)?);
    let forge = banner(&lab, lab.name(FORGE), 22)?;
    let ceiling = format!("allow: [{FORGE}:22, {{host: '{DB}:5432', private: 10.77.0.0/16}}]");
    write_policy(&lab, lab.path("ceiling.yaml"), ceiling)?;
    fs::write(lab.path("config.yaml"), "ceiling: ceiling.yaml")?;
    let _daemon = lab.daemon(&[])?;
    let run = |flags: &str, script: &str| {
        shell(&lab, &format!("outgate run {flags} -- bash -c '{script}'")).output()
    };

    for (flags, script, origin) in [
        (String::new(), format!("cat </dev/tcp/{FORGE}/22"), &forge),
        (format!("--allow {DB}:5432"), format!("cat </dev/tcp/{DB}/5432"), &db),
    ] {
        let hint = hint(&String::from_utf8(run(&flags, &script)?.stderr)?)?;
        assert!(hint.starts_with("--allow ") && origin.visits().is_empty(), "{hint}");
        assert_eq!(run(&format!("{flags} {hint}"), &script)?.stdout, b"hello\n", "{hint}");
        assert_eq!(origin.visits().len(), 1);
    }

    let said = String::from_utf8(run("", &format!("curl -s http://{BAD}/"))?.stderr)?;
    let line = "no rule allows it; the operator's ceiling would refuse it too";
    assert_eq!(said, format!("outgate: denied {BAD}: {line}\n"));
    assert!(bad.visits().is_empty());
    Ok(())
}

#[test]
fn a_grant_says_what_still_overrides_it() -> Result<()> {
    let lab = lab()?;
    let ceiling = "allow: [.example.test, '10.0.0.0/8:22']
deny: [{host: capped.example.test, http: [{methods: [DELETE]}]}]";
    write_policy(&lab, lab.path("ceiling.yaml"), ceiling)?;
    fs::write(lab.path("config.yaml"), "ceiling: ceiling.yaml")?;
    let _daemon = lab.daemon(&[])?;
    let policy = format!(
        "allow: [open.example.test, {{host: {API}, http: [{{path: /listed}}]}}]
deny: [up.cdn.example.test, 10.1.0.0/16, {{host: {API}, http: [{{path: /admin/**}}]}}]"
    );
    let _guest = guarded(&lab, "vm", 0, &policy)?;
    let grant = |rule: &str| -> Result<String> {
        let output = lab.outgate().args(["grant", "vm", rule, "--for=1h"]).output()?;
        assert!(output.status.success(), "{output:?}");
        Ok(String::from_utf8(output.stderr)?)
    };

    assert_eq!(grant(GOOD)?, "");
    assert_eq!(grant("10.2.0.0/16:22")?, "");
    for (rule, warning) in [
        (API, "api.example.test:443 has request rules"),
        ("up.cdn.example.test", "the deny rule up.cdn.example.test still refuses"),
        ("*.cdn.example.test", "still refuses up.cdn.example.test:443"),
        ("10.0.0.0/8:22", "the deny rule 10.1.0.0/16 still refuses 10.1.0.0:22"),
        ("elsewhere.test", "the operator's ceiling does not allow it"),
        ("capped.example.test", "ceiling allows only some requests"),
        ("0.0.0.0/0:22", "it is a loopback or unspecified address"),
        (
            "{host: api.example.test, http: [{path: /admin/a}]}",
            "refuses GET api.example.test:443/admin/a",
        ),
        ("{host: open.example.test, http: [{path: /a}]}", "takes only those listed"),
        ("{host: new.example.test, http: [{path: /a}]}", "unless it trusts the gateway's CA"),
    ] {
        assert_contains(&grant(rule)?, warning);
    }
    outgate(&lab, &["attach", "--name=vm", "--interface=vm", "--policy=vm", "--trusts-ca"])?;
    assert_eq!(grant("{host: new.example.test, http: [{path: /b}]}")?, "");
    outgate(&lab, &["quarantine", "vm"])?;
    assert_contains(&grant(GOOD)?, "`outgate release vm`");
    Ok(())
}

/// What the last denial in `text` says to allow it with.
pub(crate) fn hint(text: &str) -> Result<String> {
    let mut hints = text.lines().rev().filter_map(|line| line.split_once("; allow it with "));
    Ok(hints.next().with_context(|| format!("no hint in:\n{text}"))?.1.trim_end().into())
}

/// A shell on the lab's host that runs `line`, with the lab's settings for `outgate`.
pub(crate) fn shell(lab: &Lab, line: &str) -> Command {
    let line = format!("outgate() {{ \"$0\" \"$@\"; }}; {line}");
    lab.outgate().with(|outgate| {
        let mut shell = process::Command::new("sh");
        shell.args(["-c", &line, OUTGATE]).stdin(Stdio::null());
        shell.stdout(Stdio::piped()).stderr(Stdio::piped());
        for (key, value) in outgate.get_envs() {
            match value {
                Some(value) => shell.env(key, value),
                None => shell.env_remove(key),
            };
        }
        *outgate = shell;
        outgate
    })
}

fn exec(lab: &Lab, script: &str) -> Result<Output> {
    Ok(lab.outgate().args(["exec", BOX, "--timeout=60", "--", "bash", "-c", script]).output()?)
}

/// A server that says `hello` and hangs up.
fn banner(lab: &Lab, address: IpAddr, port: u16) -> Result<Origin> {
    Ok(lab.serve((address, port), |mut client| client.write_all(b"hello\n"))?)
}

/// Port 5432 of [`DB`], which has a private address.
fn private_server(lab: &Lab) -> Result<Origin> {
    let address = IpAddr::from([10, 77, 0, 7]);
    lab.resolver().set(DB, [address]);
    banner(lab, address, 5432)
}

const API: &str = "api.example.test";
const DB: &str = "db.example.test";
const FORGE: &str = "forge.example.test";
