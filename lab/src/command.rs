//! Programs that run in a namespace.

use std::ffi::OsStr;
use std::process::{self, Child, Output, Stdio};

use crate::error::{Error, Result, Step};
use crate::namespace::Namespace;

/// A [`process::Command`] that can only start in its namespace.
///
/// Unless told otherwise it has no stdin, and pipes for stdout and stderr.
pub struct Command {
    namespace: Namespace,
    inner: process::Command,
}

impl Namespace {
    /// A program that will run inside.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut inner = process::Command::new(program);
        inner.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Command { namespace: self.clone(), inner }
    }
}

impl Command {
    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.with(|command| command.args(args))
    }

    /// Sets an environment variable.
    pub fn env(self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(key, value))
    }

    /// Sets anything else.
    pub fn with(
        mut self,
        edit: impl FnOnce(&mut process::Command) -> &mut process::Command,
    ) -> Self {
        edit(&mut self.inner);
        self
    }

    /// Starts the program.
    pub fn spawn(mut self) -> Result<Child> {
        let step = format!("start {}", self.inner.get_program().display());
        self.namespace.enter(|| self.inner.spawn())?.step(step)
    }

    /// Runs the program to its end, whatever its status.
    pub fn output(self) -> Result<Output> {
        self.spawn()?.wait_with_output().step("wait for a program")
    }

    /// Runs the program, requires success, and returns its stdout.
    pub fn read(self) -> Result<String> {
        let step = format!("run {:?}", self.inner);
        let Output { status, stdout, stderr } = self.output()?;
        let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8_lossy(&text).into());
        if status.success() {
            Ok(stdout)
        } else {
            Err(Error::new(step, format!("{status}: {stdout}{stderr}")))
        }
    }
}
