//! A fresh lab for each measure, and Outgate's daemon in it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use outgate_lab::{Daemon, Lab, Namespace, Process, wait_until};
use serde_json::{Value, json};

use crate::origin::Origin;

/// What the command line chose.
pub(crate) struct Setup {
    pub(crate) outgate: PathBuf,
    pub(crate) rounds: usize,
    pub(crate) records: u64,
    pub(crate) congestion: String,
    /// All of them, if it is empty.
    pub(crate) contestants: Vec<String>,
}

impl Setup {
    pub(crate) fn has_entered(&self, contestant: &str) -> bool {
        self.contestants.is_empty() || self.contestants.iter().any(|name| name == contestant)
    }

    pub(crate) fn lab(&self) -> Result<Lab> {
        let lab = Lab::builder(&self.outgate).build()?;
        self.tune(lab.host())?;
        self.tune(lab.internet())?;
        Ok(lab)
    }

    /// Like [`Lab::guest`], with the chosen congestion control.
    pub(crate) fn guest(&self, lab: &Lab, link: &str, subnet: u8) -> Result<Namespace> {
        let guest = lab.guest(link, subnet)?;
        self.tune(&guest)?;
        Ok(guest)
    }

    pub(crate) fn tune(&self, namespace: &Namespace) -> Result<()> {
        namespace.sysctl("ipv4/tcp_congestion_control", &self.congestion).with_context(|| {
            format!("is `{}` in net.ipv4.tcp_allowed_congestion_control?", self.congestion)
        })
    }
}

/// `outgate daemon` with every default.
pub(crate) struct Gateway {
    daemon: Daemon,
    /// The supervisor, the worker and the recorder. Should one be replaced, reading its use fails.
    pub(crate) processes: Vec<Process>,
}

impl Gateway {
    pub(crate) fn start(lab: &Lab) -> Result<Self> {
        Self::start_with(lab, &[])
    }

    pub(crate) fn start_with(lab: &Lab, flags: &[&str]) -> Result<Self> {
        let daemon = lab.daemon(flags)?;
        Ok(Self { processes: processes_of(&daemon)?, daemon })
    }

    pub(crate) fn take_over(&mut self, lab: &Lab) -> Result<()> {
        lab.take_over(&mut self.daemon, lab.outgate())?;
        self.processes = processes_of(&self.daemon)?;
        Ok(())
    }

    /// Attaches the host's `link` under its own name, and allows it the origin.
    pub(crate) fn attach(&self, link: &str) -> Result<()> {
        self.attach_with(link, &format!("allow: [{}]", Origin::NAME))
    }

    pub(crate) fn attach_with(&self, link: &str, policy: &str) -> Result<()> {
        let body = json!({ "interface": link, "policy": [{ "text": policy }] });
        self.call("PUT", &format!("/v1/sandboxes/{link}"), Some(body))
    }

    /// Calls the control API, and requires success.
    pub(crate) fn call(&self, method: &str, path: &str, body: Option<Value>) -> Result<()> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let reply = self.daemon.call(method, path, &body)?;
        let said = String::from_utf8_lossy(&reply.body);
        ensure!(reply.head.starts_with("HTTP/1.1 2"), "{method} {path} was refused: {said}");
        Ok(())
    }
}

fn processes_of(daemon: &Daemon) -> Result<Vec<Process>> {
    let supervisor = daemon.process();
    Ok(vec![supervisor, supervisor.child("__worker")?, supervisor.child("__recorder")?])
}

/// Requires that the journal has this many allowed connections: none went round the proxy.
pub(crate) fn confirm_journal(lab: &Lab, connections: usize) -> Result<()> {
    let recorded = || lab.journal().count(&json!({ "event": "connect", "verdict": "allow" }));
    wait_until("the recorder catch up", || recorded() == connections as u64)
        .with_context(|| format!("the journal has {} connections of {connections}", recorded()))
}
