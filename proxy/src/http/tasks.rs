//! Runs hyper's background work inside the flow's own task. If that work were spawned, its sockets
//! and streams would outlive a flow that is terminated.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::Poll;

use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::rt::Executor;

type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// The tasks that have not started yet. There are a few for each connection and each stream, so the
/// limit on streams bounds them.
#[derive(Default)]
pub(super) struct Tasks<'a>(Rc<RefCell<Vec<Task<'a>>>>);

/// Adds to [`Tasks`]. It wakes nothing, so only futures that [`Tasks::run_with`] polls may use it.
#[derive(Clone)]
pub(super) struct Spawner<'a>(Weak<RefCell<Vec<Task<'a>>>>);

impl<'a> Tasks<'a> {
    pub(super) fn spawner(&self) -> Spawner<'a> {
        Spawner(Rc::downgrade(&self.0))
    }

    /// Runs the tasks for as long as `main` lasts, and then drops them.
    pub(super) async fn run_with<T>(self, mut main: Pin<&mut impl Future<Output = T>>) -> T {
        let mut running = FuturesUnordered::new();
        poll_fn(|cx| {
            loop {
                while !running.is_empty() && running.poll_next_unpin(cx).is_ready() {}
                if let Poll::Ready(output) = main.as_mut().poll(cx) {
                    return Poll::Ready(output);
                }
                let mut added = self.0.borrow_mut();
                if added.is_empty() {
                    return Poll::Pending;
                }
                running.extend(added.drain(..));
            }
        })
        .await
    }
}

impl<'a, F: Future<Output = ()> + 'a> Executor<F> for Spawner<'a> {
    fn execute(&self, task: F) {
        // The tasks are gone only while the connection is being dropped.
        if let Some(tasks) = self.0.upgrade() {
            tasks.borrow_mut().push(Box::pin(task));
        }
    }
}
