//! What an operator does around a server: restarts, changes of keys and policies, and roles.

use std::fs;

use rustix::process::Signal;

use super::{KEY, OTHER_KEY, PORT, Server, daemon, echo};
use crate::support::*;

#[test]
fn sandboxes_and_their_processes_outlive_the_server() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    let started = server.python(
        "box = Sandbox.create(metadata={'task': '17'})
box.run_code('x = 42')
script = 'until [ -e /tmp/go ]; do sleep .05; done; echo meanwhile; head -n 1'
process = box.commands.run(script, background=True, stdin=True, timeout=0)
idle = Sandbox.create(timeout=900, lifecycle={'on_timeout': 'pause'})
print(box.sandbox_id, process.pid, idle.sandbox_id)",
    )?;
    let [id, pid, idle] = Vec::from_iter(started.split(' '))[..] else { panic!("{started}") };
    server.stop(Signal::KILL)?;

    lab.outgate().args(["exec", id, "--", "touch", "/tmp/go"]).read()?;
    lab.outgate().args(["extend", idle, "--ttl", "1ms"]).read()?;
    lab.journal().wait_for(&json!({"sandbox": idle, "command": "pause", "exit_status": 0}))?;
    Server::start(&lab, "")?.stop(Signal::TERM)?;

    let said = Server::start(&lab, "")?.python(&format!(
        "print([(it.state.value, it.metadata) for it in Sandbox.list().next_items()])
box = Sandbox.connect('{id}')
process = box.commands.connect({pid})
box.commands.send_stdin({pid}, 'typed\\n')
print(process.wait().stdout.split(), box.run_code('x').text)"
    ))?;
    assert_eq!(said, "[('paused', {}), ('running', {'task': '17'})]\n['meanwhile', 'typed'] 42");
    Ok(())
}

#[test]
fn a_callers_update_undoes_nothing_of_the_operators_and_outlives_the_daemon() -> Result<()> {
    let lab = lab()?;
    let (good, echo) = (lab.site(GOOD)?, echo(&lab)?);
    let first = daemon(&lab)?;
    let server = Server::start(&lab, "--allow *.example.test")?;
    let id = server
        .python("print(Sandbox.create(network={'allow_out': ['echo.example.test']}).sandbox_id)")?;
    let with_box = |code: &str| server.python(&format!("box = Sandbox.connect('{id}')\n{code}"));
    let fetch = |url| with_box(&format!("print(box.commands.run('curl -s {url}; true').stderr)"));

    let allow = |rule: &str| {
        let policy = json!({"policy": [{"allow": rule}]}).to_string();
        lab.call("PUT", &format!("/v1/sandboxes/{id}/policy"), &policy)
            .map(|it| assert_eq!(it.status(), 200))
    };

    allow("*.test")?;
    assert_contains(&fetch(GOOD)?, "narrowed");
    allow("echo.example.test")?;
    with_box(
        "box.update_network({'rules': {'echo.example.test': [{'transform': {'headers': {'X-Api-Key': 'hunter2'}}}]}})",
    )?;
    assert_contains(&fetch(GOOD)?, "no rule allows it");

    drop(first);
    let _daemon = daemon(&lab)?;
    wait_until("the value come back", || {
        fetch("https://echo.example.test").is_ok() && !echo.requests().is_empty()
    })?;
    assert_eq!(echo.requests()[0].header("x-api-key"), Some("hunter2"));
    assert!(good.visits().is_empty());

    lab.outgate().args(["quarantine", "--label", "e2b.key=first"]).read()?;
    with_box("box.update_network({})")?;
    let visits = echo.visits().len();
    with_box("box.commands.run('! curl -sm 2 http://echo.example.test')")?;
    assert_eq!(echo.visits().len(), visits);
    Ok(())
}

#[test]
fn only_the_operator_ends_their_pause_and_a_resume_brings_the_timeout_back() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    let id =
        server.python("box = Sandbox.create(timeout=900); box.pause(); print(box.sandbox_id)")?;
    let outgate = |verb: &str| lab.outgate().args([verb, &id]).read();
    let post = |route, body| server.call("POST", &format!("/sandboxes/{id}/{route}"), body);

    outgate("resume")?;
    let info = server.call("GET", &format!("/sandboxes/{id}"), "")?.1;
    let end: jiff::Timestamp = serde_json::from_value(info["endAt"].clone())?;
    assert!(end.duration_since(jiff::Timestamp::now()).as_secs() <= 900, "{info}");
    assert_contains(&post("pause", r#"{"timeout": 5}"#)?.1.to_string(), "`timeout`");

    outgate("pause")?;
    let (status, answer) = post("connect", "{}")?;
    assert_contains(&answer.to_string(), "the operator has paused");
    assert_eq!(status, 409);
    outgate("resume")?;
    assert_eq!(post("connect", "{}")?.0, 200);
    Ok(())
}

#[test]
fn a_spent_share_of_the_journal_costs_no_sandbox_its_files() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon_with(|it| it.env("OUTGATE_JOURNAL_SHARE", "64 KiB"))?;
    let server = Server::start_as(&lab, lab.outgate(), "")?;
    let ids = server.python(
        "idle, busy = Sandbox.create(lifecycle={'on_timeout': 'pause'}), Sandbox.create()
try:
    [busy.files.exists('x' * 200) for _ in range(500)]
except Exception as error:
    assert 'journal_share' in str(error), error
    busy.pause()
    print(idle.sandbox_id, busy.sandbox_id)",
    )?;
    let (idle, busy) = ids.split_once(' ').context("the share was not spent")?;
    lab.outgate().args(["extend", idle, "--ttl", "1ms"]).read()?;
    for id in [idle, busy] {
        lab.journal().wait_for(&json!({"sandbox": id, "command": "pause", "exit_status": 0}))?;
        assert_eq!(server.call("GET", &format!("/sandboxes/{id}"), "")?.1["state"], "paused");
    }

    // A daemon that is down is not the caller's fault.
    drop(daemon);
    assert_eq!(server.call("POST", &format!("/sandboxes/{idle}/connect"), "{}")?.0, 503);
    Ok(())
}

#[test]
fn a_renewed_certificate_is_taken_up_and_a_broken_one_is_not() -> Result<()> {
    let lab = lab()?;
    let server = Server::by_name(&lab, "")?;
    let is_renewed = || {
        let curl = lab.host().command("curl").args(["-sf", "--noproxy", "*", "--cacert"]);
        let curl = curl.arg(lab.shared().join("ca.pem")).arg("--resolve");
        curl.arg(format!("renewed.test:{PORT}:127.0.0.1"))
            .arg(format!("https://renewed.test:{PORT}/health"))
            .read()
            .is_ok()
    };
    assert!(!is_renewed());
    live::write_policy(&lab, lab.path("tls.pem"), lab.authority().identity("renewed.test")?)?;
    wait_until("the new certificate be shown", is_renewed)?;
    live::write_policy(&lab, lab.path("tls.pem"), "half a file")?;
    wait_until("the mistake be logged", || server.log().contains("no valid PEM certificate"))?;
    assert!(is_renewed());
    Ok(())
}

#[test]
fn a_key_that_leaves_the_file_takes_its_tokens_with_it() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    let url = server.python("print(Sandbox.create().download_url('/etc/hostname'))")?;
    let download =
        || lab.host().command("curl").args(["-sf", "--noproxy", "*", &url]).read().is_ok();
    let status = || server.call("GET", "/v2/sandboxes", "").map(|(status, _)| status).ok();
    assert!(download());

    live::write_policy(&lab, lab.path("keys"), format!("{OTHER_KEY}\n"))?;
    wait_until("the key be refused", || status() == Some(401))?;
    assert!(!download());
    live::write_policy(&lab, lab.path("keys"), format!("{KEY} renamed\n"))?;
    wait_until("the key be taken", download)?;
    live::write_policy(&lab, lab.path("keys"), format!("{KEY}\nshort\n"))?;
    wait_until("the mistake be logged", || server.log().contains("line 2 is shorter"))?;
    assert_eq!(status(), Some(200));
    fs::remove_file(lab.path("keys"))?;
    wait_until("no key be taken", || status() == Some(401))?;
    assert!(!server.log().contains(KEY) && !lab.journal().lines().concat().contains(KEY));
    Ok(())
}

#[test]
fn someone_with_the_role_user_serves_without_sudo() -> Result<()> {
    let host = crate::roles::Host::new("")?;
    let (lab, good) = (&host.lab, host.lab.site(GOOD)?);
    live::write_policy(lab, lab.path("keys"), format!("{KEY}\n"))?;
    crate::roles::set_mode(&lab.path("keys"), 0o644)?;
    let stranger = host.cli(crate::roles::STRANGER, "serve --listen 127.0.0.1:0 --key-file keys");
    crate::roles::refused(stranger, "give you the role `user`");

    let start =
        || Server::start_as(lab, host.cli(crate::roles::DEV_1, ""), &format!("--allow {GOOD}"));
    let server = start()?;
    let id = server.python("print(Sandbox.create(allow_internet_access=False).sandbox_id)")?;
    server.stop(Signal::TERM)?;
    let server = start()?;
    let said = server.python(&format!(
        "box = Sandbox.connect('{id}')
box.update_network({{}})
box.files.write('url', '{GOOD}')
print(box.commands.run('id -un; curl -s $(cat url)').stdout)"
    ))?;
    assert_eq!((&*said, good.requests().len()), ("user\nhello from good.example.test", 1));
    let (status, refusal) = server.call("POST", &format!("/sandboxes/{id}/snapshots"), "{}")?;
    assert_eq!(status, 400);
    assert_contains(&refusal.to_string(), "would have to be started as root");
    Ok(())
}
