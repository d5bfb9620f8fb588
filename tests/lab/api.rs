//! The control API.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use outgate_lab::{Daemon, PATIENCE};
use serde_json::Value;

use crate::support::guests::*;
use crate::support::*;

#[test]
fn every_route_answers_is_described_and_can_be_repeated() -> Result<()> {
    let lab = lab()?;
    let (_guest, daemon) = (lab.guest("veth0", 0)?, lab.daemon(&[])?);
    let description = call(&daemon, "GET /v1/openapi.json", "")?.1;
    let routes = [
        ("GET /healthz", "", 200),
        ("GET /readyz", "", 200),
        ("GET /metrics", "", 200),
        ("GET /v1/openapi.json", "", 200),
        ("GET /v1/gateway", "", 200),
        ("PUT /v1/sandboxes/{name}", VETH, 200),
        ("GET /v1/sandboxes/{name}", "", 200),
        ("GET /v1/sandboxes/{name}/ca", "", 200),
        ("GET /v1/sandboxes", "", 200),
        ("PUT /v1/sandboxes/{name}/policy", r#"{"policy": [{"allow": "x.test"}]}"#, 200),
        ("POST /v1/sandboxes/{name}/grants", r#"{"rule": "y.test", "seconds": 600}"#, 200),
        ("DELETE /v1/sandboxes/{name}/grants", "", 200),
        ("PUT /v1/sandboxes/{name}/quarantine", "", 200),
        ("DELETE /v1/sandboxes/{name}/quarantine", "", 200),
        ("PUT /v1/quarantine", "", 200),
        ("DELETE /v1/quarantine", "", 200),
        ("POST /v1/sandboxes/{name}/commands", r#"{"command": "make"}"#, 204),
        ("POST /v1/reload", "", 200),
        ("GET /v1/ca", "", 200),
        ("GET /v1/kubernetes/namespaces/{name}", "", 200),
        ("DELETE /v1/sandboxes/{name}", "", 200),
    ];
    for (route, body, status) in routes {
        let (method, path) = route.split_once(' ').context("no path")?;
        let operation = &description["paths"][path][method.to_lowercase()];
        assert!(operation["responses"][status.to_string()].is_object(), "{route} is undescribed");
        let request = route.replace("{name}", "a");
        let first = call(&daemon, &request, body)?;
        assert_eq!(first.0, status, "{route}: {}", first.1);
        if route == "DELETE /v1/sandboxes/{name}" {
            assert_eq!(call(&daemon, &request, body)?.0, 204);
        } else if ["PUT", "DELETE"].contains(&method) {
            assert_eq!(call(&daemon, &request, body)?, first, "{route}");
        }
    }
    lab.journal().wait_for(&json!({"action": "detach", "uid": 0}))?;
    assert_eq!(lab.journal().count(&json!({"action": "attach"})), 1);
    Ok(())
}

#[test]
fn the_description_is_openapi_whose_references_resolve_and_whose_ids_differ() -> Result<()> {
    let lab = lab()?;
    let description = call(&lab.daemon(&[])?, "GET /v1/openapi.json", "")?.1;
    assert_eq!(description["openapi"], "3.1.0");
    assert!(description["paths"]["/v1/events"]["get"].is_object());
    let text = description.to_string();
    let after = |key| text.split(key).skip(1).filter_map(|rest| rest.split('"').next());
    assert!(after(r##""$ref":"#"##).count() > 10);
    for reference in after(r##""$ref":"#"##) {
        assert!(description.pointer(reference).is_some(), "{reference} leads nowhere");
    }
    let ids: Vec<_> = after(r#""operationId":""#).collect();
    assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), ids.len());
    Ok(())
}

#[test]
fn a_bad_request_names_its_field_and_changes_nothing() -> Result<()> {
    let lab = lab()?;
    let (_guest, daemon) = (lab.guest("veth0", 0)?, lab.daemon(&[])?);
    let before = call(&daemon, PUT, VETH)?;
    let with = |field: &str| format!(r#"{{"interface": "veth0", {field}}}"#);
    let grant = "POST /v1/sandboxes/a/grants";
    for (request, body, status, field) in [
        (PUT, "{", 400, "body"),
        (PUT, "{}", 400, "interface"),
        (PUT, r#"{"interface": 7}"#, 400, "interface"),
        (PUT, &with(r#""polcy": []"#), 400, "polcy"),
        (PUT, &with(r#""policy": [{"name": "../a"}]"#), 400, "policy[0]"),
        (PUT, &with(r#""policy": [{"text": "alow: []"}]"#), 400, "policy"),
        (PUT, &with(r#""labels": {"": "x"}"#), 400, "labels"),
        (PUT, &with(r#""netns": "relative""#), 400, "netns"),
        (PUT, &with(r#""passthrough": ["nowhere"]"#), 400, "passthrough[0]"),
        (PUT, &with(r#""addresses": ["0.0.0.0"]"#), 400, "addresses"),
        (PUT, &" ".repeat(9 << 20), 413, "body"),
        ("PUT /v1/sandboxes/b", VETH, 409, "interface"),
        ("PUT /v1/sandboxes/-b", VETH, 400, "name"),
        ("GET /v1/sandboxes/b", "", 404, "name"),
        ("PUT /v1/sandboxes/b/quarantine", "", 404, "name"),
        ("PUT /v1/sandboxes/a/policy", "{}", 400, "policy"),
        (grant, r#"{"rule": "*x.test", "seconds": 5}"#, 400, "rule"),
        (grant, r#"{"rule": "x.test", "seconds": -1}"#, 400, "seconds"),
        (grant, r#"{"rule": "x.test", "seconds": 1e300}"#, 400, "seconds"),
        ("DELETE /v1/sandboxes/a?open=maybe", "", 400, "query"),
        ("DELETE /v1/sandboxes/a", r#"{"open": true}"#, 400, "body"),
        ("PUT /v1/quarantine", r#"{"name": "b"}"#, 400, "body"),
        ("PUT /v1/quarantine?name=b", "", 400, "query"),
        ("GET /v1/sandboxes?label=a", "", 400, "query"),
    ] {
        let (got, problem) = call(&daemon, request, body)?;
        assert_eq!(got, status, "{request} {body:.80}: {problem}");
        let named = problem["field"].as_str().context("no field")?;
        assert!(field.starts_with(named) || named.starts_with(field), "{field}: {problem}");
        assert!(problem["error"].is_string());
    }
    assert_eq!(call(&daemon, "GET /v2", "")?.0, 404);
    assert_eq!(call(&daemon, "POST /v1/sandboxes", "")?.0, 405);
    assert_eq!(call(&daemon, PUT, VETH)?, before);
    Ok(())
}

#[test]
fn a_failed_attach_leaves_the_interface_closed() -> Result<()> {
    let lab = lab()?;
    let (daemon, mut leaks) = (lab.daemon(&[])?, Leaks::watch(&lab)?);
    for (subnet, mistake) in (0..).zip([r#""polcy": []"#, r#""policy": [{"name": "absent"}]"#]) {
        let guest = lab.guest(&format!("veth{subnet}"), subnet)?;
        leaks.assert_open(&guest, mistake)?;
        let body = format!(r#"{{"interface": "veth{subnet}", {mistake}}}"#);
        assert_eq!(call(&daemon, PUT, &body)?.0, 400);
        leaks.assert_closed(&guest)?;
    }
    leaks.assert_open(&lab.guest("veth9", 9)?, "the twin")
}

#[test]
fn a_policy_of_100_000_rules_fits_through_a_run() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    lab.site("host-99999.example.test")?;
    let rules: String = (0..100_000).map(|n| format!("  - host-{n}.example.test\n")).collect();
    let sandbox = under_policy(&lab, &format!("allow:\n{rules}"))?;
    sandbox.assert_unresolved("host-100000.example.test")?;
    sandbox.assert_reaches(&lab, "host-99999.example.test")
}

#[test]
fn the_socket_is_roots_alone_unless_a_group_is_given() -> Result<()> {
    const MEMBER: u32 = 60_800;
    let lab = lab()?;
    let (_guest, socket) = (lab.guest("veth0", 0)?, lab.path("run/control.sock"));
    let put_as = |id, body: &str| {
        let curl =
            lab.host().command("curl").args(["-s", "-X", "PUT", "-d", body, "--unix-socket"]);
        let curl = curl.arg(&socket).arg("http://outgate/v1/sandboxes/a");
        anyhow::Ok(String::from_utf8(curl.with(|it| it.uid(id).gid(id)).output()?.stdout)?)
    };
    let daemon = lab.daemon(&[])?;
    assert_eq!(fs::metadata(&socket)?.mode() & 0o777, 0o600);
    assert_eq!(put_as(MEMBER, VETH)?, "");
    drop(daemon);

    let _daemon = lab.daemon(&["--group", &MEMBER.to_string()])?;
    assert_eq!(fs::metadata(&socket)?.mode() & 0o777, 0o660);
    assert_eq!(put_as(MEMBER + 1, VETH)?, "");
    // A member may not have root read a file for it.
    let by_path = json!({"interface": "veth0", "policy": [{"file": lab.path("config.yaml")}]});
    assert_contains(&put_as(MEMBER, &by_path.to_string())?, "root");
    assert_contains(&put_as(MEMBER, VETH)?, r#""name":"a""#);
    lab.journal().wait_for(&json!({"action": "attach", "uid": MEMBER}))?;
    Ok(())
}

#[test]
fn events_follow_one_sandbox_until_it_is_detached() -> Result<()> {
    let lab = lab()?;
    let (guest, other) = (lab.guest("veth0", 0)?, lab.guest("veth1", 1)?);
    let daemon = lab.daemon(&[])?;
    call(&daemon, PUT, VETH)?;
    cli(&lab, "attach --name b --interface veth1")?;
    let mut stream = UnixStream::connect(lab.path("run/control.sock"))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /v1/events?sandbox=a HTTP/1.0\r\n\r\n")?;
    let mut lines = BufReader::new(stream).lines();
    assert_contains(&lines.next().context("no answer")??, "200");

    other.assert_unresolved(GOOD)?;
    guest.assert_unresolved(BAD)?;
    let denial = lab.journal().wait_for(&json!({"sandbox": "a", "host": BAD}))?;
    cli(&lab, "detach a")?;

    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    let data = lines.iter().filter_map(|line| line.strip_prefix("data: "));
    let records = data.map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert!(records.contains(&denial) && records.iter().all(|record| record["sandbox"] == "a"));
    assert_eq!(records.last().context("no record")?["action"], "detach");
    Ok(())
}

/// The status, and the body if it is JSON.
fn call(daemon: &Daemon, request: &str, body: &str) -> Result<(u16, Value)> {
    let (method, path) = request.split_once(' ').context("no path")?;
    let response = daemon.call(method, path, body)?;
    Ok((response.status(), serde_json::from_slice(&response.body).unwrap_or_default()))
}

const PUT: &str = "PUT /v1/sandboxes/a";
const VETH: &str = r#"{"interface": "veth0"}"#;
