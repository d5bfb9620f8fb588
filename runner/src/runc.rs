//! Finding and starting runc or runsc, and making sense of their complaints.

use std::env;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use outgate_ebpf::prepare_cgroup_move;
use outgate_guest::protocol::STREAM_FD;
use tokio::process::{Child, Command};

use crate::programs::find_on_path;
use crate::root::{BUNDLE, Bundle};
use crate::slot::Slot;
use crate::{Error, SandboxSpec, gvisor, sys};

/// Where runc's stderr goes, in the bundle.
const LOG: &str = "runc.log";

/// Looks for runc on `PATH`.
pub fn find_runc() -> Result<PathBuf, Error> {
    find_on_path("runc").ok_or(Error::NoRunc)
}

/// Starts the container. `stream` becomes the init's [`STREAM_FD`].
///
/// runc stays in the foreground, so that it removes the cgroup even when we have been killed.
pub(crate) fn spawn(
    program: &Path,
    spec: &SandboxSpec,
    slot: &Slot,
    bundle: &Bundle,
    network: &Path,
    stream: OwnedFd,
) -> io::Result<Child> {
    let mut command = Command::new(program);
    command.arg("--root").arg(format!("{BUNDLE}/state")).args(["--log-format", "json"]);
    match spec.gvisor() {
        Some(network) => {
            command.args(gvisor::flags(spec, network));
            command.args(["run", "--pass-fd", &format!("{STREAM_FD}:{STREAM_FD}")])
        }
        None => command.args(["run", "--preserve-fds", "1"]),
    };
    command.args(["--bundle", BUNDLE, slot.name()]);
    // Given NOTIFY_SOCKET or LISTEN_FDS, runc would hand the host's sockets to the container.
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(slot.runtime_lock()?).stdout(Stdio::null()).stderr(bundle.create(LOG)?);
    let network = spec.gvisor().is_none().then(|| File::open(network)).transpose()?;
    sys::start_apart(
        command.as_std_mut(),
        bundle.mount_namespace()?,
        network,
        &[stream],
        STREAM_FD,
    )?;
    let child = command.spawn()?;
    // runsc moves itself.
    child.id().filter(|_| spec.gvisor().is_none()).into_iter().for_each(prepare_cgroup_move);
    Ok(child)
}

/// An error that says `what` happened to the container, with runc's last word on it.
pub(crate) fn failure(what: &'static str, spec: &SandboxSpec, bundle: &Bundle) -> Error {
    let said = last_word(&bundle.read(LOG).unwrap_or_default());
    match spec.gvisor() {
        Some(_) if gvisor::refused_own_stack(&said) => Error::OwnStackRefused,
        Some(_) => Error::Container { what, program: "runsc", said },
        None => Error::Container { what, program: "runc", said },
    }
}

fn last_word(log: &str) -> String {
    let message = |line: &str| {
        let entry: serde_json::Value = serde_json::from_str(line).ok()?;
        Some(entry.get("msg")?.as_str()?.to_owned())
    };
    let Some(line) = log.lines().rfind(|line| !line.trim().is_empty()) else {
        return "nothing".to_owned();
    };
    let said = message(line).unwrap_or_else(|| line.to_owned());
    let preambles = [
        "runc run failed: ",
        "unable to start container process: ",
        "error during container init: ",
    ];
    let cause = preambles.iter().fold(said.as_str(), |said, text| said.trim_start_matches(text));
    cause.replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::last_word;

    #[test]
    fn the_cause_is_taken_from_the_last_line() {
        let log =
            "{\"msg\":\"a warning\"}\n{\"msg\":\"runc run failed: no \\u001b[1m such thing\"}\n";
        assert_eq!(last_word(log), "no  [1m such thing");
        assert_eq!(last_word("plain words\n\n"), "plain words");
        assert_eq!(last_word(""), "nothing");
    }
}
