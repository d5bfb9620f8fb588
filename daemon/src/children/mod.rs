//! The child processes, as the supervisor starts and sees them.

mod confine;
mod heartbeat;
mod process;
mod recorder;
mod restart;
mod syscalls;

pub use self::confine::confine;
pub(crate) use self::confine::raise_descriptor_limit;
pub(crate) use self::heartbeat::Heartbeat;
pub(crate) use self::process::Process;
pub(crate) use self::recorder::{Recorder, RecorderProcess, prepare_journal};
pub(crate) use self::restart::Restarts;

/// Which child a process is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role<'a> {
    /// The proxy.
    Worker,
    /// The journal's writer.
    Recorder,
    /// The exporter of this name.
    Exporter(&'a str),
    /// Reads the journal for someone who may not open it.
    Reader,
    /// Speaks HTTP for `outgate serve`, which starts it.
    Server,
}

impl Role<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Recorder => "recorder",
            Self::Exporter(_) => "exporter",
            Self::Reader => "reader",
            Self::Server => "server",
        }
    }
}
