//! Sandboxes that someone else made, and the commands that guard them.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use outgate_lab::{Connection, Namespace, Origin, Watcher};
use serde_json::Value;

use super::{Client, Lab, Result, assert_echoes, assert_fails, wait_until};

/// Runs a command line whose arguments have no spaces, and requires success.
pub(crate) fn cli(lab: &Lab, line: &str) -> Result<String> {
    Ok(lab.outgate().args(line.split(' ')).read()?)
}

pub(crate) fn cli_json(lab: &Lab, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&cli(lab, &format!("{line} --json"))?)?)
}

/// The complaint of a command line that the daemon must refuse.
pub(crate) fn refusal(lab: &Lab, line: &str) -> Result<String> {
    let output = lab.outgate().args(line.split(' ')).output()?;
    let complaint = String::from_utf8(output.stderr)?;
    assert_eq!(output.status.code(), Some(1), "{line}: {complaint}");
    Ok(complaint)
}

/// Writes the policy `name` into the daemon's folder.
pub(crate) fn name_policy(lab: &Lab, name: &str, yaml: &str) -> Result<()> {
    std::fs::create_dir_all(lab.path("policies"))?;
    super::live::write_policy(lab, lab.path(format!("policies/{name}.yaml")), yaml)
}

/// An echo server that first says, on a line, which address it sees the client at.
pub(crate) fn mirror(lab: &Lab, inside: &Namespace, at: impl Into<SocketAddr>) -> Result<Origin> {
    Ok(lab.serve_in(inside, at, |mut client: Connection| {
        let line = format!("{}\n", client.socket().peer_addr()?.ip());
        std::io::Write::write_all(&mut client, line.as_bytes())?;
        client.echo()
    })?)
}

/// Talks to a [`mirror`], and returns the address that it saw.
pub(crate) fn seen_as(from: &Namespace, to: impl Into<SocketAddr>) -> Result<IpAddr> {
    let (stream, mut line) = (Client::connect(from, to)?, String::new());
    std::io::BufRead::read_line(&mut std::io::BufReader::new(&stream), &mut line)?;
    assert_echoes(&stream, "ping")?;
    Ok(line.trim().parse()?)
}

/// Sends a SYN that is to go unanswered. What shows that is the record, and the far side.
pub(crate) fn knock(from: &Namespace, to: impl Into<SocketAddr>) -> Result<()> {
    let to = to.into();
    let attempt = from.enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(20)))?;
    assert_fails(attempt, "timed out");
    Ok(())
}

/// Tells a closed interface from an open one, by datagrams that only an open one lets out.
pub(crate) struct Leaks(Watcher);

impl Leaks {
    pub(crate) fn watch(lab: &Lab) -> Result<Self> {
        Ok(Self(lab.internet().watch()?))
    }

    /// `mark` gets out, and nothing that was sent as closed has.
    pub(crate) fn assert_open(&mut self, guest: &Namespace, mark: &str) -> Result<()> {
        guest.udp((Lab::SILENT, 9))?.send(mark.as_bytes())?;
        wait_until(mark, || self.0.saw(mark))?;
        assert!(!self.0.saw(CLOSED), "a closed interface leaked");
        Ok(())
    }

    /// A later [`Self::assert_open`] also catches a datagram that was still on its way.
    pub(crate) fn assert_closed(&mut self, guest: &Namespace) -> Result<()> {
        guest.udp((Lab::SILENT, 9))?.send(CLOSED.as_bytes())?;
        assert!(!self.0.saw(CLOSED), "a closed interface leaked");
        Ok(())
    }
}

const CLOSED: &str = "sent while closed";
