//! Work on a thread of its own: to change that thread's ids, namespaces or seccomp filter, or to save time.

use std::{io, panic, thread};

/// Does `work` on a new thread, and waits for it.
pub(crate) fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    in_parallel(work, || ()).map(|(done, ())| done)
}

/// Does `first` on a new thread, which has this one's ids and namespaces, and `second` on this one.
pub(crate) fn in_parallel<A: Send, B>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B,
) -> io::Result<(A, B)> {
    thread::scope(|scope| {
        let (thread, second) = (thread::Builder::new().spawn_scoped(scope, first)?, second());
        Ok((thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)), second))
    })
}
