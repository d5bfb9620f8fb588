//! The signals that are passed on to the command.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use outgate_guest::protocol::TO_GROUP;
use rustix::process::{self, getppid, set_parent_process_death_signal};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::sys;

/// Every signal that people and supervisors commonly send, and that can be caught.
const FORWARDED: [Forwarded; 7] = [
    Forwarded(libc::SIGHUP),
    Forwarded(libc::SIGINT),
    Forwarded(libc::SIGQUIT),
    Forwarded(libc::SIGTERM),
    Forwarded(libc::SIGUSR1),
    Forwarded(libc::SIGUSR2),
    Forwarded::RESIZE,
];

/// A signal for the command.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Forwarded(i32);

impl Forwarded {
    pub(crate) const RESIZE: Self = Self(libc::SIGWINCH);

    pub(crate) fn number(self) -> u8 {
        self.0.to_le_bytes()[0]
    }

    /// The byte that tells the init to deliver it. What a terminal sends goes to the whole job; the
    /// rest goes to the command alone, as from `kill`.
    pub(crate) fn order(self) -> u8 {
        match self.0 {
            libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH => {
                self.number() | TO_GROUP
            }
            _ => self.number(),
        }
    }
}

/// Our handlers for them.
pub(crate) struct Signals(Vec<(Forwarded, Signal)>);

impl Signals {
    pub(crate) fn listen() -> io::Result<Self> {
        end_with_sudo()?;
        // Under `nohup`, a hang-up is to reach no one.
        let wanted = |it: &Forwarded| it.0 != libc::SIGHUP || !sys::is_ignored(libc::SIGHUP);
        let listen = |it: Forwarded| Ok((it, signal(SignalKind::from_raw(it.0))?));
        FORWARDED.into_iter().filter(wanted).map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub(crate) async fn next(&mut self) -> Forwarded {
        poll_fn(|context| {
            let arrived = |(it, stream): &mut (Forwarded, Signal)| {
                stream.poll_recv(context).is_ready().then_some(*it)
            };
            self.0.iter_mut().find_map(arrived).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// The next signal that would end a process without a handler.
    pub(crate) async fn next_fatal(&mut self) -> Forwarded {
        loop {
            match self.next().await {
                Forwarded::RESIZE => {}
                fatal => return fatal,
            }
        }
    }
}

/// sudo passes on every signal but SIGKILL, and whoever kills it means us.
fn end_with_sudo() -> io::Result<()> {
    let Some(parent) = getppid() else { return Ok(()) };
    let name = std::fs::read_to_string(format!("/proc/{parent}/comm")).unwrap_or_default();
    if ["sudo", "sudo-rs", "doas"].contains(&name.trim_end()) {
        set_parent_process_death_signal(Some(process::Signal::KILL))?;
    }
    Ok(())
}
