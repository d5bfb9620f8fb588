//! A real `outgate daemon`, and sandboxes that someone else made for it to guard.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::thread;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::command::Command;
use crate::error::{Error, Result, Step};
use crate::http::Response;
use crate::lab::Lab;
use crate::namespace::Namespace;
use crate::sandbox::Process;
use crate::wait::{PATIENCE, wait_for};

/// The lab's daemon. Dropping it stops it without a drain.
pub struct Daemon {
    child: Child,
    socket: PathBuf,
    log: PathBuf,
}

impl Lab {
    /// Starts `outgate daemon` with these flags and the policy folder `policies`, and returns once
    /// it answers.
    pub fn daemon(&self, flags: &[&str]) -> Result<Daemon> {
        self.daemon_with(|command| command.args(flags))
    }

    /// Like [`Self::daemon`], with any change to its command.
    pub fn daemon_with(&self, edit: impl FnOnce(Command) -> Command) -> Result<Daemon> {
        let mut daemon = self.spawn_daemon(edit(self.daemon_command(self.outgate())))?;
        let answers = wait_for("the daemon answer", || match daemon.child.try_wait() {
            Ok(None) => daemon.call("GET", "/healthz", "").ok().map(|_| true),
            Ok(Some(_)) | Err(_) => Some(false),
        })?;
        if answers { Ok(daemon) } else { Err(Error::new("start the daemon", daemon.log())) }
    }

    /// Has `outgate` take over from `daemon`, which then stands for the new one. If that exits
    /// instead, the error has its status and what it wrote.
    pub fn take_over(&self, daemon: &mut Daemon, outgate: Command) -> Result<()> {
        let before = daemon.log().len();
        let mut new = self.spawn_daemon(self.daemon_command(outgate).arg("--take-over"))?;
        let (is_old, status) = wait_for("one of the daemons end", || {
            let old = daemon.child.try_wait().ok().flatten().map(|status| (true, status));
            new.child.try_wait().ok().flatten().map(|status| (false, status)).or(old)
        })?;
        if !is_old || !status.success() {
            let said = daemon.log().split_off(before);
            return Err(Error::new("take over", format!("{status}\n{said}")));
        }
        *daemon = new;
        Ok(())
    }

    /// Sends one request to the control API of whichever daemon is running.
    pub fn call(&self, method: &str, path: &str, body: &str) -> Result<Response> {
        call(&self.path(SOCKET), method, path, body)
    }

    fn daemon_command(&self, outgate: Command) -> Command {
        outgate.env("OUTGATE_POLICY_DIR", self.path("policies")).arg("daemon")
    }

    fn spawn_daemon(&self, command: Command) -> Result<Daemon> {
        fs::create_dir_all(self.path("policies")).step("make the policy folder")?;
        let log = self.path("daemon.log");
        let stderr = File::options().append(true).create(true).open(&log).step("open the log")?;
        let child = command.with(|it| it.stdout(Stdio::null()).stderr(stderr)).spawn()?;
        Ok(Daemon { child, socket: self.path(SOCKET), log })
    }

    /// A namespace behind the host's new veth `link`, routed and wide open until that is attached.
    /// Its `eth0` has `10.200.SUBNET.2`, and the host `10.200.SUBNET.1`.
    pub fn guest(&self, link: &str, subnet: u8) -> Result<Namespace> {
        let (guest, router) = (Namespace::new()?, Ipv4Addr::new(10, 200, subnet, 1));
        self.host().veth(link, &guest, "eth0")?;
        self.host().add_address(link, &format!("{router}/24"))?;
        guest.add_address("eth0", &format!("10.200.{subnet}.2/24"))?;
        guest.add_route("0.0.0.0/0", router)?;
        Ok(guest)
    }

    /// Runs `work` with a tmpfs of one megabyte as the folder `state`. Only `work`, and what it
    /// starts, can see the mount.
    pub fn on_small_disk<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let state = self.path("state");
        fs::create_dir_all(&state).step("make the state folder")?;
        let options = c"size=1m,mode=755";
        with_mount(|| mount("tmpfs", &state, "tmpfs", MountFlags::empty(), options), work)
    }

    /// Runs `work` with the lab's file `name` in place of `/etc/NAME`. Only `work`, and what it
    /// starts, can see the mount.
    pub fn with_host_file<T: Send>(
        &self,
        name: &str,
        work: impl FnOnce() -> T + Send,
    ) -> Result<T> {
        with_mount(|| mount_bind(self.path(name), format!("/etc/{name}")), work)
    }
}

impl Daemon {
    /// Sends one request to the control API.
    pub fn call(&self, method: &str, path: &str, body: &str) -> Result<Response> {
        call(&self.socket, method, path, body)
    }

    /// The supervisor.
    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    /// What the lab's daemons have written to stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits for it to exit.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("the daemon end", || self.child.try_wait().ok().flatten())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("stderr of outgate daemon:\n{}", self.log());
        }
        if matches!(self.child.try_wait(), Ok(None)) {
            // The second signal ends the drain.
            let signals = [Signal::CONT, Signal::TERM, Signal::INT];
            if signals
                .into_iter()
                .try_for_each(|it| self.process().signal(it))
                .and_then(|()| self.wait())
                .is_err()
            {
                let _ = self.child.kill();
                let _ = self.child.wait();
            }
        }
    }
}

/// Runs `mount` and then `work`, in a thread with a mount namespace of its own.
fn with_mount<T: Send>(
    mount: impl FnOnce() -> rustix::io::Result<()> + Send,
    work: impl FnOnce() -> T + Send,
) -> Result<T> {
    let inside = || {
        #[allow(unsafe_code)]
        // SAFETY: only unsharing the descriptor table is unsafe, and that stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.step("make a mount namespace")?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .step("make the mounts private")?;
        mount().step("make a mount")?;
        Ok(work())
    };
    thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|it| resume_unwind(it))
}

fn call(socket: &Path, method: &str, path: &str, body: &str) -> Result<Response> {
    let exchange = || {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let request =
            format!("{method} {path} HTTP/1.1\r\nHost: outgate\r\n{headers}\r\n\r\n{body}");
        // A request that is too large is answered before it has been read.
        let _ = stream.write_all(request.as_bytes());
        Response::read(&mut BufReader::new(stream))
    };
    exchange().step(format!("{method} {path}"))
}

const SOCKET: &str = "run/control.sock";
