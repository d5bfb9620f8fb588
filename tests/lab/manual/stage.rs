//! A machine on which a page's commands run as they are written.
//!
//! It is the lab's host with its own `/etc` and `/run`, so the usual paths work. Its resolver knows
//! the manual's names, and its trust store has the lab's authority.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;

use outgate_lab::{Command, Process};
use rustix::process::Signal;

use super::GUIDES;
use super::page::{Example, Page};
use crate::support::engine::{private_mounts, tool};
use crate::support::*;

/// Gives the calling test's thread the machine, and the reader an empty folder in it.
pub(super) fn machine() -> Result<Lab> {
    private_mounts()?;
    let lab = lab()?;
    let _ = fs::remove_dir_all("/etc/outgate");
    ["/etc/outgate/policies", "/run/bin", HOME].into_iter().try_for_each(fs::create_dir_all)?;
    // Variables beat the config file, so a page that installs its own config stays in the lab.
    let state = lab.path("state").display().to_string();
    fs::write(
        VARIABLES,
        format!("OUTGATE_STATE_DIR='{state}' OUTGATE_PUBLIC_RANGE=203.0.113.0/24"),
    )?;
    let mut roots = File::options().append(true).open("/etc/ssl/certs/ca-certificates.crt")?;
    roots.write_all(&fs::read(lab.shared().join("ca.pem"))?)?;
    // The machine's own may ask a service that is now hidden.
    fs::write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")?;

    fs::write(TYPED, "exit\n")?;
    symlink(OUTGATE, "/run/bin/outgate")?;
    // The tests are root already.
    programs::script(&lab, "/run/bin/sudo", r#"case $1 in -*) shift ;; esac; exec "$@""#)?;
    // Whatever a page comes to say, it installs nothing on the real machine.
    shell(&lab, "mount --rbind /usr /usr && mount -o remount,bind,ro /usr").read()?;
    Ok(lab)
}

/// Writes a file that a page supposes the reader to have.
pub(super) fn write(lab: &Lab, path: &str, text: &str) -> Result<()> {
    live::write_policy(lab, Path::new(HOME).join(path), text)
}

/// A shell in the reader's folder. Variables last from one to the next.
pub(super) fn shell(lab: &Lab, command: &str) -> Command {
    let script = format!(
        "set -a; PATH=/run/bin:$PATH; . {VARIABLES}
         {command}
         status=$?; export -p > {VARIABLES}; exit $status"
    );
    tool(lab, "bash").args(["-c", &script]).with(|it| it.current_dir(HOME))
}

/// Follows a page from its top: saves its files, and runs each command that calls only `outgate` and
/// `programs`. The rest would install things, or need what the lab does not have.
pub(super) fn follow(lab: &Lab, path: &str, programs: &[&str]) -> Result<()> {
    let is_offered = |program: &str| program == "outgate" || programs.contains(&program);
    Reader { lab, daemon: None, server: None }.follow(path, is_offered)
}

/// Follows a guide from its top, and runs every command outside the blocks marked `not-in-lab`.
/// A daemon that the guide started runs until the reader is dropped.
pub(super) fn follow_guide<'a>(lab: &'a Lab, name: &str) -> Result<Reader<'a>> {
    let mut reader = Reader { lab, daemon: None, server: None };
    reader.follow(&format!("{GUIDES}{name}"), |_| true)?;
    Ok(reader)
}

/// Reads a file that the page's commands wrote.
pub(super) fn read(file: &str) -> Result<String> {
    fs::read_to_string(Path::new(HOME).join(file)).with_context(|| format!("no {file} was written"))
}

pub(super) struct Reader<'a> {
    lab: &'a Lab,
    daemon: Option<Child>,
    server: Option<Child>,
}

impl Reader<'_> {
    fn follow(&mut self, path: &str, is_offered: impl Fn(&str) -> bool) -> Result<()> {
        let mut count = 0;
        for block in Page::read(path)?.blocks.iter().filter(|block| !block.is_not_in_lab()) {
            if let Some(file) = block.file() {
                write(self.lab, file, &block.text)?;
            }
            for example in block.examples() {
                let calls = example.calls();
                let done = match calls.first().map(Vec::as_slice) {
                    _ if !calls.iter().all(|call| is_offered(&call[0])) => continue,
                    Some([_, command, ..]) if command == "daemon" => self.start_daemon(&example),
                    Some([_, command, ..]) if command == "serve" => self.start_server(&example),
                    _ => self.run(&example),
                };
                done.with_context(|| format!("{}: {}", block.place, example.command))?;
                count += 1;
            }
        }
        anyhow::ensure!(count > 0, "{path} has no command to run");
        Ok(())
    }

    /// Requires the output that the page shows, or else the status that its comment gives.
    fn run(&self, example: &Example) -> Result<()> {
        // Not a pipe, which a process that outlives the command could hold open.
        let file = File::create(self.lab.path("output"))?;
        let (twin, typed) = (file.try_clone()?, File::open(TYPED)?);
        let command = shell(self.lab, &example.command);
        let status = command.with(|it| it.stdin(typed).stdout(file).stderr(twin)).output()?.status;
        let output = String::from_utf8_lossy(&fs::read(self.lab.path("output"))?).into_owned();

        for shown in &example.output {
            let is_printed = output.lines().any(|line| reads_as(line, shown));
            anyhow::ensure!(is_printed, "it did not print `{shown}`, but:\n{output}");
        }
        let expected = example.command.split_once("# exits ").map_or("0", |(_, rest)| &rest[..1]);
        let is_expected = !example.output.is_empty() || status.code() == expected.parse().ok();
        anyhow::ensure!(is_expected, "{status}:\n{output}");
        Ok(())
    }

    fn start_daemon(&mut self, example: &Example) -> Result<()> {
        self.stop_daemon();
        self.daemon = Some(self.start(example, "daemon.log")?);
        let answers = || {
            UnixStream::connect("/run/outgate/control.sock").is_ok()
                && shell(self.lab, "outgate ps").read().is_ok()
        };
        wait_until("the daemon answer", answers)
            .with_context(|| fs::read_to_string(self.lab.path("daemon.log")).unwrap_or_default())
    }

    fn start_server(&mut self, example: &Example) -> Result<()> {
        self.server = Some(self.start(example, "serve.log")?);
        let log = || fs::read_to_string(self.lab.path("serve.log")).unwrap_or_default();
        wait_until("the server start", || log().contains("ready")).with_context(log)
    }

    /// Starts a command that a page leaves running.
    fn start(&self, example: &Example, log: &str) -> Result<Child> {
        let log = File::create(self.lab.path(log))?;
        let foreground = example.command.split(" &").next().unwrap_or_default();
        Ok(shell(self.lab, &format!("exec {foreground}")).with(|it| it.stderr(log)).spawn()?)
    }

    fn stop_daemon(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            // The second signal ends the drain.
            let _ = [Signal::TERM, Signal::INT].map(|it| Process(daemon.id()).signal(it));
            let _ = daemon.wait();
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        // A page that failed halfway may have left some.
        let _ = shell(self.lab, "ls /run/outgate/lasting | xargs -r outgate rm").output();
        if let Some(mut server) = self.server.take() {
            let _ = Process(server.id()).signal(Signal::TERM);
            let _ = server.wait();
        }
        self.stop_daemon();
    }
}

/// Whether a line is the one shown, but for spacing, counts, times of day and made-up names.
fn reads_as(line: &str, shown: &str) -> bool {
    fn steady(word: &str) -> &str {
        let is_number = word.split(':').all(|part| part.parse::<u32>().is_ok());
        if is_number || word.starts_with("run-") { "" } else { word }
    }
    line.split_whitespace().map(steady).eq(shown.split_whitespace().map(steady))
}

pub(super) const HOME: &str = "/run/reader";
/// What the reader types into a command that reads.
const TYPED: &str = "/run/typed";
/// The variables that one shell leaves to the next.
const VARIABLES: &str = "/run/variables";
