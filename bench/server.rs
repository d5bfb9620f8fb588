//! Somebody else's server, running in the lab until it is dropped.

use std::fs::{self, File};
use std::process::Child;

use anyhow::{Context, Result};
use outgate_lab::{Command, Lab, Process, wait_until};
use rustix::process::Signal;

use crate::origin::Origin;

/// Where the setup scripts unpack programs.
pub(crate) const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools");

pub(crate) struct Server {
    child: Child,
    pub(crate) processes: Vec<Process>,
}

impl Server {
    /// Returns once it has this many children, and its namespace this many sockets on `port`. Its
    /// output goes to the lab's `NAME.out`.
    pub(crate) fn start(
        lab: &Lab,
        name: &str,
        command: Command,
        children: usize,
        (port, sockets): (u16, usize),
    ) -> Result<Self> {
        let path = lab.path(format!("{name}.out"));
        let output = File::options().create(true).append(true).open(&path)?;
        let errors = output.try_clone()?;
        let child = command.with(|it| it.stdout(output).stderr(errors)).spawn()?;
        let parent = Process(child.id());
        let mut server = Self { child, processes: vec![parent] };
        let is_ready = || parent.children().len() >= children && bound(parent, port) >= sockets;
        wait_until(&format!("{name} listen"), || !parent.is_alive() || is_ready())
            .ok()
            .filter(|()| parent.is_alive())
            .with_context(|| {
                format!("{name}: {}", fs::read_to_string(&path).unwrap_or_default())
            })?;
        server.processes.extend(parent.children());
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = Process(self.child.id()).signal(Signal::TERM);
        let _ = self.child.wait();
    }
}

/// Writes `cert.pem` and `key.pem` for the origin's name, on the curve of Outgate's own leaves.
pub(crate) fn write_certificate(lab: &Lab) -> Result<()> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new([Origin::NAME.into()])?.self_signed(&key)?;
    fs::write(lab.path("cert.pem"), certificate.pem())?;
    Ok(fs::write(lab.path("key.pem"), key.serialize_pem())?)
}

/// How many lines of one of the lab's files have `mark` in them.
pub(crate) fn count_lines(lab: &Lab, file: &str, mark: &str) -> usize {
    let text = fs::read_to_string(lab.path(file)).unwrap_or_default();
    text.lines().filter(|line| line.contains(mark)).count()
}

/// How many IPv4 TCP sockets of the process's namespace listen on `port`.
fn bound(Process(id): Process, port: u16) -> usize {
    let table = fs::read_to_string(format!("/proc/{id}/net/tcp")).unwrap_or_default();
    table.matches(&format!(":{port:04X} 00000000:0000 0A")).count()
}
