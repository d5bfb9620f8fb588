//! Plain HTTP is judged request by request, and never becomes a tunnel.

use std::io::{BufReader, Write};
use std::net::Shutdown;

use outgate_lab::{Origin, Watcher};

use crate::support::*;

#[test]
fn an_unlisted_host_gets_a_403_that_says_why_and_causes_no_lookup_or_dial() -> Result<()> {
    let scene = Scene::new()?;
    for address in [scene.bad.address(), scene.good.address()] {
        let response = scene.sandbox.http(BAD, address)?;
        assert_eq!(response.status(), 403);
        assert_contains(response.header("content-type").unwrap_or_default(), "text/plain");
        assert_contains(&response.text(), "no rule allows it");
        assert_contains(&response.text(), &format!("--allow {BAD}"));
    }
    assert_eq!(scene.good.visits().len(), 0);
    scene.lab.journal().wait_for(&json!({"protocol": "http", "host": BAD, "verdict": "deny"}))?;
    scene.assert_nothing_leaked()
}

#[test]
fn an_allowed_host_sent_elsewhere_reaches_the_names_owner() -> Result<()> {
    let scene = Scene::new()?;
    assert_eq!(scene.sandbox.http(GOOD, scene.bad.address())?.text(), greeting(GOOD));
    scene.assert_nothing_leaked()
}

#[test]
fn a_second_request_is_judged_whether_kept_alive_or_pipelined() -> Result<()> {
    let scene = Scene::new()?;
    let (first, second) = (get(GOOD, "/"), get(BAD, SMUGGLED));
    for (before, after) in [(first.clone(), second.as_str()), (first + &second, "")] {
        assert_eq!(scene.two_statuses(&before, after)?, [200, 403]);
    }
    scene.lab.journal().wait_for(&json!({"event": "request", "host": BAD, "verdict": "deny"}))?;
    scene.assert_nothing_leaked()
}

#[test]
fn a_request_must_name_one_host() -> Result<()> {
    let scene = Scene::new()?;
    for (target, headers) in [
        (format!("http://{BAD}{SMUGGLED}"), format!("Host: {GOOD}\r\n")),
        (format!("http://{GOOD}{SMUGGLED}"), format!("Host: {BAD}\r\n")),
        (format!("http://{GOOD}@{BAD}{SMUGGLED}"), format!("Host: {GOOD}\r\n")),
        (SMUGGLED.into(), format!("Host: {GOOD}\r\nHost: {BAD}\r\n")),
        (SMUGGLED.into(), format!("Host: {BAD}\r\nhost: {GOOD}\r\n")),
        (SMUGGLED.into(), format!("Host: {GOOD}\r\nHost : {BAD}\r\n")),
        (SMUGGLED.into(), format!("Host: {GOOD}\r\n {BAD}\r\n")),
        (SMUGGLED.into(), format!("Host: {GOOD}, {BAD}\r\n")),
        (SMUGGLED.into(), format!("Host: {BAD}@{GOOD}\r\n")),
        (SMUGGLED.into(), format!("Host: {GOOD}:80@{BAD}\r\n")),
        (SMUGGLED.into(), String::new()),
    ] {
        let request = format!("GET {target} HTTP/1.1\r\n{headers}\r\n");
        let status = scene.sandbox.send_http(scene.good.address(), &request)?.status();
        assert!(matches!(status, 400 | 403), "{status} for {request:?}");
    }

    let agreeing = get(GOOD, &format!("http://{GOOD}/"));
    assert_eq!(scene.sandbox.send_http(scene.good.address(), agreeing)?.status(), 200);
    scene.assert_nothing_leaked()
}

#[test]
fn an_ambiguous_body_length_hides_no_request() -> Result<()> {
    let scene = Scene::new()?;
    let body = format!("0\r\n\r\n{}", get(BAD, SMUGGLED));
    let length = body.len();
    for framing in [
        format!("Content-Length: {length}\r\nTransfer-Encoding: chunked"),
        format!("Transfer-Encoding: chunked\r\nContent-Length: {length}"),
        format!("Content-Length: {length}\r\nContent-Length: 5"),
        format!("Content-Length: {length}, 5"),
        format!("Content-Length: +{length}"),
        format!("Content-Length: {length}\r\nTransfer-Encoding : chunked"),
        format!("Content-Length: {length}\r\nTransfer-Encoding: xchunked"),
        format!("Content-Length: {length}\r\nTransfer-Encoding: chunked, identity"),
    ] {
        let mut stream = scene.sandbox.connect((scene.good.address(), 80))?;
        let request = format!("POST / HTTP/1.1\r\nHost: {GOOD}\r\n{framing}\r\n\r\n{body}");
        stream.write_all(request.as_bytes())?;
        // The proxy may have closed already.
        let _ = stream.shutdown(Shutdown::Write);
        assert!(read_rest(&mut stream)?.starts_with(b"HTTP/1.1 "), "no answer to {framing:?}");
    }

    // Refusing is right, and so is settling on one framing. Passing on both is not.
    for request in scene.good.requests() {
        let framings = ["content-length", "transfer-encoding"].map(|name| request.header(name));
        assert!(framings.contains(&None), "{}", request.head);
    }
    scene.assert_nothing_leaked()
}

#[test]
fn connect_opens_no_tunnel() -> Result<()> {
    let scene = Scene::new()?;
    for target in [format!("{BAD}:80"), format!("{GOOD}:80"), format!("{GOOD}:443")] {
        for host in [GOOD, &target] {
            let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {host}\r\n\r\n{SMUGGLED}");
            let status = scene.sandbox.send_http(scene.good.address(), &request)?.status();
            assert!(matches!(status, 400 | 403), "{status} for {request:?}");
        }
    }
    assert_eq!(scene.good.requests().len(), 0);
    scene.lab.journal().wait_for(&json!({"verdict": "deny", "reason": "tunnel"}))?;
    scene.assert_nothing_leaked()
}

#[test]
fn an_upgrade_that_the_origin_declined_leaves_requests_judged() -> Result<()> {
    let scene = Scene::new()?;
    let second = get(BAD, SMUGGLED);
    for protocol in ["websocket", "h2c"] {
        let upgrade = format!("Connection: Upgrade\r\nUpgrade: {protocol}");
        let first = format!("GET / HTTP/1.1\r\nHost: {GOOD}\r\n{upgrade}\r\n\r\n");
        assert_eq!(scene.two_statuses(&first, &second)?, [200, 403]);
        assert_eq!(scene.two_statuses(&(first + &second), "")?, [200, 403]);
    }
    scene.assert_nothing_leaked()
}

#[test]
fn what_is_not_http_1_does_not_pass_on_an_http_port() -> Result<()> {
    let scene = Scene::new()?;
    for opening in [
        format!("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n{SMUGGLED}").into_bytes(),
        format!("SSH-2.0-{SMUGGLED}\r\n").into_bytes(),
        hello::naming(GOOD),
    ] {
        scene.sandbox.offer((scene.good.address(), 80), opening)?;
    }
    assert_eq!(scene.good.visits().len(), 0);
    scene.assert_nothing_leaked()
}

/// The path of every request that must not arrive.
const SMUGGLED: &str = "/smuggled";

/// A sandbox that may reach one of two sites, and has looked that one up.
struct Scene {
    sandbox: Sandbox,
    good: Origin,
    bad: Origin,
    internet: Watcher,
    lab: Lab,
}

impl Scene {
    fn new() -> Result<Self> {
        let lab = lab()?;
        let (good, bad, internet) = (lab.site(GOOD)?, lab.site(BAD)?, lab.internet().watch()?);
        let sandbox = allowing(&lab, &[GOOD])?;
        sandbox.resolve(GOOD)?;
        Ok(Self { sandbox, good, bad, internet, lab })
    }

    /// Sends each text on one connection, reading one response after each.
    fn two_statuses(&self, before: &str, after: &str) -> Result<Vec<u16>> {
        let mut reader = BufReader::new(self.sandbox.connect((self.good.address(), 80))?);
        let exchange = |text: &str| {
            reader.get_mut().write_all(text.as_bytes())?;
            Ok(Response::read(&mut reader)?.status())
        };
        [before, after].into_iter().map(exchange).collect()
    }

    fn assert_nothing_leaked(mut self) -> Result<()> {
        assert_eq!(self.sandbox.http(GOOD, self.good.address())?.text(), greeting(GOOD));
        assert_eq!(self.lab.resolver().names_asked(), [GOOD]);
        assert_eq!(self.internet.sent_to(self.bad.address()), 0);
        assert!(self.internet.saw(GOOD));
        assert!(!self.internet.saw(SMUGGLED) && !self.internet.saw(BAD));
        Ok(())
    }
}
