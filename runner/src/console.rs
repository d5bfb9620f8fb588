//! The caller's terminal, taken from the sandbox for a moment to talk to the person.
//!
//! Meanwhile nothing that the sandbox writes is shown, and nothing that is typed reaches it.

use std::io::{Write, stderr};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::process::getpgrp;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{LocalModes, QueueSelector, isatty, tcflush, tcgetattr, tcgetpgrp};

/// Whatever reads our stdin or writes our output for the sandbox holds this for reading.
static USERS: RwLock<()> = RwLock::new(());

/// Input has gone to the sandbox since this was last cleared.
pub(crate) static WAS_TYPED: AtomicBool = AtomicBool::new(false);

/// The sole use of the terminal, until it is dropped.
pub struct Console {
    _alone: RwLockWriteGuard<'static, ()>,
}

/// Why no line was read.
#[derive(Debug, PartialEq, Eq)]
pub enum NoLine {
    /// Nobody typed anything for too long, or the terminal has gone.
    Unattended,
    /// The caller no longer wants one.
    Unwanted,
}

impl Console {
    /// Whether we are in the foreground of a terminal that the sandbox can reach only through us.
    pub fn is_possible() -> bool {
        // Another program could hold its output back, and write it over ours.
        let kind = fstat(stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        let is_direct = matches!(kind, Ok(FileType::CharacterDevice | FileType::RegularFile));
        is_direct && isatty(stderr()) && tcgetpgrp(stdin()) == Ok(getpgrp())
    }

    /// It blocks, and first waits a while for a pause in the typing. What was typed or sent ahead
    /// is discarded.
    pub fn take() -> Self {
        for _ in (0..MAX_PAUSES).take_while(|_| WAS_TYPED.swap(false, Ordering::Relaxed)) {
            std::thread::sleep(PAUSE);
        }
        let console = Self { _alone: USERS.write().unwrap_or_else(PoisonError::into_inner) };
        console.write(RESET);
        std::thread::sleep(LATE_REPLIES);
        discard_input();
        console
    }

    /// Shows text, which must have no control characters but newlines.
    pub fn write(&self, text: &str) {
        // There is nowhere else to say that stderr is gone.
        let _ = stderr().write_all(text.replace('\n', "\r\n").as_bytes());
    }

    /// Reads a line, for as long as it `is_wanted` and no pause is longer than `patience`. Ctrl-C
    /// gives an empty one. The terminal's modes stay as they are, raw or not.
    pub fn read_line(
        &self,
        patience: Duration,
        is_wanted: impl Fn() -> bool,
    ) -> Result<String, NoLine> {
        let echoes = tcgetattr(stdin()).is_ok_and(|it| it.local_modes.contains(LocalModes::ECHO));
        let echo = |text: &str| self.write(if echoes { "" } else { text });
        let (mut line, mut since, mut byte) = (String::new(), Instant::now(), [0]);
        let outcome = loop {
            if !is_wanted() {
                break Err(NoLine::Unwanted);
            } else if since.elapsed() > patience {
                break Err(NoLine::Unattended);
            } else if !has_input(stdin(), POLL) {
                continue;
            } else if rustix::io::read(stdin(), &mut byte) != Ok(1) {
                break Err(NoLine::Unattended);
            }
            since = Instant::now();
            match byte[0] {
                b'\r' | b'\n' => break Ok(line),
                CTRL_C => break Ok(String::new()),
                BACKSPACE | DELETE => line.pop().into_iter().for_each(|_| echo("\x08 \x08")),
                _ if line.len() >= MAX_LINE => {}
                byte => {
                    let shown =
                        if byte == b' ' || byte.is_ascii_graphic() { byte.into() } else { '?' };
                    line.push(shown);
                    echo(&shown.to_string());
                }
            }
        };
        self.write(if echoes && outcome.is_ok() { "" } else { "\n" });
        outcome
    }
}

/// Half an answer must not reach the sandbox.
impl Drop for Console {
    fn drop(&mut self) {
        discard_input();
    }
}

/// Keeps a [`Console`] from being taken, and waits while one is.
pub(crate) fn share() -> RwLockReadGuard<'static, ()> {
    USERS.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn has_input(from: BorrowedFd, patience: Timespec) -> bool {
    poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&patience)) == Ok(1)
}

fn discard_input() {
    // This fails only if the terminal has hung up.
    let _ = tcflush(stdin(), QueueSelector::IFlush);
}

/// Undoes what the sandbox may have done to hide or to change our text.
const RESET: &str = concat!(
    "\x18\x1b\\",                           // an unfinished sequence
    "\x1b[?2026l",                          // output that is held back
    "\x1b7\x1b[?69l\x1b[r\x1b8",            // margins
    "\x1b[0m\x0f\x1b(B",                    // attributes and the character set
    "\x1b]104\x07\x1b]110\x07\x1b]111\x07", // colours
    "\x1b[?7h\x1b[4l",                      // wrapping and inserting
    "\n\x1b[J",                             // text below the cursor
);
/// A terminal answers some output as if it were typed. Those answers have come by then.
const LATE_REPLIES: Duration = Duration::from_millis(150);
const PAUSE: Duration = Duration::from_millis(700);
const MAX_PAUSES: usize = 10;
const POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const MAX_LINE: usize = 512;
const CTRL_C: u8 = 3;
const BACKSPACE: u8 = 8;
const DELETE: u8 = 127;
