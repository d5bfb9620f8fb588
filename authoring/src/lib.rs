//! Makes a policy from something else: a project's files, another tool's rules, or the journal.
//!
//! Nothing here sends a packet. Errors are sentences for the person at the command line.

mod archive;
mod draft;
mod history;
pub mod import;
pub mod init;
mod join;
pub mod learn;
pub mod replay;

pub use archive::Archive;
pub use draft::Draft;
