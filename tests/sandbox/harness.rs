//! Starting `outgate run`, and watching it.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A folder for one test: the runtime folder, and whatever it mounts.
pub(crate) struct Host(TempDir);

impl Host {
    pub(crate) fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests need root");
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn folder(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path(name)).unwrap();
        self.path(name)
    }

    /// A root that holds a static busybox and nothing else.
    pub(crate) fn busybox_root(&self) -> PathBuf {
        let bin = self.folder("rootfs/bin");
        // By another process: a child that a parallel test forks would keep our descriptor open, and
        // the kernel does not execute a file that has a writer.
        let copied = Command::new("install").arg("/bin/busybox").arg(&bin).status().unwrap();
        assert!(copied.success(), "the tests need busybox-static");
        symlink("busybox", bin.join("sh")).unwrap();
        self.path("rootfs")
    }

    /// `outgate run`, started in this folder.
    pub(crate) fn command(&self, flags: &str, command: &[&str]) -> Command {
        // Tests that run under `nohup`, or in a script's background, inherit ignored signals.
        self.command_under(&["env", "--default-signal"], flags, command)
    }

    /// The same, with the run's command line as further arguments of `wrapper`.
    pub(crate) fn command_under(&self, wrapper: &[&str], flags: &str, command: &[&str]) -> Command {
        let mut run = Command::new("unshare");
        run.arg("--net").args(wrapper).args([env!("CARGO_BIN_EXE_outgate"), "run"]);
        run.args(flags.split_whitespace()).arg("--").args(command).current_dir(self.0.path());
        run.env("OUTGATE_RUNTIME_DIR", self.path("run"))
            .env("OUTGATE_STATE_DIR", self.path("state"));
        run.env("OUTGATE_CONFIG", "/dev/null").env("OUTGATE_RESOLVER", "192.0.2.53");
        run.env_remove("SUDO_UID").env_remove("SUDO_GID");
        run.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        run
    }

    pub(crate) fn shell(&self, flags: &str, script: &str) -> Command {
        self.command(flags, &["sh", "-c", script])
    }

    /// The same, after the host-side script `setup` has run in a mount namespace of the test's own.
    pub(crate) fn shell_after(&self, setup: &str, flags: &str, script: &str) -> Command {
        let setup = format!("{setup} && exec \"$@\"");
        let wrapper = ["unshare", "--mount", "sh", "-c", &setup, "sh"];
        self.command_under(&wrapper, flags, &["sh", "-c", script])
    }

    /// The names of the runs that the runtime folder knows.
    pub(crate) fn slots(&self) -> Vec<String> {
        names_in(&self.path("run/sandboxes"))
    }
}

pub(crate) trait Expect {
    /// Runs to the end, expects `status`, and gives stdout and stderr.
    fn exits(&mut self, status: i32) -> (String, String);

    #[track_caller]
    fn prints(&mut self) -> String {
        self.exits(0).0
    }

    #[track_caller]
    fn complains(&mut self, status: i32, complaint: &str) {
        let (_, stderr) = self.exits(status);
        assert!(stderr.contains(complaint), "{complaint:?} is not in {stderr:?}");
    }

    /// Starts it, and waits until the command has printed `ready`.
    fn start(&mut self) -> Running;
}

impl Expect for Command {
    #[track_caller]
    fn exits(&mut self, status: i32) -> (String, String) {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        assert_eq!(output.status.code(), Some(status), "stdout: {stdout}\nstderr: {stderr}");
        (stdout, stderr)
    }

    fn start(&mut self) -> Running {
        let mut running = Running(self.stderr(Stdio::inherit()).spawn().unwrap());
        running.expect("ready\n");
        running
    }
}

/// A run that is killed if the test fails.
pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn expect(&mut self, text: &str) -> String {
        read_until(self.0.stdout.as_mut().unwrap(), text)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn status(&mut self) -> Option<i32> {
        eventually("the run exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Reads up to and including `text`, and no further.
pub(crate) fn read_until(from: &mut impl Read, text: &str) -> String {
    let (mut seen, mut byte) = (String::new(), [0]);
    while !seen.ends_with(text) {
        from.read_exact(&mut byte).unwrap_or_else(|_| panic!("no {text:?} in {seen:?}"));
        seen.push(byte[0].into());
    }
    seen
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The folders of the cgroup of the run `name`, and then of its parent, under either version.
pub(crate) fn cgroups(name: &str) -> Vec<PathBuf> {
    let root = Path::new("/sys/fs/cgroup");
    let hierarchies = names_in(root).into_iter().chain([String::new()]);
    let places =
        [format!("{name}/sandbox"), format!("system.slice/{name}.scope/sandbox"), name.to_owned()];
    let folders = hierarchies.flat_map(|it| places.clone().map(|place| root.join(&it).join(place)));
    folders.filter(|path| path.exists()).collect()
}
