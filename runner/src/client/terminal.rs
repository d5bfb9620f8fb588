//! The caller's terminal, while a command has one of its own.

use std::io;
use std::os::fd::BorrowedFd;

use outgate_guest::protocol::Size;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

/// The size when we have no terminal to take it from.
const DEFAULT_SIZE: Size = [24, 80];

/// While this lives, the caller's terminal passes every key on untouched.
pub(crate) struct Raw(Termios);

impl Raw {
    /// Gives nothing if stdin is no terminal.
    pub(crate) fn enter() -> io::Result<Option<Self>> {
        let Ok(saved) = termios::tcgetattr(stdin()) else { return Ok(None) };
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // This fails only if the terminal has hung up.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub(crate) fn size() -> Size {
    let measure = |fd: BorrowedFd| termios::tcgetwinsize(fd).ok().filter(|size| size.ws_col > 0);
    let size = [stdin(), stdout(), stderr()].into_iter().find_map(measure);
    size.map_or(DEFAULT_SIZE, |size| [size.ws_row, size.ws_col])
}
