//! The last that a guest and its VMM have printed. It is the guest's text, so it is hostile.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::sync::{Arc, Mutex, PoisonError};

/// The end of a console.
#[derive(Clone, Default)]
pub(super) struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    /// Reads `output` to its end.
    pub(super) fn follow(&self, mut output: impl Read) {
        let mut buffer = [0; KEPT_BYTES];
        loop {
            let length = match output.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => return,
                Ok(length) => length,
            };
            let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            kept.extend(buffer.iter().take(length));
            let excess = kept.len().saturating_sub(KEPT_BYTES);
            kept.drain(..excess);
        }
    }

    /// The last lines, each behind a margin and with nothing that a terminal would act on.
    pub(super) fn end(&self) -> String {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let lines = kept.make_contiguous().split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
        let lines = lines.filter(|line| !line.is_empty()).rev().take(SHOWN_LINES);
        let mut lines: Vec<_> = lines.map(|line| format!("  | {}", escape(line))).collect();
        lines.reverse();
        if lines.is_empty() { "  (nothing)".to_owned() } else { lines.join("\n") }
    }
}

fn escape(line: &[u8]) -> String {
    let shown = |byte: &u8| match byte {
        b' '..=b'~' => char::from(*byte).to_string(),
        _ => byte.escape_ascii().to_string(),
    };
    line.iter().map(shown).collect()
}

const KEPT_BYTES: usize = 8192;
/// A kernel's panic with its trace fits.
const SHOWN_LINES: usize = 30;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept_and_it_is_plain_text() {
        let console = Console::default();
        console.follow("early\n".repeat(100_000).as_bytes());
        console.follow(&b"\x1b[2Jit's\rover\xff\r\n"[..]);
        let end = console.end();
        assert_eq!(end.lines().count(), SHOWN_LINES);
        assert!(end.ends_with("  | early\n  | \\x1b[2Jit's\\rover\\xff"), "{end}");
    }
}
