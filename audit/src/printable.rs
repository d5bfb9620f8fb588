//! JSON in printable ASCII, which is safe on any terminal and in any receiver.

use std::fmt::Write;

/// Escapes what serde_json leaves as it is: DEL, the C1 controls and the marks that reorder text.
/// Returns `None` if the JSON is printable already.
pub(crate) fn escape(json: &[u8]) -> Option<String> {
    // Without an early exit the loop is vectorised.
    if json.iter().fold(true, |all, byte| all & matches!(byte, b' '..=b'~')) {
        return None;
    }
    let mut out = String::new();
    for unit in String::from_utf8_lossy(json).encode_utf16() {
        match u8::try_from(unit) {
            // Valid JSON has these only between its tokens.
            Ok(..b' ') => out.push(' '),
            Ok(byte @ ..=b'~') => out.push(byte.into()),
            _ => write!(out, "\\u{unit:04x}").expect("a string takes any text"),
        }
    }
    Some(out)
}
