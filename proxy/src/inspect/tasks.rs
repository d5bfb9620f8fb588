//! hyper's background work, run within the flow's own task. Were it spawned, its sockets and
//! streams would outlive a flow that is cut.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper::rt::Executor;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// A few for each connection and each stream, so the limit on streams bounds them.
pub(super) struct Tasks<'a>(UnboundedReceiver<Task<'a>>);

#[derive(Clone)]
pub(super) struct Spawner<'a>(UnboundedSender<Task<'a>>);

impl<'a> Tasks<'a> {
    pub(super) fn new() -> (Spawner<'a>, Self) {
        let (sender, receiver) = unbounded_channel();
        (Spawner(sender), Self(receiver))
    }

    /// Runs the tasks for as long as `main` lasts, and then drops them.
    pub(super) async fn beside<T>(mut self, main: impl Future<Output = T>) -> T {
        let (mut main, mut running) = (pin!(main), FuturesUnordered::new());
        poll_fn(|context| {
            loop {
                while let Poll::Ready(Some(())) = running.poll_next_unpin(context) {}
                if let Poll::Ready(output) = main.as_mut().poll(context) {
                    return Poll::Ready(output);
                }
                let before = running.len();
                while let Poll::Ready(Some(task)) = self.0.poll_recv(context) {
                    running.push(task);
                }
                if running.len() == before {
                    return Poll::Pending;
                }
            }
        })
        .await
    }
}

impl<'a, F: Future<Output = ()> + 'a> Executor<F> for Spawner<'a> {
    fn execute(&self, task: F) {
        // This fails only while the connection is being dropped.
        let _ = self.0.send(Box::pin(task));
    }
}
