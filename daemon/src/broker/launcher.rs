//! Starts a launcher, which must have all of root's rights and must outlive the daemon.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::{env, io};

use outgate_api::broker::{Admission, LAUNCHER, LAUNCHER_SOCKET, MAX_MESSAGE_BYTES};
use outgate_api::channel;
use outgate_common::{random, socket};
use tokio::process::Command;

/// Returns the connection to a launcher that has admitted the person, or else its refusal.
pub(super) async fn start(admission: &Admission) -> io::Result<Result<OwnedFd, String>> {
    let is_in_unit =
        env::var_os("NOTIFY_SOCKET").is_some() && Path::new("/run/systemd/system").is_dir();
    let stream = if is_in_unit { start_as_unit(admission).await? } else { start_as_child()? };
    let (mut sender, mut answers) = channel::open(stream.into(), MAX_MESSAGE_BYTES)?;
    sender.send(admission, &[]).await.map_err(io::Error::other)?;
    match answers.recv().await.map_err(io::Error::other)? {
        Some((Ok(()), _)) => channel::into_socket(sender, answers).map(Ok),
        Some((Err(refusal), _)) => Ok(Err(refusal)),
        None => Err(io::Error::other("it ended at once")),
    }
}

fn start_as_child() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outgate").arg(LAUNCHER).current_dir("/").env_clear().envs(path());
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().map(|_| ours)
}

/// A child could not mount in the daemon's unit, and a restart would kill it. So systemd starts it, in
/// a unit of its own.
async fn start_as_unit(admission: &Admission) -> io::Result<UnixStream> {
    let folder = tempfile::Builder::new().prefix("launcher-").tempdir_in(&admission.runtime_dir)?;
    let address = folder.path().join("socket");
    let listener = socket::listen(&address, None)?;

    let (uid, id) = (admission.credentials.uid, random::id::<4>());
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--collect", "--service-type=exec"]);
    command.arg(format!("--unit=outgate-user-{uid}-{id}.service"));
    command.arg(format!("--description=Outgate launcher for uid {uid}"));
    command.args(PROPERTIES.map(|property| format!("--property={property}")));
    for (name, value) in path().into_iter().chain([(LAUNCHER_SOCKET, address.into())]) {
        command.arg([format!("--setenv={name}=").into(), value].into_iter().collect::<OsString>());
    }
    // By this path, an upgrade on disk cannot pair us with a launcher of another version.
    command.arg(format!("/proc/{}/exe", std::process::id())).arg(LAUNCHER);
    let output = command.env_clear().envs(path()).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = output.await.map_err(|error| io::Error::other(format!("systemd-run: {error}")))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().replace(char::is_control, " ");
        return Err(io::Error::other(format!("systemd-run said: {said}")));
    }
    listener.accept().await?.0.into_std()
}

/// All of the daemon's environment that a launcher gets. It finds the runtimes there.
fn path() -> Option<(&'static str, OsString)> {
    env::var_os("PATH").map(|path| ("PATH", path))
}

const PROPERTIES: [&str; 4] = [
    // SIGTERM is for the shim alone, which ends its sandbox and records that.
    "KillMode=mixed",
    // At shutdown, the daemon is still there to take the records.
    "After=outgate.service",
    "LimitNOFILE=65536",
    // The threads of one person's commands and ports, in the shim.
    "TasksMax=16384",
];
