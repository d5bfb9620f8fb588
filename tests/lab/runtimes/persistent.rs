//! A sandbox of `create`, for the tests of this suite.

use std::process::Output;

use outgate_lab::Command;
use serde_json::Value;

use super::Rig;
use crate::support::*;

/// Dropping it removes the sandbox.
pub(super) struct Persistent<'a> {
    lab: &'a Lab,
    name: &'a str,
}

impl<'a> Persistent<'a> {
    pub(super) fn create(rig: &'a Rig, name: &'a str, flags: &[&str]) -> Result<Self> {
        Self::create_with(rig, name, |create| create.args(flags))
    }

    pub(super) fn create_with(
        rig: &'a Rig,
        name: &'a str,
        edit: impl FnOnce(Command) -> Command,
    ) -> Result<Self> {
        edit(rig.lab.outgate().args(["create", "--name", name, "--ttl", "10m"]).args(&rig.runtime))
            .read()?;
        Ok(Self { lab: &rig.lab, name })
    }

    /// `outgate VERB NAME ARGS...`.
    pub(super) fn outgate(&self, verb: &str, args: &[&str]) -> Command {
        self.lab.outgate().args([verb, self.name]).args(args)
    }

    pub(super) fn exec(&self, flags: &[&str], script: &str) -> Command {
        self.outgate("exec", flags).args(["--", "sh", "-ec", script])
    }

    pub(super) fn sh(&self, script: &str) -> Result<String> {
        Ok(self.exec(&[], script).read()?)
    }

    pub(super) fn as_root(&self, script: &str) -> Result<String> {
        Ok(self.exec(&["--user", "root"], script).read()?)
    }

    /// Starts a job, and returns its number once it has printed a line.
    pub(super) fn serve(&self, script: &str) -> Result<String> {
        let job = self.exec(&["--detach"], script).read()?.trim().to_owned();
        let mut follower = self.outgate("follow", &[&job]).spawn()?;
        first_line(&mut follower)?;
        follower.kill().and_then(|()| follower.wait())?;
        Ok(job)
    }

    /// Its entry in `ps --json`.
    pub(super) fn listed(&self) -> Result<Value> {
        let all: Vec<Value> =
            serde_json::from_str(&self.lab.outgate().args(["ps", "--json"]).read()?)?;
        all.into_iter().find(|it| it["name"] == self.name).context("it is not listed")
    }
}

impl Drop for Persistent<'_> {
    fn drop(&mut self) {
        let _ = self.outgate("rm", &[]).output();
    }
}

pub(super) fn first_line(child: &mut std::process::Child) -> Result<String> {
    let (mut line, stdout) = (String::new(), child.stdout.as_mut().context("no stdout")?);
    std::io::BufRead::read_line(&mut std::io::BufReader::new(stdout), &mut line)?;
    anyhow::ensure!(!line.is_empty(), "it printed nothing");
    Ok(line)
}

#[track_caller]
pub(super) fn assert_ends(output: &Output, status: i32, complaint: &str) {
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    assert_contains(&String::from_utf8_lossy(&output.stderr), complaint);
}
