//! What a server refuses, and how little it can do itself.

use std::fs;

use super::{DOMAIN, KEY, PORT, Server};
use crate::support::*;

#[test]
fn it_does_not_start_unless_it_is_safe() -> Result<()> {
    let lab = lab()?;
    for (name, text) in [("keys", KEY), ("none", "# soon\n"), ("bad.yaml", "allow: [a.test:x]")] {
        live::write_policy(&lab, lab.path(name), text)?;
    }
    for (flags, complaint) in [
        ("--listen 127.0.0.1:0", "--key-file"),
        ("--listen 127.0.0.1:0 --key-file missing", "cannot read the key file missing"),
        ("--listen 127.0.0.1:0 --key-file none", "none has no key"),
        ("--listen 0.0.0.0:0 --key-file keys", "would show every key to the network"),
        ("--listen [::]:0 --key-file keys --domain a.test", "would show every key"),
        ("--listen 127.0.0.1:0 --key-file keys --cert keys --key keys", "no valid PEM certificate"),
        ("--listen 127.0.0.1:0 --key-file keys --policy bad.yaml", "is not a port"),
        ("--listen 127.0.0.1:0 --key-file keys --template a=snapshot:b", "no snapshot named b"),
        ("--listen 127.0.0.1:0 --key-file keys --memory 1m", "at least 8 MiB"),
        ("--listen 127.0.0.1:0 --key-file keys --key-memory 512m", "less than one sandbox takes"),
    ] {
        let serve = lab.outgate().arg("serve").args(flags.split(' '));
        assert_fails(serve.with(|it| it.current_dir(lab.path(""))).read(), complaint);
    }
    Ok(())
}

#[test]
fn the_process_that_speaks_http_has_no_privilege() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    assert_eq!(server.call("GET", "/sandboxes", "")?.0, 200);
    let child = server.process().child("__server")?;
    let status =
        ["Uid", "CapEff", "NoNewPrivs", "Seccomp"].map(|it| child.status(it).unwrap_or_default());
    assert_eq!(status, ["60704\t60704\t60704\t60704", "0000000000000000", "1", "2"]);
    let listeners = lab.host().command("ss").args(["-Hltnp", &format!("sport = {PORT}")]).read()?;
    assert_eq!(listeners.matches("pid=").count(), 1, "{listeners}");
    assert_contains(&listeners, &format!("pid={},", child.0));
    Ok(())
}

#[test]
fn without_a_policy_a_sandbox_reaches_nothing() -> Result<()> {
    let lab = lab()?;
    let (good, server) = (lab.site(GOOD)?, Server::start(&lab, "")?);
    let run = format!("print(box.commands.run('! curl -s {GOOD}').stderr)");
    let said = server
        .python(&format!("box = Sandbox.create(network={{'allow_out': ['0.0.0.0/0']}})\n{run}"))?;
    assert_contains(&said, "no rule allows it");
    assert!(good.visits().is_empty() && lab.resolver().names_asked().is_empty());
    Ok(())
}

#[test]
fn a_sandbox_cannot_reach_the_server() -> Result<()> {
    let lab = lab()?;
    let proxy = lab.site(&format!("api.{DOMAIN}"))?;
    lab.resolver().set(GOOD, [Lab::HOST.into()]);
    let open = "--allow *:1-65535 --allow 0.0.0.0/0:1-65535";
    let flags = format!("--listen 0.0.0.0:{PORT} --allow-plain-http --domain {DOMAIN} {open}");
    let server = Server::start(&lab, &flags)?;
    let health = |host: &str| format!("curl -sfm 5 --noproxy {host} http://{host}:{PORT}/health");
    let host = Lab::HOST.to_string();
    lab.internet().command("sh").args(["-c", &health(&host)]).read()?;

    let mut tries = [&host, GOOD, "127.0.0.1", &GATEWAY.to_string()].map(health).to_vec();
    tries.push(format!("curl -sf api.{DOMAIN}"));
    let script = tries.iter().map(|it| format!("{it} && echo reached; ")).collect::<String>();
    assert_eq!(
        server.python(&format!(
            "print(Sandbox.create().commands.run('{script} echo none').stdout)"
        ))?,
        "none"
    );
    assert!(proxy.visits().is_empty());
    Ok(())
}

#[test]
fn each_key_has_limits_of_its_own() -> Result<()> {
    let lab = lab()?;
    let flags =
        "--key-sandboxes 3 --key-memory 1GiB --memory 256MiB --disk 64MiB --key-disk 200MiB";
    let server = Server::start(&lab, flags)?;
    let create = |body| server.call("POST", "/v2/sandboxes", body);
    let refused = |body, flag| {
        let (status, answer) = create(body)?;
        assert_contains(&answer.to_string(), flag);
        assert_eq!(status, 429);
        anyhow::Ok(())
    };
    let made = std::thread::scope(|scope| {
        let calls = [(); 5].map(|()| {
            let curl = lab.host().command("curl").args(["-sf", "--noproxy", "*", "-d", "{}", "-H"]);
            let curl = curl
                .args([format!("X-API-KEY: {KEY}"), format!("http://127.0.0.1:{PORT}/sandboxes")]);
            scope.spawn(|| curl.read().ok())
        });
        Vec::from_iter(calls.into_iter().filter_map(|call| call.join().ok().flatten()))
    });
    assert_eq!(made.len(), 3);
    refused("{}", "--key-sandboxes of 3")?;
    let id = |text: &str| {
        anyhow::Ok(
            serde_json::from_str::<serde_json::Value>(text)?["sandboxID"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        )
    };
    // One that the operator removes stops counting.
    lab.outgate().args(["rm", &id(&made[0])?]).read()?;
    wait_until("it stop counting", || refused_for_memory(&server))?;

    let said = server.python(&format!(
        "import os
Sandbox.create(api_key=os.environ['OTHER_KEY'])
box = Sandbox.connect('{}')
try:
    box.files.write('full', os.urandom(80_000_000))
except Exception as error:
    print(type(error).__name__, box.files.exists('full'))
box.files.write('old', 'kept')
try:
    box.files.write('old', os.urandom(80_000_000))
except Exception:
    print(box.files.read('old'))
box.files.write('old', os.urandom(40_000_000))
box.files.remove('old')
box.files.write('some', os.urandom(20_000_000))
box.create_snapshot()",
        id(&made[1])?
    ))?;
    assert_eq!(said, "NotEnoughSpaceException False\nkept");
    refused("{}", "--key-disk")
}

fn refused_for_memory(server: &Server) -> bool {
    let answer = server.call("POST", "/v2/sandboxes", r#"{"memoryMB": 600}"#);
    answer
        .is_ok_and(|(status, answer)| status == 429 && answer.to_string().contains("--key-memory"))
}

#[test]
fn a_bad_request_is_told_its_fault_and_makes_nothing() -> Result<()> {
    let lab = lab()?;
    let server = Server::start(&lab, "")?;
    let large = format!(r#"{{"envVars": {{"A": "{}"}}}}"#, "x".repeat(1 << 20));
    let long = format!(r#"{{"envVars": {{"A": "{}"}}}}"#, "x".repeat(200_000));
    for (body, status, complaint) in [
        (&*long, 400, "128 KiB"),
        ("{", 400, "EOF"),
        (r#"{"timeout": -1}"#, 400, "timeout"),
        (r#"{"timeout": 99999999999}"#, 400, "`timeout` is above"),
        (r#"{"envVars": {"A=": "b"}}"#, 400, "`envVars`"),
        (r#"{"templateID": "../../etc"}"#, 404, "no template"),
        (r#"{"templateID": "oci:/etc"}"#, 404, "no template"),
        (r#"{"volumeMounts": [{"name": "a", "path": "/a"}]}"#, 400, "`volumeMounts`"),
        (r#"{"autoPauseMemory": false}"#, 400, "`autoPauseMemory: false`"),
        (r#"{"network": {"httpsPorts": [8443]}}"#, 400, "`httpsPorts`"),
        (r#"{"network": {"exposeLocalhostPorts": false}}"#, 400, "`exposeLocalhostPorts: false`"),
        (r#"{"ofTheFuture": true}"#, 400, "`ofTheFuture`"),
        (&large, 413, "larger than 1 MiB"),
    ] {
        let answer = server.call("POST", "/v2/sandboxes", body)?;
        assert_contains(answer.1["message"].as_str().unwrap_or_default(), complaint);
        assert_eq!((answer.0, &answer.1["code"]), (status, &json!(status)));
    }
    assert_eq!(server.call("POST", "/v3/templates", "{}")?.0, 501);
    assert_eq!(fs::read_dir(lab.path("run/lasting")).into_iter().flatten().count(), 0);

    // A sandbox that no server made is nobody's.
    lab.outgate().args(["create", "--name", "e2b00112233445566778899", "--ttl", "5m"]).read()?;
    server.stop(rustix::process::Signal::TERM)?;
    assert_eq!(
        Server::start(&lab, "")?.call("DELETE", "/sandboxes/e2b00112233445566778899", "")?.0,
        404
    );
    Ok(())
}
