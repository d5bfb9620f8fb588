//! Each request is judged and recorded, and goes only to an origin that has proved its name.

use super::*;
use crate::support::live::OTHER;

#[test]
fn curl_gets_what_the_rules_list_and_a_reason_for_the_rest() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let origin = rig.lab.site(GOOD)?;

    let flags = ["--http1.1", "-H", "X-Token: private-header"];
    assert_eq!(rig.curl(&flags, "/open/a?private-query")?.read()?, greeting(GOOD) + "200 1.1");
    let refusal = rig.curl(&flags, "/shut")?.read()?;
    assert!(refusal.starts_with("outgate: denied") && refusal.ends_with("403 1.1"), "{refusal}");

    assert_eq!(targets(&origin), ["/open/a?private-query"]);
    assert_eq!(origin.requests()[0].header("x-token"), Some("private-header"));
    let journal = rig.lab.journal();
    let allowed = json!({"event": "request", "verdict": "allow", "method": "GET", "path": "/open/a", "status": 200});
    let request = journal.wait_for(&allowed)?;
    let connect = journal.wait_for(&json!({"event": "connect", "flow": request["flow"]}))?;
    assert!(connect["seq"].as_u64() < request["seq"].as_u64());
    journal.wait_for(&json!({"event": "close", "flow": request["flow"]}))?;
    journal.wait_for(&json!({"reason": "unlisted-request", "path": "/shut", "status": 403}))?;
    assert!(!journal.lines().concat().contains("private-"));
    Ok(())
}

#[test]
fn a_host_without_such_rules_keeps_its_own_certificate() -> Result<()> {
    let rig = Rig::new(&OPEN.replace("allow: [", &format!("allow: [{OTHER}, ")))?;
    let (good, _) = (rig.lab.site(GOOD)?, rig.lab.site(OTHER)?);

    // These clients trust the lab's authority, and not the gateway's.
    rig.guest.assert_reaches(&rig.lab, OTHER)?;
    assert_fails(rig.guest.assert_reaches(&rig.lab, GOOD), "invalid peer certificate");

    let close = rig.lab.journal().wait_for(&json!({"event": "close", "host": GOOD}))?;
    assert_contains(&close["detail"].to_string(), "does not trust the gateway's CA");
    assert!(good.requests().is_empty());
    Ok(())
}

#[test]
fn a_request_passes_only_if_every_reading_of_it_does() -> Result<()> {
    let paths = r#"[{methods: [GET], path: /open/**}, {methods: [GET], path: "/@scope*/**"}, {methods: [GET], path: "/@scope*"}]"#;
    let rig = Rig::new(&format!(
        "allow: [{OTHER}, {{host: {GOOD}, http: {paths}}}]\n\
         deny: [{{host: {GOOD}, http: [{{path: /open/admin/**}}]}}]\n"
    ))?;
    let origin = rig.lab.site(GOOD)?;
    let status = |request: &str| anyhow::Ok(ask(&mut rig.connect(443)?, request)?.status());

    for path in [
        "/open/../shut",
        "/open/%2e%2e/shut",
        "/open/..%2fshut",
        "/open/..;/shut",
        "/shut/../open/a",
        "/open//admin/a",
        "/open/admin;x/a",
        "/open/%61dmin/a",
        "/open/a?_method=DELETE",
    ] {
        assert_eq!(status(&get(GOOD, path))?, 403, "{path}");
    }
    for header in ["X-HTTP-Method-Override", "X-HTTP-Method", "X_Method_Override"] {
        let request = format!("GET /open/a HTTP/1.1\r\nHost: {GOOD}\r\n{header}: DELETE\r\n\r\n");
        assert_eq!(status(&request)?, 403, "{header}");
    }
    assert_eq!(status(&get(OTHER, "/open/a"))?, 403);
    assert_eq!(status(&get(GOOD, &format!("https://{OTHER}/open/a")))?, 403);
    assert_eq!(status(&get(&origin.address().to_string(), "/open/a"))?, 403);
    assert_eq!(status("GET /open/a HTTP/1.0\r\n\r\n")?, 403);
    assert_eq!(status(&format!("CONNECT {GOOD}:443 HTTP/1.1\r\nHost: {GOOD}\r\n\r\n"))?, 403);
    rig.lab.journal().wait_for(&json!({"event": "request", "reason": "name-mismatch"}))?;

    assert_eq!(status(&get(GOOD, "/@scope%2fname"))?, 200);
    assert_eq!(status(&get(GOOD, "/open/a"))?, 200);
    assert_eq!(targets(&origin), ["/@scope%2fname", "/open/a"]);
    Ok(())
}

#[test]
fn a_pipelined_request_is_judged_on_its_own() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let origin = rig.lab.site(GOOD)?;
    let mut stream = rig.connect(443)?;

    assert_eq!(ask(&mut stream, get(GOOD, "/open/a") + &get(GOOD, "/shut"))?.status(), 200);
    assert_eq!(Response::read(&mut stream)?.status(), 403);
    assert_eq!(targets(&origin), ["/open/a"]);
    Ok(())
}

#[test]
fn plain_http_meets_the_same_rules() -> Result<()> {
    let rig = Rig::new(&OPEN.replace("http:", "ports: [80], http:"))?;
    let origin = rig.lab.site(GOOD)?;
    let address = rig.guest.resolve(GOOD)?;

    assert_eq!(rig.guest.send_http(address, get(GOOD, "/shut"))?.status(), 403);
    assert!(origin.visits().is_empty());
    assert_eq!(rig.guest.send_http(address, get(GOOD, "/open/a"))?.status(), 200);
    Ok(())
}

#[test]
fn an_origin_that_cannot_prove_its_name_gets_no_request_and_the_client_hears_why() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let stranger = lab()?.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?;
    let impostor = rig.lab.serve((rig.lab.name(GOOD), 443), move |client| {
        client.tls(stranger.clone())?.answer(|_| Response::new(200, "forged"))
    })?;

    for version in ["--http1.1", "--http2"] {
        let answer = rig.curl(&[version], "/open/a")?.read()?;
        assert_contains(&answer, &format!("the certificate of {GOOD} is not"));
        assert_contains(&answer, "\n502 ");
    }
    assert!(impostor.requests().is_empty());
    for pattern in [json!({"ended": "unreachable"}), json!({"event": "request", "status": 502})] {
        let record = rig.lab.journal().wait_for(&pattern)?;
        assert_contains(&record["detail"].to_string(), "the certificate of");
    }
    Ok(())
}

#[test]
fn an_origin_that_hangs_up_between_requests_is_dialled_again() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let (hung_up, waiting) = std::sync::mpsc::channel();
    let origin = rig.serve(443, move |mut client| {
        client.request()?;
        client.write_all(&Response::new(200, "once").to_bytes())?;
        client.socket().shutdown(std::net::Shutdown::Write)?;
        hung_up.send(()).map_err(io::Error::other)
    })?;
    let mut stream = rig.connect(443)?;

    for _ in 0..2 {
        assert_eq!(ask(&mut stream, get(GOOD, "/open/a"))?.text(), "once");
        waiting.recv()?;
        wait_until("the gateway let go of the origin", || {
            let sockets = rig.lab.host().command("cat").arg("/proc/net/tcp").read();
            sockets.is_ok_and(|sockets| !sockets.contains(&format!(":{:04X} ", 443)))
        })?;
    }
    assert_eq!(origin.visits().len(), 2);
    let allowed = json!({"event": "connect", "verdict": "allow"});
    wait_until("a record of each", || rig.lab.journal().count(&allowed) == 2)?;
    Ok(())
}
