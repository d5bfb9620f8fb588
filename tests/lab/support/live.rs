//! Sandboxes under a daemon, and streams that stay open while it changes.

use std::ffi::OsStr;
use std::io::{ErrorKind, Read, Seek, Write};
use std::net::{IpAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;

use outgate_lab::{Connection, Daemon, Namespace, Origin, Process};
use serde_json::Value;

use super::{Client, Context, Lab, Result, assert_echoes, json};

/// The port of [`echo`].
pub(crate) const ECHO: u16 = 7000;

/// A second name to allow.
pub(crate) const OTHER: &str = "other.example.test";

/// An attached sandbox whose interface and policy file are named after it.
pub(crate) fn guarded(lab: &Lab, name: &str, subnet: u8, yaml: &str) -> Result<Namespace> {
    let guest = lab.guest(name, subnet)?;
    write_policy(lab, lab.path(format!("policies/{name}.yaml")), yaml)?;
    outgate(lab, &["attach", "--name", name, "--interface", name, "--policy", name])?;
    Ok(guest)
}

/// Writes a file from another process. Were it open in this one, a program that another test is
/// starting could inherit it for a moment, and the daemon refuses a file that has a writer.
pub(crate) fn write_policy(lab: &Lab, path: impl AsRef<Path>, text: impl AsRef<str>) -> Result<()> {
    let mut source = tempfile::tempfile()?;
    source.write_all(text.as_ref().as_bytes())?;
    source.rewind()?;
    let shell = lab.host().command("sh").args(["-c", r#"cat > "$0""#]).arg(path.as_ref());
    Ok(shell.with(|it| it.stdin(source)).read().map(drop)?)
}

/// A policy that allows the echo servers of these names.
pub(crate) fn echoes(names: &[&str]) -> String {
    let rules: Vec<_> = names.iter().map(|name| format!("{name}:{ECHO}")).collect();
    format!("allow: {}\n", json!(rules))
}

/// An echo server with a name and an address of its own.
pub(crate) fn echo(lab: &Lab, name: &str) -> Result<Origin> {
    Ok(lab.serve((lab.name(name), ECHO), Connection::echo)?)
}

/// A stream to the name's echo server, shown to work.
pub(crate) fn open(guest: &Namespace, name: &str) -> Result<TcpStream> {
    open_at(guest, guest.resolve(name)?)
}

pub(crate) fn open_at(guest: &Namespace, address: IpAddr) -> Result<TcpStream> {
    let stream = guest.connect((address, ECHO))?;
    assert_echoes(&stream, "hello\n")?;
    Ok(stream)
}

/// The stream is reset, and what is written to it now does not reach `origin`.
pub(crate) fn assert_reset(mut stream: &TcpStream, origin: &Origin) {
    let outcome = stream.write_all(b"too late\n").and_then(|()| stream.read(&mut [0]));
    assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    assert!(!origin.visits().iter().any(|visit| visit.received.ends_with(b"too late\n")));
}

/// A new connection is turned away at once, by the kernel or the worker, and `origin` hears nothing.
pub(crate) fn assert_refused(guest: &Namespace, origin: &Origin) -> Result<()> {
    let heard = || origin.visits().iter().filter(|it| it.received.starts_with(b"anyone")).count();
    if let Err(error) = guest.assert_cut((origin.address(), ECHO)) {
        let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        assert_eq!(kind, Some(ErrorKind::ConnectionRefused), "{error:#}");
    }
    assert_eq!(heard(), 0);
    Ok(())
}

/// Runs a command that must succeed.
pub(crate) fn outgate(lab: &Lab, args: &[&str]) -> Result<String> {
    Ok(lab.outgate().args(args).read()?)
}

/// What the API shows of a sandbox.
pub(crate) fn show(daemon: &Daemon, name: &str) -> Result<Value> {
    let response = daemon.call("GET", &format!("/v1/sandboxes/{name}"), "")?;
    assert_eq!(response.status(), 200, "{}", response.text());
    Ok(serde_json::from_slice(&response.body)?)
}

/// The value of one series, given with its labels.
pub(crate) fn metric(daemon: &Daemon, series: &str) -> Result<u64> {
    let text = daemon.call("GET", "/metrics", "")?.text();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("no {series} in:\n{text}"))?.parse()?)
}

pub(crate) fn is_ready(daemon: &Daemon) -> bool {
    daemon.call("GET", "/readyz", "").is_ok_and(|response| response.status() == 200)
}

/// Sets a running process's limits. Its own user may, where root would need `CAP_SYS_RESOURCE`.
pub(crate) fn prlimit(
    lab: &Lab,
    process: Process,
    limits: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<()> {
    let id = user(process)?;
    let command = lab.host().command("prlimit").with(|it| it.uid(id).gid(id));
    Ok(command.arg(format!("--pid={}", process.0)).args(limits).read().map(drop)?)
}

pub(crate) fn user(process: Process) -> Result<u32> {
    let ids = process.status("Uid").context("the process is gone")?;
    Ok(ids.split_whitespace().next().unwrap_or_default().parse()?)
}

/// One brief try at an echo, for where packets may vanish without an answer.
pub(crate) fn knock(guest: &Namespace, address: IpAddr) -> Result<()> {
    let patience = std::time::Duration::from_millis(200);
    let stream =
        guest.enter(|| TcpStream::connect_timeout(&(address, ECHO).into(), patience))??;
    stream.set_read_timeout(Some(patience))?;
    assert_echoes(&stream, "knock\n")
}

/// What the API shows of the gateway.
pub(crate) fn gateway(daemon: &Daemon) -> Result<Value> {
    Ok(serde_json::from_slice(&daemon.call("GET", "/v1/gateway", "")?.body)?)
}

pub(crate) fn write_config(lab: &Lab, text: impl ToString) -> Result<()> {
    write_policy(lab, lab.path("config.yaml"), text.to_string())
}

/// Replaces the daemon by another of the same build.
pub(crate) fn take_over(lab: &Lab, daemon: &mut Daemon) -> Result<()> {
    Ok(lab.take_over(daemon, lab.outgate())?)
}
