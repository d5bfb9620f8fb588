//! The recorder and the journal it writes. `docs/audit.md` describes the files.

mod cursor;
mod export;
mod format;
mod printable;
pub mod query;
mod reader;
mod recorder;
mod relay;
mod segment;
mod verify;

pub use export::{
    ExportError, ExportTarget, Exporter, ProgressHandler, SinkError, export_supervised,
};
pub use format::{Format, NotARecord, RenderedEvent, UnknownFormat};
pub use reader::{Line, ReadError, Reader, read_through_daemon};
#[cfg(feature = "fuzz")]
pub use recorder::fuzz;
pub use recorder::{Error, record};
pub use relay::relay;
pub use verify::{BreakKind, ChainBreak, Head, StreamReport, verify};
