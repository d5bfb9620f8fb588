//! The recorder and the journal it writes. `docs/audit.md` describes the files.

mod cursor;
mod export;
mod format;
mod printable;
pub mod query;
mod reader;
mod recorder;
mod segment;
mod verify;

pub use export::{
    DestinationError, ExportError, Exporter, Outlet, ProgressHandler, export_supervised,
};
pub use format::{Event, Format, NotARecord, UnknownFormat};
pub use reader::{Line, ReadError, Reader};
#[cfg(feature = "fuzz")]
pub use recorder::fuzz;
pub use recorder::{Error, record};
pub use verify::{Finding, FindingKind, Head, StreamReport, verify};
