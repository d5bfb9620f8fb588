//! Work that changes its thread's ids, namespaces or seccomp filter, and so needs a thread of its own.

use std::{io, panic, thread};

/// Does `work` on a new thread, and waits for it.
pub(crate) fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}
