//! Destinations under `ask`: held connections, their questions, and the answers.

mod agent;
mod answers;
mod holding;
mod lasting;
mod requests;
mod terminal;

use std::io::Write;
use std::net::TcpStream;

use outgate_lab::{Daemon, Namespace, Origin, wait_for};
use serde_json::Value;

use crate::support::guests::cli_json;
use crate::support::live::*;
use crate::support::*;

/// The echo server of [`GOOD`].
const ASK: &str = "ask: ['*.example.test:7000']";

/// The sandbox `box` under a daemon. No test waits for its hold to end unless it sets one.
struct Rig {
    guest: Namespace,
    daemon: Daemon,
    lab: Lab,
}

impl Rig {
    fn new(policy: &str) -> Result<Self> {
        Self::with_config(policy, "approvals: {hold: 10m}")
    }

    fn with_config(policy: &str, config: &str) -> Result<Self> {
        let lab = lab()?;
        write_config(&lab, config)?;
        let daemon =
            lab.daemon(&["--upstream-ca", &lab.path("shared/ca.pem").to_string_lossy()])?;
        Ok(Self { guest: guarded(&lab, "box", 0, policy)?, daemon, lab })
    }

    /// A connection to the echo server of `name`, on which `early` has been sent.
    fn knock(&self, name: &str) -> Result<TcpStream> {
        let mut stream = self.guest.connect((self.guest.resolve(name)?, ECHO))?;
        stream.write_all(EARLY.as_bytes())?;
        Ok(stream)
    }

    fn assert_turned_away(&self, name: &str) -> Result<()> {
        self.guest.assert_cut((self.guest.resolve(name)?, ECHO))
    }

    /// Answers the one pending question, and returns its id.
    fn answer(&self, verb: &str) -> Result<String> {
        let id = id(&question(&self.lab)?);
        outgate(&self.lab, &[verb, &id])?;
        Ok(id)
    }

    /// Neither the origin nor the resolver has heard anything.
    #[track_caller]
    fn assert_silence(&self, origin: &Origin) {
        assert_eq!((origin.visits().len(), self.lab.resolver().queries().len()), (0, 0));
    }
}

const EARLY: &str = "early\n";

/// What [`Rig::knock`] sent comes back.
fn assert_released(mut stream: &TcpStream) -> Result<()> {
    let mut echo = [0; EARLY.len()];
    std::io::Read::read_exact(&mut stream, &mut echo)?;
    assert_eq!(echo, EARLY.as_bytes());
    Ok(())
}

fn assert_dropped(mut stream: &TcpStream) -> Result<()> {
    assert_eq!(read_rest(&mut stream)?, b"");
    Ok(())
}

fn pending(lab: &Lab) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(cli_json(lab, "approvals")?)?)
}

/// Waits until just so many are pending.
fn questions(lab: &Lab, count: usize) -> Result<Vec<Value>> {
    let all = || pending(lab).ok().filter(|all| all.len() == count);
    Ok(wait_for(&format!("{count} questions be pending"), all)?)
}

fn question(lab: &Lab) -> Result<Value> {
    Ok(questions(lab, 1)?.remove(0))
}

fn id(question: &Value) -> String {
    question["id"].as_str().unwrap_or_default().into()
}
