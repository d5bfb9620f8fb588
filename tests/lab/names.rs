//! However a name is spelled, DNS, SNI and Host agree on it.

use hickory_proto::rr::RecordType::A;

use crate::support::*;

#[test]
fn case_and_a_final_dot_change_no_verdict() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let sandbox = under_policy(&lab, &format!("allow: ['*.example.test']\ndeny: [{BAD}]"))?;

    for name in [BAD, "BAD.example.test", "bad.EXAMPLE.Test", "bad.example.test."] {
        dns::assert_blocked(&sandbox.ask(name.trim_end_matches('.'), A)?);
        hello::assert_access_denied(&sandbox.offer((bad.address(), 443), hello::naming(name))?);
        assert_eq!(sandbox.http(name, bad.address())?.status(), 403);
        assert_eq!(sandbox.http(&format!("{name}:80"), bad.address())?.status(), 403);
    }
    for name in [GOOD, "GOOD.example.test", "good.EXAMPLE.Test", "good.example.test."] {
        let visits = good.visits().len();
        sandbox.offer((good.address(), 443), hello::naming(name))?;
        assert_eq!(good.visits().len(), visits + 1, "the hello for {name} did not arrive");
        assert_eq!(sandbox.resolve(name.trim_end_matches('.'))?, good.address());
        assert_eq!(sandbox.http(name, good.address())?.status(), 200);
        assert_eq!(sandbox.http(&format!("{name}:80"), good.address())?.status(), 200);
    }

    assert_eq!(bad.visits().len(), 0);
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    for record in lab.journal().find(&json!({"verdict": "deny"})) {
        assert_eq!(record["host"], BAD);
    }
    Ok(())
}

#[test]
fn a_malformed_name_is_refused_even_when_every_name_is_allowed() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    assert_eq!(site.address().to_string(), "203.0.113.10", "the numbers below spell this");
    let sandbox = allowing(&lab, &["*"])?;
    sandbox.resolve(GOOD)?;

    for name in [
        "[bad.example.test]",
        "bad.test\0.good.example.test",
        "good.example.test\0",
        "bad.test\r.good.example.test",
        "bad%2etest.example.test",
        "bad test.example.test",
        "bad.test/.example.test",
        "bad.test\\.example.test",
        "b\u{e4}d.example.test",
        "3405803786",
        "0313.0.0161.012",
        "0xcb00710a",
        "0xcb.0.0x71.0xa",
        "203.0.28938",
    ] {
        assert_eq!(sandbox.ask(name, A)?.answers, [], "{name:?}");
        let alert = sandbox.offer((site.address(), 443), hello::naming(name))?;
        assert_eq!(alert.first(), Some(&21), "{name:?}");
        assert!(matches!(sandbox.http(name, site.address())?.status(), 400 | 403), "{name:?}");
    }
    let dot_in_a_label = dns::query_labels([&b"good.example"[..], b"test"], A)?;
    dns::assert_blocked(&sandbox.ask_at(GATEWAY, &dot_in_a_label)?);

    sandbox.assert_reaches(&lab, GOOD)?;
    assert_eq!(site.visits().len(), 1);
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    for protocol in ["dns", "tls", "http"] {
        lab.journal().wait_for(&json!({"protocol": protocol, "reason": "malformed-name"}))?;
    }
    Ok(())
}

#[test]
fn a_name_cannot_steer_a_terminal_or_forge_a_line() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    let mut sandbox = allowing(&lab, &[GOOD])?;
    let name = "x\x1b[2J\x07\r\nforged\0\u{9b}\u{202e}.test";

    sandbox.ask(name, A)?;
    sandbox.offer((site.address(), 443), hello::naming(name))?;
    let refusal =
        sandbox.send_http(site.address(), get("x\u{9b}\u{202e}.test", "/\u{9b}\u{202e}"))?;
    sandbox.assert_reaches(&lab, GOOD)?;
    sandbox.finish()?;

    let table = lab.outgate().arg("log").read()?;
    let journal = lab.journal().lines().join("\n");
    for text in [&table, &journal, &sandbox.stderr()] {
        assert_contains(text, "\\x1b");
    }
    for text in [table, journal, sandbox.stderr(), refusal.text()] {
        let steers = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
        assert!(!text.contains(steers) && !text.contains("\nforged"), "{text:?}");
    }
    Ok(())
}
