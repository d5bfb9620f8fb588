//! The first process of a sandbox.
//!
//! The kernel gives process 1 no default signal actions and hands it every orphan, which ordinary
//! commands do not expect. This one starts commands, carries their stdio, delivers signals, reaps,
//! and exits when the runner's stream closes. Its exit makes the kernel kill the rest of the sandbox.

mod archive;
mod boot;
mod files;
mod job;
#[allow(dead_code, reason = "the runner uses the other half")]
mod protocol;
mod serve;
mod start;
#[allow(unsafe_code)]
mod sys;

use std::io;

fn main() -> io::Result<()> {
    if let Some(status) = files::main() {
        std::process::exit(status);
    }
    if boot::is_guest() {
        boot::run(serve::serve);
    }
    serve::serve(sys::inherit(protocol::STREAM_FD)?)
}
