//! `--upstream-proxy`, through a real Squid, and through mocks for what Squid cannot be made to do.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Child;

use outgate_lab::Connection;

use crate::support::*;

#[test]
fn squid_carries_every_protocol_to_the_checked_address() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?.address(), lab.site(BAD)?);
    lab.serve((good, 7000), |mut client| {
        client.write_all(BANNER)?;
        client.echo()
    })?;
    let squid = Squid::start(&lab, &format!("acl wanted dst {good}"))?;
    let run = lab.run().env("OUTGATE_UPSTREAM_PROXY", url(PASSWORD));
    let sandbox = Sandbox::start(run.args(["--allow", GOOD, "--allow", RAW]))?;

    assert_eq!(sandbox.resolve(GOOD)?, good);
    assert_eq!(sandbox.https(&lab, GOOD, good)?, greeting(GOOD));
    assert_eq!(sandbox.http(GOOD, good)?.text(), greeting(GOOD));
    let (mut stream, mut banner) = (sandbox.connect((good, 7000))?, [0; BANNER.len()]);
    stream.read_exact(&mut banner)?;
    assert_eq!(banner, BANNER);
    assert_echoes(&stream, payload(10_000))?;
    drop(stream);
    assert_eq!(sandbox.http(BAD, bad.address())?.status(), 403);

    for port in [80, 443, 7000] {
        squid.wait_for(&format!("{good}:{port} gate 200"))?;
    }
    assert_eq!((squid.log().lines().count(), bad.visits().len()), (3, 0));
    let proxy = squid.address.to_string();
    lab.journal()
        .wait_for(&json!({"event": "close", "address": good, "upstream_remote": proxy}))?;
    Ok(())
}

#[test]
fn squid_carries_an_inspected_connection() -> Result<()> {
    let lab = lab()?;
    let good = lab.site(GOOD)?.address();
    let squid = Squid::start(&lab, "acl wanted dst all")?;
    let rule = format!("{{host: {GOOD}, http: [{{methods: [GET]}}]}}");
    let run = lab.run_inspected().args(["--upstream-proxy", &url(PASSWORD), "--allow", &rule]);
    assert_eq!(
        run.args(["--", "curl", "-fsS", &format!("https://{GOOD}/")]).read()?,
        greeting(GOOD)
    );
    squid.wait_for(&format!("{good}:443 gate 200"))
}

#[test]
fn squid_is_given_names_only_if_the_operator_chooses() -> Result<()> {
    let lab = lab()?;
    let good = lab.site(GOOD)?;
    let squid = Squid::start(&lab, &format!("acl wanted dstdomain -n {GOOD}"))?;
    let curl = |by| {
        let run = lab.run().args(["--upstream-proxy", &url(PASSWORD), "--upstream-proxy-by", by]);
        run.args(["--allow", GOOD, "--", "curl", "-fsS", &format!("https://{GOOD}/")])
    };

    let refusal = String::from_utf8(curl("address").output()?.stderr)?;
    assert_contains(&refusal, &format!("answered 403 Forbidden for {}:443", good.address()));
    assert_contains(&refusal, "use --upstream-proxy-by name");
    assert_eq!(good.visits().len(), 0);
    assert_eq!(curl("name").read()?, greeting(GOOD));
    squid.wait_for(&format!("{GOOD}:443 gate 200"))
}

#[test]
fn a_wrong_password_is_explained_and_mended_live_and_none_is_shown() -> Result<()> {
    let lab = lab()?;
    let good = lab.site(GOOD)?;
    let _squid = Squid::start(&lab, "acl wanted dst all")?;
    fs::write(lab.path("login"), "gate:stale-word\n")?;
    let config = format!("upstream_proxy: http://{PROXY}:3128\nupstream_proxy_credentials: login");
    fs::write(lab.path("config.yaml"), config)?;
    let daemon = lab.daemon(&[])?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let refusal = sandbox.http(GOOD, good.address())?;
    assert_eq!((refusal.status(), good.visits().len()), (502, 0));
    assert_contains(&refusal.text(), "does not accept the credentials");
    let record = lab.journal().wait_for(&json!({"ended": "unreachable"}))?;
    assert_contains(&record.to_string(), "answered 407");

    fs::write(lab.path("login"), format!("gate:{PASSWORD}\n"))?;
    let passes = || sandbox.http(GOOD, good.address()).is_ok_and(|it| it.status() == 200);
    wait_until("the new password be used", passes)?;

    let gateway = daemon.call("GET", "/v1/gateway", "")?.text();
    assert_contains(&gateway, &format!("\"http://{PROXY}:3128\""));
    let seen = good.requests().into_iter().map(|request| request.head).collect();
    assert_no_password(
        &[gateway, seen, daemon.log(), refusal.text(), lab.journal().lines().concat()].concat(),
    );
    Ok(())
}

#[test]
fn no_error_or_help_quotes_the_password() -> Result<()> {
    let lab = lab()?;
    let url = format!("http://gate:{PASSWORD}@{PROXY}");
    for (config, words, complaint) in [
        (format!("upstream_proxy: {url}"), "ps", "must end with a port"),
        (format!("upstream_prxy: {url}:3128"), "ps", "upstream_prxy"),
        (format!("upstream_proxy: {url}:3128"), "ps --upstream-proxy-credentials=f", "both"),
        (String::new(), "ps --upstream-proxy-by=name", "--upstream-proxy is not"),
    ] {
        fs::write(lab.path("config.yaml"), config)?;
        let stderr = String::from_utf8(lab.outgate().args(words.split(' ')).output()?.stderr)?;
        assert_contains(&stderr, complaint);
        assert_no_password(&stderr);
    }
    let help =
        lab.outgate().env("OUTGATE_UPSTREAM_PROXY", url).args(["daemon", "--help"]).read()?;
    assert_contains(&help, "OUTGATE_UPSTREAM_PROXY");
    assert_no_password(&help);
    Ok(())
}

#[test]
fn a_greeting_in_the_same_segment_as_the_answer_is_not_lost() -> Result<()> {
    let lab = lab()?;
    let good = lab.name(GOOD);
    lab.serve((lab.name(PROXY), 3128), |mut client| {
        client.request()?;
        let long = "x".repeat(3000);
        let heads = format!("HTTP/1.1 100 Wait\r\n\r\nHTTP/1.0 200 OK\r\nVia: {long}\r\n\r\n");
        client.write_all(&[heads.as_bytes(), BANNER].concat())
    })?;
    let sandbox = Sandbox::start(lab.run().args(["--upstream-proxy", &url("-"), "--allow", RAW]))?;
    sandbox.resolve(GOOD)?;
    assert_eq!(read_rest(&mut sandbox.connect((good, 7000))?)?, BANNER);
    Ok(())
}

#[test]
fn only_services_bypassed_ranges_and_udp_go_round_a_proxy_that_is_down() -> Result<()> {
    const NEAR: &str = "near.example.test";
    const CACHE: &str = "cache.example.test";
    let lab = lab()?;
    let (good, near) = (lab.site(GOOD)?, lab.site(NEAR)?.address());
    lab.site(PROXY)?;
    lab.echo_udp((good.address(), 7000))?;
    lab.serve_in(lab.host(), ([127, 0, 0, 1], 3142), Connection::echo)?;
    let flags = format!(
        "--upstream-proxy={} --upstream-proxy-bypass={near}/32 --service={CACHE}:7000=127.0.0.1:3142 \
         --allow={GOOD} --allow=udp://{GOOD}:7000 --allow={NEAR} --allow={CACHE}:7000",
        url("-")
    );
    let sandbox = Sandbox::start(lab.run().args(flags.split_whitespace()))?;

    let refusal = sandbox.http(GOOD, sandbox.resolve(GOOD)?)?.text();
    assert_contains(&refusal, "the upstream proxy cannot be reached: connection refused");
    assert_eq!(good.visits().len(), 0);
    sandbox.assert_reaches(&lab, NEAR)?;
    assert_echoes(&sandbox.connect((sandbox.resolve(CACHE)?, 7000))?, "cached")?;
    let udp = sandbox.network().udp((good.address(), 7000))?;
    udp.send(b"ping")?;
    assert_eq!(udp.recv(&mut [0; 16])?, 4);
    Ok(())
}

pub(crate) fn url(password: &str) -> String {
    format!("http://gate:{password}@{PROXY}:3128")
}

#[track_caller]
fn assert_no_password(text: &str) {
    // The last is how `gate:s` begins in Base64.
    for secret in [PASSWORD, "stale-word", "Z2F0ZTpz"] {
        assert!(!text.contains(secret), "{secret} is in:\n{text}");
    }
}

/// Squid in the lab's internet, at [`PROXY`]. It wants [`PASSWORD`], and allows the ACL `wanted`.
pub(crate) struct Squid {
    child: Child,
    pub(crate) address: SocketAddr,
    folder: PathBuf,
}

impl Squid {
    pub(crate) fn start(lab: &Lab, wanted: &str) -> Result<Self> {
        let (ip, folder): (IpAddr, _) = (lab.name(PROXY), lab.path("squid"));
        let (address, at, resolver) = (SocketAddr::new(ip, 3128), folder.display(), Lab::RESOLVER);
        lab.internet().add_address("lo", &format!("{ip}/32"))?;
        // It gives up root, and then may not be able to enter the repository.
        fs::create_dir(&folder)?;
        programs::copy(lab, format!("{TOOLS}/basic_ncsa_auth"), folder.join("auth"))?;
        fs::write(folder.join("users"), format!("gate:{PASSWORD_HASH}\n"))?;
        for (name, mode) in [("", 0o777), ("users", 0o644)] {
            fs::set_permissions(folder.join(name), Permissions::from_mode(mode))?;
        }
        let config = format!(
            "http_port {address}
             visible_hostname {PROXY}
             dns_nameservers {resolver}
             cache_effective_user nobody
             auth_param basic program {at}/auth {at}/users
             acl known proxy_auth REQUIRED
             {wanted}
             http_access deny !known
             http_access allow wanted
             http_access deny all
             logformat brief %ru %un %>Hs
             access_log stdio:{at}/access.log brief CONNECT
             cache_log /dev/null
             cache_mem 0
             max_filedescriptors 256
             pid_filename none
             pinger_enable off
             mime_table /dev/null
             icon_directory {at}
             error_directory {at}
             unlinkd_program /bin/true
             logfile_daemon /bin/true\n"
        );
        fs::write(folder.join("squid.conf"), config)?;
        // Its shared memory is the machine's, and named after the service.
        let service = format!("lab{}", lab.path("").display())
            .replace(|c: char| !c.is_ascii_alphanumeric(), "");
        let service = &service[service.len().saturating_sub(24)..];
        let stderr = File::create(folder.join("stderr"))?;
        let squid = lab.internet().command(format!("{TOOLS}/squid"));
        let squid = squid.args(["-N", "-d1", "-n", service, "-f"]).arg(folder.join("squid.conf"));
        let child = squid.with(|it| it.stderr(stderr)).spawn()?;
        let squid = Self { child, address, folder };
        wait_until("Squid listen", || lab.internet().connect(address).is_ok())
            .with_context(|| fs::read_to_string(squid.folder.join("stderr")).unwrap_or_default())?;
        Ok(squid)
    }

    /// A line for each `CONNECT` that has ended: its target, user and status.
    fn log(&self) -> String {
        fs::read_to_string(self.folder.join("access.log")).unwrap_or_default()
    }

    pub(crate) fn wait_for(&self, line: &str) -> Result<()> {
        wait_until(line, || self.log().contains(line)).with_context(|| self.log())
    }
}

impl Drop for Squid {
    fn drop(&mut self) {
        // Not SIGKILL, which would leave its shared memory behind.
        let _ = outgate_lab::Process(self.child.id()).signal(rustix::process::Signal::INT);
        let _ = self.child.wait();
    }
}

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools");
pub(crate) const PROXY: &str = "proxy.example.test";
pub(crate) const PASSWORD: &str = "sesame-1234";
/// From `openssl passwd -apr1`.
const PASSWORD_HASH: &str = "$apr1$outgate1$J69PtIuty4bXYGOz0674S0";
const BANNER: &[u8] = b"220 ready\r\n";
