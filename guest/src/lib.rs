//! The first process of a sandbox.
//!
//! The kernel gives process 1 no default signal actions and hands it every orphan, which ordinary
//! commands do not expect. This one starts commands, carries their stdio, delivers signals, reaps,
//! and exits when the runner's stream closes. Its exit makes the kernel kill the rest of the sandbox.
//!
//! The public modules are the formats that the init and the runner share.

pub mod archive;
mod boot;
mod files;
mod job;
pub mod plan;
pub mod protocol;
mod serve;
mod start;
#[allow(unsafe_code)]
mod sys;

use std::io;

/// Runs the init, or one end of a file transfer if the command line asks for that.
pub fn run() -> io::Result<()> {
    if let Some(status) = files::main() {
        std::process::exit(status);
    }
    if boot::is_guest() {
        boot::run(serve::serve);
    }
    serve::serve(sys::inherit(protocol::STREAM_FD)?)
}
