//! `examples/webhook`, used as a person with a browser would.

use super::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/webhook");
const LOGIN: &str = "approver-1:a password";

#[test]
fn a_person_approves_a_held_connection_on_the_examples_page() -> Result<()> {
    let lab = lab()?;
    configure(&lab, json!({}))?;
    write_config(&lab, std::fs::read_to_string(format!("{EXAMPLE}/config.yaml"))?)?;
    use_the_page(&lab)
}

#[test]
fn the_example_also_serves_a_daemon_that_has_no_listener() -> Result<()> {
    let lab = lab()?;
    configure(&lab, json!({}))?;
    use_the_page(&lab)
}

fn use_the_page(lab: &Lab) -> Result<()> {
    write_policy(lab, lab.path("users"), format!("\u{feff}{LOGIN}\r\n"))?;
    let script = lab.host().command("python3").arg(format!("{EXAMPLE}/receiver.py"));
    let script = script.args(["--secret-file", "webhook.key", "--users-file", "users"]);
    let quiet = std::process::Stdio::null;
    let script = script.env("no_proxy", "*");
    let _example = Running(
        script.with(|it| it.current_dir(lab.path("")).stdout(quiet()).stderr(quiet())).spawn()?,
    );
    let (good, bad, daemon) = (lab.site(GOOD)?, lab.site(BAD)?, lab.daemon(&[])?);
    let guest = guarded(lab, "one", 0, POLICY)?;
    let login = [("Authorization", format!("Basic {}", STANDARD.encode(LOGIN)))];
    let page_with = |part: &str| {
        let page = || call(lab, RECEIVER, &http("GET /", &login, "")).ok().map(|it| it.text());
        wait_for(part, || page().filter(|page| page.contains(part)))
    };

    let held = hold(&guest, GOOD)?;
    page_with("<h2>good.example.test:80</h2>")?;
    let id = ask(&guest, GOOD, "<script>\"\u{202e}")?;
    let page = page_with("<dd>&lt;script&gt;&quot;\\u202e<")?;
    assert!(page.contains(&format!("name=id value=\"{id}\"")) && !page.contains("<script"));
    let token = page.split("name=token value=\"").nth(1).and_then(|it| it.split('"').next());
    let token = token.context("no form")?;

    let press = |login: &[_], fields: String| {
        anyhow::Ok(call(lab, RECEIVER, &http("POST /", login, &fields))?.status())
    };
    let approval = format!("id={id}&verb=approve&seconds=600&reason=ticket+12");
    assert_eq!(press(&[], format!("token={token}&{approval}"))?, 401);
    assert_eq!(press(&login, approval.clone())?, 403);
    let forged = json!({"type": "question.asked", "data": {}}).to_string();
    let forged = http("POST /webhook", &signed(b"another key", 0, &forged), &forged);
    assert_eq!(call(lab, RECEIVER, &forged)?.status(), 401);
    assert_eq!((status(&daemon, &id)?, good.visits().len()), (json!("pending"), 0));

    assert_eq!(press(&login, format!("token={token}&{approval}"))?, 303);
    assert_eq!(response(held)?.text(), greeting(GOOD));
    assert!(!page_with("Approved by approver-1: ticket 12")?.contains("<form"));
    lab.journal().wait_for(&json!({"event": "connect", "grant": id}))?;
    let log = outgate(lab, &["log", "--host", GOOD])?;
    assert_contains(&log, "approve, by approver-1 via webhook");
    assert_contains(&log, &format!("grant {id}"));

    let (held, id) = (hold(&guest, BAD)?, ask(&guest, BAD, "")?);
    page_with("<h2>bad.example.test:80</h2>")?;
    assert_eq!(press(&login, format!("token={token}&id={id}&verb=reject&seconds=600"))?, 303);
    assert_eq!((response(held)?.status(), bad.visits().len()), (403, 0));

    ask(&guest, OTHER, "")?;
    page_with("<h2>other.example.test:80</h2>")?;
    outgate(lab, &["detach", "one"])?;
    assert!(!page_with("Withdrawn: the sandbox has gone")?.contains("<form"));
    Ok(())
}

/// Ends the example with its test.
struct Running(std::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
