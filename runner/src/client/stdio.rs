//! Carries our stdin, stdout and stderr to and from the sandbox.
//!
//! The sandbox never holds our descriptors, only pipes or a terminal of its own. Ours could be a
//! socket in the host's network, a folder, a file to reopen for writing, or a terminal to type into.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use outgate_guest::protocol::{CHUNK, Launch, Stdio};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fstat;
use rustix::io::{Errno, read, write};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use tokio::sync::mpsc;

use super::terminal::{self, Raw};
use crate::mux::{Sink, Source};
use crate::process::{Control, Init, Process};
use crate::{console, lines, sys};

/// How often we look whether the reader of a silent command has left.
const SILENCE: Duration = Duration::from_millis(250);
/// How often a job in the background looks whether the terminal has become its own.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(100);
/// Ctrl-D twice: the first ends an unfinished line, the second the input.
const END_OF_INPUT: &[u8] = b"\x04\x04";

/// The threads that copy. Each ends when the sandbox's end of its stream closes.
pub(crate) struct Relay {
    _raw: Option<Raw>,
    /// Closes when the last output has been written.
    failures: mpsc::Receiver<io::Error>,
}

impl Relay {
    /// Starts a command, on a terminal like ours or on pipes, and the copying. Its stdout and stderr go
    /// to `outputs`, or else to ours.
    pub(crate) fn start(
        init: &Init,
        launch: Launch,
        tty: bool,
        outputs: Option<[OwnedFd; 2]>,
    ) -> io::Result<(Self, Control)> {
        let [to_stdout, to_stderr] = match outputs {
            Some(outputs) => outputs,
            None => [stdout().try_clone_to_owned()?, stderr().try_clone_to_owned()?],
        };
        let (stdio, raw, ending) = if tty {
            let modes = sys::terminal_modes(stdin()).unwrap_or_default();
            (Stdio::Terminal { size: terminal::size(), modes }, Raw::enter()?, END_OF_INPUT)
        } else {
            let is_joined = same_file(to_stdout.as_fd(), to_stderr.as_fd());
            (if is_joined { Stdio::Joined } else { Stdio::Pipes }, None, &[][..])
        };
        let Process { stdin: input, stdout: output, stderr: errors, control } =
            init.spawn(&Launch { stdio, ..launch });
        let (report, failures) = mpsc::channel(2);
        relay_output(output, to_stdout, report.clone())?;
        relay_output(errors, to_stderr, report)?;
        relay_input(input, ending)?;
        Ok((Self { _raw: raw, failures }, control))
    }

    /// Waits until all output has been written, or some cannot be.
    pub(crate) async fn drained(&mut self) -> io::Result<()> {
        self.failures.recv().await.map_or(Ok(()), Err)
    }
}

fn relay_input(mut to: Sink, ending: &'static [u8]) -> io::Result<()> {
    let relay = move || {
        sys::refuse_background_stops();
        let mut buffer = vec![0; CHUNK];
        // Asking `to` last keeps us from taking input that is meant for the next program.
        while wait(&mut [PollFd::new(&stdin(), PollFlags::IN)]).is_ok() && to.is_wanted() {
            // A prompt of ours may have taken the input meanwhile.
            let shared = console::share();
            let has_input = console::has_input(stdin(), Timespec::default());
            let outcome = if has_input { read(stdin(), &mut buffer) } else { Err(Errno::AGAIN) };
            drop(shared);
            console::WAS_TYPED.store(true, Ordering::Relaxed);
            match outcome {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(Errno::IO) if isatty(stdin()) => thread::sleep(BACKGROUND_PAUSE),
                Ok(0) | Err(_) => break,
                // The command need not read its input.
                Ok(length) => drop(to.write_all(&buffer[..length])),
            }
        }
        let _ = to.write_all(ending);
    };
    thread::Builder::new().name("stdin".to_owned()).spawn(relay).map(drop)
}

fn relay_output(from: Source, to: OwnedFd, report: mpsc::Sender<io::Error>) -> io::Result<()> {
    let relay = move || match copy(from, to.as_fd()) {
        // When our reader has left, closing `from` gives the command its SIGPIPE.
        Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
        Err(errno) => drop(report.try_send(errno.into())),
    };
    thread::Builder::new().name("output".to_owned()).spawn(relay).map(drop)
}

/// Copies until the source ends. An error is the destination's; `EPIPE` if it has closed.
fn copy(mut from: Source, to: BorrowedFd) -> Result<(), Errno> {
    let is_stderr = same_file(to, stderr());
    let has_closed =
        || poll(&mut [PollFd::new(&to, PollFlags::empty())], Some(&Timespec::default())) == Ok(1);
    loop {
        match from.next(SILENCE) {
            None if has_closed() => return Err(Errno::PIPE),
            None => {}
            Some(bytes) if bytes.is_empty() => return Ok(()),
            Some(bytes) => {
                let _terminal = console::share();
                let write = || write_all(to, &bytes);
                if is_stderr { lines::pass(&bytes, write) } else { write() }?
            }
        }
    }
}

/// Writes everything, also to a descriptor that does not block.
fn write_all(to: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match write(to, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let mut polls = [PollFd::new(&to, PollFlags::OUT)];
                wait(&mut polls)?;
                if polls[0].revents().contains(PollFlags::HUP) {
                    return Err(Errno::PIPE);
                }
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

fn wait(polls: &mut [PollFd]) -> Result<(), Errno> {
    rustix::io::retry_on_intr(|| poll(polls, None)).map(drop)
}

fn same_file(one: BorrowedFd, other: BorrowedFd) -> bool {
    let identity = |fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one) == identity(other)
}
