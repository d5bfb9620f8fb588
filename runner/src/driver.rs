//! What a runtime must do: boot our init somewhere, and hand back one byte stream to it.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::BoxFuture;
use outgate_guest::accounts::Accounts;

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::process::Init;

/// The network that a sandbox joins.
#[derive(Clone, Debug)]
pub(crate) struct Network {
    /// A network namespace whose only way out is the gateway, such as `/proc/PID/fd/N`.
    pub(crate) namespace: PathBuf,
}

/// A runtime with one sandbox. Any step may be cancelled; dropping it must leave nothing behind.
pub(crate) trait Driver: Send + Sync {
    /// Starts the runtime, and gives the stream on which the init will speak first.
    fn start<'a>(&'a mut self, network: &'a Network) -> BoxFuture<'a, Result<UnixStream, Error>>;

    /// How long it may take from [`start`](Self::start) to the init's first word.
    fn start_deadline(&self) -> Duration;

    /// Runs once the init is up, before any command of the user's.
    fn after_boot<'a>(&'a mut self, init: &'a Init) -> BoxFuture<'a, Result<(), Error>>;

    /// Runs after each command of the user's, before its client hears of its end.
    fn after_command(&self, _as_another_user: bool) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Runs after the last command of the user's, if the init is still there.
    fn before_stop<'a>(&'a mut self, _init: &'a Init) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// An error that says `what` happened, with the runtime's last words or the console's end.
    fn failure(&self, what: &'static str) -> Error;

    /// The cgroup that holds the runtime and all that runs on it.
    fn cgroup(&self) -> &Cgroup;

    /// The bytes that its writable disk holds.
    fn disk_used(&self) -> Option<u64>;

    /// A file that keeps the writable disk mounted on the host for as long as it is open.
    fn keep_disk(&self) -> Option<File> {
        None
    }

    /// Copies the writable disk as it is at one moment, and returns the accounts that it then had.
    /// This may leave the cgroup frozen or thawed.
    fn save_disk<'a>(&'a self, init: &'a Init, to: File) -> BoxFuture<'a, Result<Accounts, Error>>;

    /// Ends the runtime, whose stream has closed, and tells whether SIGKILL had ended it before.
    /// It may be called again, or without a start.
    fn stop(&mut self) -> BoxFuture<'_, bool>;

    /// Runs once the runtime has ended for good.
    fn after_stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
