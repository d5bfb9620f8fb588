//! The first process of a sandbox.
//!
//! The kernel gives process 1 no default signal actions and hands it every orphan, which ordinary
//! commands do not expect. This one starts commands, carries their stdio, delivers signals, reaps,
//! and exits when the runner's stream closes. Its exit makes the kernel kill the rest of the sandbox.
//!
//! The public modules are the formats that the init and the runner share.

pub mod accounts;
pub mod archive;
mod boot;
mod connect;
mod descendants;
mod files;
mod fs;
mod job;
pub mod plan;
pub mod protocol;
pub mod records;
mod serve;
mod start;
#[allow(unsafe_code)]
mod sys;
mod tools;

use std::io;

pub use self::sys::{OPEN_FILES, trim};

/// Runs the init, or another of its jobs if the command line asks for one.
pub fn run() -> io::Result<()> {
    if let Some(status) = tools::main() {
        std::process::exit(status);
    }
    if boot::is_guest() {
        boot::run(serve::serve);
    }
    sys::lower_limits()?;
    serve::serve(sys::inherit(protocol::STREAM_FD)?)
}
