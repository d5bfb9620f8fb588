//! Commands in a sandbox, as seen from outside.

use std::ffi::OsString;
use std::future::pending;
use std::time::Duration;

use outgate_guest::protocol::{Kind, Launch, Order, Report, STDERR, STDIN, STDOUT};
use tokio::time::{Instant, sleep_until, timeout};

use crate::mux::{Channel, Connection, Messages, Sink, Source};

/// How long a command that timed out has between SIGTERM and SIGKILL, and then to be reported.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

/// Whoever starts commands for us: a sandbox's init, or its shim.
#[derive(Clone)]
pub(crate) struct Init {
    connection: Connection,
    /// The sandbox's environment and user.
    defaults: Launch,
}

impl Init {
    pub(crate) fn new(connection: Connection, defaults: Launch) -> Self {
        Self { connection, defaults }
    }

    /// The same init, for commands that run as root.
    pub(crate) fn as_root(&self) -> Self {
        Self::new(self.connection.clone(), Launch { user: "0:0".into(), ..self.defaults.clone() })
    }

    /// A launch of `command` in `/`, with the sandbox's environment and user.
    pub(crate) fn launch(&self, command: impl IntoIterator<Item = impl Into<OsString>>) -> Launch {
        let command = command.into_iter().map(Into::into).collect();
        Launch { command, workdir: "/".into(), ..self.defaults.clone() }
    }

    pub(crate) fn spawn(&self, launch: &Launch) -> Process {
        self.start(Kind::Launch, &launch.encode())
    }

    /// Like [`Self::spawn`], and the records of all that the command starts name `step`.
    pub(crate) fn spawn_step(&self, launch: &Launch, step: u64) -> Process {
        let limit = outgate_ebpf::step_limit(step).to_le_bytes();
        self.start(Kind::LaunchStep, &[&limit[..], &launch.encode()].concat())
    }

    fn start(&self, kind: Kind, body: &[u8]) -> Process {
        let (channel, messages) = self.connection.channel();
        channel.send(kind, body);
        Process {
            stdin: channel.sink(STDIN),
            stdout: channel.source(STDOUT),
            stderr: channel.source(STDERR),
            control: Control { channel, messages },
        }
    }

    /// Puts the init, and so every later command, under these seccomp programs.
    pub(crate) fn confine(&self, filters: &[Vec<u8>]) {
        let (channel, _) = self.connection.channel();
        filters.iter().for_each(|filter| channel.send(Kind::Confine, filter));
    }

    /// Leaves every later command at most the capabilities in `mask`.
    pub(crate) fn bound_capabilities(&self, mask: u64) {
        self.connection.channel().0.send(Kind::Capabilities, &mask.to_le_bytes());
    }

    /// Closes the stream, which ends the sandbox and wakes all who wait on it.
    pub(crate) fn hang_up(&self) {
        self.connection.hang_up();
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.connection.is_closed()
    }

    /// Waits until the stream has closed.
    pub(crate) async fn gone(&self) {
        self.connection.closed().await;
    }
}

/// A command that has been asked for.
pub(crate) struct Process {
    pub(crate) stdin: Sink,
    pub(crate) stdout: Source,
    pub(crate) stderr: Source,
    pub(crate) control: Control,
}

/// The way to a command's end. Dropping it kills the command and what it started, if it still runs.
pub(crate) struct Control {
    channel: Channel,
    messages: Messages,
}

impl Control {
    /// How the command ended, or nothing if the init is gone or talks nonsense.
    pub(crate) async fn wait(&mut self) -> Option<Report> {
        loop {
            if let Err(report) = self.next().await {
                return report;
            }
        }
    }

    /// The pid in the sandbox of a command that has started, or else what [`Self::wait`] gives.
    pub(crate) async fn next(&mut self) -> Result<u32, Option<Report>> {
        read(self.messages.recv().await)
    }

    /// [`Self::wait`], outside the async runtime.
    pub(crate) fn blocking_wait(&mut self) -> Option<Report> {
        std::iter::repeat_with(|| read(self.messages.blocking_recv())).find_map(Result::err)?
    }

    /// A function that gives the command an order, and never waits.
    pub(crate) fn orders(&self) -> impl Fn(Order) + use<> {
        let channel = self.channel.clone();
        move |order| channel.send(Kind::Order, &order.encode())
    }

    /// Waits for the command's end, and brings it about at `deadline` or when `cancelled` ends.
    pub(crate) async fn supervise(
        mut self,
        cancelled: impl Future<Output = ()>,
        deadline: Option<Instant>,
    ) -> Option<Report> {
        let order = self.orders();
        let outcome = tokio::select! {
            biased;
            report = self.wait() => return report,
            () = cancelled => Report::Killed(9),
            () = reach(deadline) => {
                order(Order::Expire);
                // A command that had ended, and whose output was awaited, keeps its status.
                if let Ok(report) = timeout(GRACE, self.wait()).await {
                    return report.or(Some(Report::Expired));
                }
                Report::Expired
            }
        };
        order(Order::KILL);
        // Its last output comes before the report.
        let _ = timeout(GRACE, self.wait()).await;
        Some(outcome)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.orders()(Order::KILL);
    }
}

fn read(message: Option<(Kind, Vec<u8>)>) -> Result<u32, Option<Report>> {
    match message {
        Some((Kind::Started, pid)) => pid.try_into().map(u32::from_le_bytes).map_err(|_| None),
        Some((Kind::Report, body)) => Err(Report::decode(&body)),
        Some(_) | None => Err(None),
    }
}

/// When `limit`, counted from now, is over.
pub(crate) fn deadline(limit: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(limit?)
}

pub(crate) async fn reach(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
