//! Our own lines on a stderr that the sandbox writes to as well.

use std::io::{Write, stderr};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::termios::{OutputModes, tcgetattr};

/// Whether the sandbox's last byte left a line unfinished. There is one stderr, so one of these.
static MID_LINE: Mutex<bool> = Mutex::new(false);
static LINE_ENDED: Condvar = Condvar::new();

/// Writes a line to stderr, between two of the sandbox's. It blocks.
pub fn interject(line: &str) {
    let _terminal = crate::console::share();
    let mid_line = MID_LINE.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = LINE_ENDED.wait_timeout_while(mid_line, PATIENCE, |mid_line| *mid_line);
    let (mut mid_line, _) = waited.unwrap_or_else(PoisonError::into_inner);
    let is_raw = tcgetattr(stderr()).is_ok_and(|it| !it.output_modes.contains(OutputModes::OPOST));
    let end = if is_raw { "\r\n" } else { "\n" };
    let start = if std::mem::take(&mut *mid_line) { end } else { "" };
    // There is nowhere else to say that stderr is gone.
    let _ = stderr().write_all(format!("{start}{line}{end}").as_bytes());
}

/// Runs `write`, which puts `bytes` of the sandbox's on stderr.
pub(crate) fn pass<T>(bytes: &[u8], write: impl FnOnce() -> T) -> T {
    let mut mid_line = MID_LINE.lock().unwrap_or_else(PoisonError::into_inner);
    *mid_line = !bytes.ends_with(b"\n");
    LINE_ENDED.notify_all();
    write()
}

/// A prompt or a progress bar never ends its line.
const PATIENCE: Duration = Duration::from_millis(300);
