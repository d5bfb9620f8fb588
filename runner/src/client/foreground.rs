//! A command that has this process's stdio and signals as its own.

use std::os::fd::OwnedFd;
use std::time::Duration;

use outgate_guest::protocol::{Launch, Order, Report};
use tokio::time::Instant;

use super::signals::{Forwarded, Signals};
use super::stdio::Relay;
use super::terminal;
use crate::error::During;
use crate::process::{GRACE, Init, deadline, reach};
use crate::{Error, Exit};

/// A command that has ended, and whose last output may still be on its way.
pub(crate) struct Foreground {
    /// Nothing if the init went first.
    pub(crate) report: Option<Report>,
    relay: Relay,
    deadline: Option<Instant>,
}

impl Foreground {
    /// Passes signals on until the command ends or its time is up.
    pub(crate) async fn run(
        init: &Init,
        launch: Launch,
        (tty, outputs): (bool, Option<[OwnedFd; 2]>),
        limit: Option<Duration>,
        signals: &mut Signals,
    ) -> Result<Self, Error> {
        let (relay, control) = Relay::start(init, launch, tty, outputs).during("set up stdio")?;
        let (order, deadline) = (control.orders(), deadline(limit));
        let forward = async {
            loop {
                order(match signals.next().await {
                    Forwarded::RESIZE if tty => Order::Resize(terminal::size()),
                    signal => Order::Signal(signal.order()),
                });
            }
        };
        Ok(Self { report: control.supervise(forward, deadline).await, relay, deadline })
    }

    /// Gives `exit` once all output is written.
    pub(crate) async fn drain(mut self, exit: Exit, signals: &mut Signals) -> Result<Exit, Error> {
        // A reader that has stalled must not hold us past a signal or the timeout.
        let last_call = self.deadline.map(|deadline| deadline.max(Instant::now()) + GRACE);
        tokio::select! {
            biased;
            written = self.relay.drained() => {
                written.map(|()| exit).during("write the command's output")
            }
            signal = signals.next_fatal() => Ok(Exit::Signal(signal.number())),
            () = reach(last_call) => Ok(Exit::TimedOut),
        }
    }
}
