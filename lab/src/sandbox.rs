//! A real sandbox that idles, so that hand-made clients can use its network.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::command::Command;
use crate::error::{Error, Result, Step};
use crate::lab::Lab;
use crate::namespace::Namespace;
use crate::wait::wait_for;

/// An `outgate run` whose command waits for its stdin to close. Dropping it ends the run.
pub struct Sandbox {
    run: Run,
    workload: Process,
    network: Namespace,
}

impl Sandbox {
    /// Completes `run`, an `outgate run` with its flags, and returns once the workload is running.
    pub fn start(run: Command) -> Result<Self> {
        let stderr = NamedTempFile::new().step("make a file for stderr")?;
        let writer: File = stderr.reopen().step("open the file for stderr")?;
        // The file's name is unique, and so marks the workload among all processes.
        let marker = stderr.path().to_string_lossy().into_owned();
        let argv = ["/bin/sh", "-c", "echo ready; read -r _; exit 0", &marker];
        let run = run.arg("--").args(argv).with(|run| run.stdin(Stdio::piped()).stderr(writer));
        let mut run = Run { child: run.spawn()?, stderr };

        let greeting = run.child.stdout.as_mut().and_then(|out| BufReader::new(out).lines().next());
        if !matches!(greeting, Some(Ok(line)) if line == "ready") {
            return Err(Error::new("start a sandbox", run.stderr()));
        }
        let workload = Process::all().find(|process| process.argv() == argv);
        let workload = workload.ok_or("no process has its arguments").step("find the workload")?;
        let network = Namespace::open(format!("/proc/{}/ns/net", workload.0))?;
        Ok(Self { run, workload, network })
    }

    /// The sandbox's network namespace, where the caller is root.
    pub fn network(&self) -> &Namespace {
        &self.network
    }

    /// The `outgate run` process.
    pub fn client(&self) -> Process {
        Process(self.run.child.id())
    }

    /// The shim that it has started.
    pub fn shim(&self) -> Result<Process> {
        self.client().children().pop().ok_or("it has ended").step("find the shim")
    }

    /// Its on-demand gateway.
    pub fn supervisor(&self, lab: &Lab) -> Result<Process> {
        let name = self.shim()?.argv().pop().unwrap_or_default();
        let folder = fs::read_link(lab.path(format!("run/lasting/{name}/gateway")))
            .step("find the gateway")?;
        let argv = ["outgate", "__gateway", &folder.to_string_lossy()];
        Process::all().find(|it| it.argv() == argv).ok_or("it has ended").step("find the gateway")
    }

    /// The waiting command.
    pub fn workload(&self) -> Process {
        self.workload
    }

    /// What `outgate run` has written to stderr so far.
    pub fn stderr(&self) -> String {
        self.run.stderr()
    }

    /// Lets the command end, and waits for `outgate run`.
    pub fn finish(&mut self) -> Result<ExitStatus> {
        self.run.finish()
    }
}

struct Run {
    child: Child,
    stderr: NamedTempFile,
}

impl Run {
    fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }

    fn finish(&mut self) -> Result<ExitStatus> {
        drop(self.child.stdin.take());
        wait_for("outgate run end", || self.child.try_wait().ok().flatten())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.finish().is_err() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("stderr of outgate run:\n{}", self.stderr());
        }
    }
}

/// A process, by its id, as `/proc` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(pub u32);

impl Process {
    /// Its children.
    pub fn children(self) -> Vec<Self> {
        let parent = Some(self.0.to_string());
        Self::all().filter(|process| process.status("PPid") == parent).collect()
    }

    /// Waits for its child with this first argument, such as `__worker`.
    pub fn child(self, role: &str) -> Result<Self> {
        let plays_role = |child: &Self| child.argv().get(1).is_some_and(|first| first == role);
        wait_for(role, || self.children().into_iter().find(plays_role))
    }

    /// A field of `/proc/PID/status`; `None` once the process is gone.
    pub fn status(self, field: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
        Some(value.trim().to_owned())
    }

    /// Whether it has yet to exit.
    pub fn is_alive(self) -> bool {
        self.status("State").is_some_and(|state| !state.starts_with(['Z', 'X']))
    }

    /// What its open descriptors refer to, such as `socket:[81423]`.
    pub fn descriptors(self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.0)).into_iter().flatten().flatten();
        let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
        targets.map(|target| target.to_string_lossy().into_owned()).collect()
    }

    /// Sends it a signal.
    pub fn signal(self, signal: Signal) -> Result<()> {
        let step = format!("signal process {}", self.0);
        let pid = self.0.try_into().ok().and_then(Pid::from_raw).ok_or("no such id").step(&step)?;
        kill_process(pid, signal).step(step)
    }

    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    fn argv(self) -> Vec<String> {
        let line = fs::read_to_string(format!("/proc/{}/cmdline", self.0)).unwrap_or_default();
        line.split_terminator('\0').map(str::to_owned).collect()
    }
}
