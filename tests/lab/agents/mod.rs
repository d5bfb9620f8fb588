//! The clients that agents use, inside a sandbox, against real servers. Their scripts are in `tests/agents`.

mod aws;
mod graphql;
mod mcp;
mod models;

use std::fs;
use std::net::{IpAddr, TcpStream};
use std::process::{Child, Stdio};

use outgate_lab::Command;

use crate::support::*;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools");
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents");

/// A program that serves HTTPS for [`GOOD`] in the lab's internet, with the key in `origin.pem`.
struct Server<'a> {
    lab: &'a Lab,
    process: Child,
}

impl<'a> Server<'a> {
    fn start(lab: &'a Lab, command: impl FnOnce(IpAddr) -> Result<Command>) -> Result<Self> {
        let address = lab.name(GOOD);
        lab.internet().add_address("lo", &format!("{address}/32"))?;
        fs::write(lab.path("origin.pem"), lab.authority().identity(GOOD)?)?;
        let command = command(address)?.with(|it| it.current_dir(lab.path("")));
        let process =
            command.with(|it| it.stdout(Stdio::null()).stderr(Stdio::inherit())).spawn()?;
        let server = Self { lab, process };
        let listens = || lab.internet().enter(|| TcpStream::connect((address, 443)).is_ok());
        wait_until("the server listen", || listens().unwrap_or(false))?;
        Ok(server)
    }

    /// `arguments` follow the address.
    fn of_script(lab: &'a Lab, script: &str, arguments: &[&str]) -> Result<Self> {
        Self::start(lab, |address| {
            let command = lab.internet().command(format!("{TOOLS}/{}", interpreter(script)));
            let command = command.env("NODE_PATH", format!("{TOOLS}/{MODULES}"));
            let command = command.env("PYTHONPYCACHEPREFIX", format!("{TOOLS}/pycache"));
            Ok(command.args([format!("{SCRIPTS}/{script}"), address.to_string()]).args(arguments))
        })
    }

    /// What it has run since the last look.
    fn take_calls(&self) -> Vec<String> {
        let log = fs::read_to_string(self.lab.path("calls.log")).unwrap_or_default();
        let _ = fs::remove_file(self.lab.path("calls.log"));
        log.lines().map(String::from).collect()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Has `run`, which is `outgate run` with its flags, run a script, and returns what that printed.
fn client(run: Command, script: &str, arguments: &[&str]) -> Result<String> {
    let mounts =
        ["agents", "agents-js", "node"].map(|it| format!("--mount={TOOLS}/{it}:/tools/{it}"));
    let run = run.args(mounts).arg(format!("--mount={SCRIPTS}:/scripts"));
    let run = run.arg(format!("--env=NODE_PATH=/tools/{MODULES}")).arg("--");
    let command = [format!("/tools/{}", interpreter(script)), format!("/scripts/{script}")];
    Ok(run.args(command).args(arguments).read()?)
}

fn interpreter(script: &str) -> &'static str {
    if script.ends_with(".py") { "agents/bin/python" } else { "node/bin/node" }
}

/// The scripts put this word in each value that they send.
#[track_caller]
fn assert_no_value_is_recorded(lab: &Lab) {
    assert_eq!(lab.journal().lines().iter().find(|line| line.contains("canary")), None);
}

const MODULES: &str = "agents-js/node_modules";
