//! Pulls from registries that falter, redirect, or lie behind a proxy.

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_lab::{Origin, Request};

use super::build::{Image, Tar, digest};
use super::registry::log_in;
use super::*;
use crate::chaining::{PASSWORD, PROXY, Squid};

#[test]
fn a_pull_outlasts_errors_resets_and_cut_downloads() -> Result<()> {
    use Fault::*;
    let lab = lab()?;
    let script = [
        // The manifest, the configuration and the layer.
        &[Reset, Cut, None][..],
        &[Status(503, "0"), Status(429, "1"), None],
        &[Cut, Cut, CutIgnoringRange, WrongRange, None],
    ];
    let registry = faltering(&lab, local(5000), script.concat())?;
    let began = Instant::now();
    let output = pull(&lab, "127.0.0.1:5000/a:1").arg("--plain-http").output()?;
    assert!(output.status.success(), "{output:?}");
    assert!(began.elapsed() >= Duration::from_secs(1));
    let said = String::from_utf8(output.stderr)?;
    assert_contains(&said, "answered 503 Service Unavailable; trying again in 0.");
    assert_contains(&said, "the download broke off: the peer closed the connection too early");

    let (requests, size) = (registry.requests(), image().stored[0].len());
    let ranges: Vec<_> = requests.iter().filter_map(|it| it.header("range")).collect();
    let (first, second) = (size / 4, size / 4 + (size - size / 4) / 4);
    assert_eq!(ranges, [first, second, second].map(|it| format!("bytes={it}-")));
    assert_eq!(report(&lab, &["list"])?[0]["id"], digest(&image().config));
    Ok(())
}

#[test]
fn retries_are_bounded_and_a_refusal_is_not_retried() -> Result<()> {
    let lab = lab()?;
    for (port, fault, complaint, requests) in [
        (5000, Fault::Status(502, "0"), "502 Bad Gateway; gave up after 6 attempts", 6),
        (5001, Fault::Status(429, "86400"), "it asks for a wait of 86400 s", 1),
        (5002, Fault::Status(403, "0"), "403 Forbidden", 1),
    ] {
        let registry = faltering(&lab, local(port), vec![fault; 10])?;
        assert_complains(
            pull(&lab, &format!("127.0.0.1:{port}/a:1")).arg("--plain-http"),
            complaint,
        );
        assert_eq!(registry.requests().len(), requests);
    }
    Ok(())
}

#[test]
fn a_registry_that_is_redirected_to_gets_its_own_login_and_no_other() -> Result<()> {
    let lab = lab()?;
    let (vanity, real, far) = (local(5000), local(5001), SocketAddr::from((Lab::HOST, 5002)));
    let front = guarded(&lab, vanity, "front", move |request| {
        let location = match request.target().split('/').collect::<Vec<_>>()[2..] {
            ["old", kind, version] => format!("../../a/{kind}/{version}"),
            ["a", kind, version] => format!("http://{real}/v2/team/a/{kind}/{version}"),
            ["far", kind, version] => format!("http://{far}/v2/team/a/{kind}/{version}"),
            _ => request.target().to_owned(),
        };
        Response::new(307, "").with("Location", &location)
    })?;
    let back = guarded(&lab, real, "back", |request| Response::new(200, part(request)))?;
    let remote = guarded(&lab, far, "far", |request| Response::new(200, part(request)))?;
    let pull = |name| pull(&lab, &format!("{vanity}/{name}:1")).arg("--plain-http");
    let login = |user| json!({"auth": STANDARD.encode(format!("{user}:sesame"))});

    log_in(&lab, json!({"auths": {vanity.to_string(): login("front")}}))?;
    assert_complains(pull("old"), &format!("docker login {real}"));
    let all = [(vanity, "front"), (real, "back"), (far, "far")];
    let all = Value::from_iter(all.map(|(host, user)| (host.to_string(), login(user))));
    log_in(&lab, json!({"auths": all}))?;
    pull("old").read()?;
    assert_complains(pull("far"), &format!("pull {far}/team/a itself"));
    assert_complains(pull("loop"), "redirects too many times");

    let token = "/token?scope=repository%3Ateam%2Fa%3Apull";
    assert!(back.requests().iter().any(|request| request.target() == token));
    for (origin, user) in [(front, "front"), (back, "back")] {
        let own = [basic(user), format!("Bearer {user}")];
        for request in origin.requests() {
            assert!(request.header("authorization").is_none_or(|it| own.contains(&it.into())));
        }
    }
    assert!(remote.requests().iter().all(|request| request.header("authorization").is_none()));
    Ok(())
}

#[test]
fn https_is_not_left_for_http() -> Result<()> {
    let lab = lab()?;
    let plain = faltering(&lab, local(5001), Vec::new())?;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    fs::write(lab.path("registry.pem"), identity.cert.pem())?;
    let tls = rustls::ServerConfig::builder_with_provider(outgate_api::tls::PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;
    let tls = std::sync::Arc::new(tls);
    lab.serve_in(lab.host(), local(5000), move |client| {
        let location = format!("http://{}/v2/a/manifests/1", local(5001));
        client.tls(tls.clone())?.answer(|_| Response::new(307, "").with("Location", &location))
    })?;
    let pull = pull(&lab, "127.0.0.1:5000/a:1").arg("--registry-ca").arg(lab.path("registry.pem"));
    assert_complains(pull, "http://127.0.0.1:5001, which is not HTTPS");
    assert!(plain.visits().is_empty());
    Ok(())
}

#[test]
fn pulls_take_the_upstream_proxy_of_a_flag_a_variable_or_the_config() -> Result<()> {
    let lab = lab()?;
    let hello = Image::saying("hello")?;
    let address = lab.name(GOOD);
    lab.web(address, move |request| Response::new(200, part_of(&hello, request)))?;
    let squid = Squid::start(&lab, "acl wanted dst all")?;
    let url = |password| format!("http://gate:{password}@{}", squid.address);
    let trusting = |command: Command| command.arg("--registry-ca").arg(lab.path("shared/ca.pem"));
    // Only the proxy can resolve the name.
    let tag = |tag| format!("{GOOD}/a:{tag}");

    let refused = trusting(pull(&lab, &tag(1))).args(["--upstream-proxy", &url("wrong")]);
    assert_complains(refused, &format!("proxy {}: the proxy answered 407", squid.address));
    let create = outgate(&lab, &["create", "--name", "box", "--image", &tag(1)]);
    assert_complains(trusting(create).env("OUTGATE_UPSTREAM_PROXY", url("wrong")), "answered 407");
    let by_variable = trusting(run(&lab, &tag(1))).env("OUTGATE_UPSTREAM_PROXY", url(PASSWORD));
    assert_eq!(by_variable.env("HTTPS_PROXY", format!("http://{PROXY}:1")).read()?, "hello\n");
    squid.wait_for(&format!("{GOOD}:443 gate 200"))?;

    fs::write(lab.path("login"), format!("gate:{PASSWORD}\n"))?;
    let proxy = format!("http://{}", squid.address);
    let config = json!({"upstream_proxy": proxy, "upstream_proxy_credentials": "login"});
    fs::write(lab.path("config.yaml"), config.to_string())?;
    let by_address = || pull(&lab, &format!("{address}/a:1")).arg("--plain-http");
    by_address().read()?;
    squid.wait_for(&format!("{address}:80 gate 200"))?;

    fs::write(lab.path("login"), "gate:wrong\n")?;
    assert_complains(by_address(), "answered 407");
    by_address().args(["--upstream-proxy-bypass", &format!("{address}/32")]).read()?;
    Ok(())
}

#[derive(Clone, Copy)]
enum Fault {
    None,
    Reset,
    /// With a `Retry-After`.
    Status(u16, &'static str),
    /// A quarter of what is left arrives.
    Cut,
    CutIgnoringRange,
    WrongRange,
}

/// A registry of [`image`] that answers each request with the next fault.
fn faltering(lab: &Lab, address: SocketAddr, faults: Vec<Fault>) -> Result<Origin> {
    let faults = Mutex::new(faults.into_iter());
    Ok(lab.serve_in(lab.host(), address, move |mut client| {
        let request = client.request()?.ok_or(io::ErrorKind::UnexpectedEof)?;
        let fault = faults.lock().expect("no answer panicked").next().unwrap_or(Fault::None);
        let body = part(&request);
        let range = request.header("range").and_then(|it| it[6..it.len() - 1].parse().ok());
        let from = match fault {
            Fault::CutIgnoringRange => 0,
            Fault::WrongRange => 1,
            _ => range.unwrap_or(0),
        };
        let (size, range) = (body.len(), format!("bytes {from}-{}/{}", body.len() - 1, body.len()));
        let response = match fault {
            Fault::Reset => return client.reset(),
            Fault::Status(status, wait) => Response::new(status, "").with("Retry-After", wait),
            _ if from > 0 => Response::new(206, &body[from..]).with("Content-Range", &range),
            _ => Response::new(200, body),
        };
        let mut bytes = response.with("Connection", "close").to_bytes();
        if matches!(fault, Fault::Cut | Fault::CutIgnoringRange) {
            bytes.truncate(bytes.len() - (size - from) + (size - from) / 4);
        }
        client.write_all(&bytes)
    })?)
}

/// A registry that wants a token, and gives one for the login of `user`.
fn guarded(
    lab: &Lab,
    address: SocketAddr,
    user: &'static str,
    respond: impl Fn(&Request) -> Response + Send + Sync + 'static,
) -> Result<Origin> {
    let challenge = format!(r#"Bearer realm="http://{address}/token""#);
    Ok(lab.serve_in(lab.host(), address, move |client| {
        client.answer(|request| match request.header("authorization") {
            Some(it) if it == basic(user) => Response::new(200, json!({"token": user}).to_string()),
            Some(it) if it == format!("Bearer {user}") => respond(request),
            _ => Response::new(401, "").with("WWW-Authenticate", &challenge),
        })
    })?)
}

fn basic(user: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:sesame")))
}

fn image() -> Image {
    Image::new(json!({}), [Tar::new().file("a", payload(5000))])
}

fn part(request: &Request) -> Vec<u8> {
    part_of(&image(), request)
}

fn part_of(image: &Image, request: &Request) -> Vec<u8> {
    let mut blobs = image.stored.iter().chain([&image.config]);
    blobs.find(|blob| request.target().ends_with(&digest(blob))).unwrap_or(&image.manifest).clone()
}

fn local(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
