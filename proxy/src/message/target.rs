//! Request targets that origins accept and `http::Uri` does not: those with `"`, `#`, `<`, `>` or a
//! backquote, or with bytes that are not UTF-8.
//!
//! Each such byte is escaped before hyper reads the target, and restored after hyper has written it.
//! Percent-encoding could not be undone, so a byte's escape is the character U+0100 plus its value.

use std::borrow::Cow;
use std::fmt::Write;

use hyper::Uri;

/// Whether this byte is escaped. All bytes beyond ASCII are, so none can be taken for an escape.
pub(crate) fn needs_escape(byte: u8) -> bool {
    matches!(byte, b'"' | b'#' | b'<' | b'>' | b'`' | 0x80..)
}

/// Returns the target in the form that hyper holds.
pub(crate) fn escape(target: &[u8]) -> Cow<'_, [u8]> {
    if !target.iter().copied().any(needs_escape) {
        return target.into();
    }
    let mut escaped = Vec::with_capacity(2 * target.len());
    for &byte in target {
        if needs_escape(byte) {
            escaped.extend([LEAD | byte >> 6, 0x80 | byte & 0x3f]);
        } else {
            escaped.push(byte);
        }
    }
    escaped.into()
}

/// Returns the target as the client sent it. No input yields a space or a control character.
pub(crate) fn unescape(target: &[u8]) -> Cow<'_, [u8]> {
    if target.is_ascii() {
        return target.into();
    }
    let (mut sent, mut rest) = (Vec::with_capacity(target.len()), target);
    while let Some(&first) = rest.split_off_first() {
        let escaped = rest.first().map(|second| first << 6 | second & 0x3f);
        match escaped.filter(|&byte| first & !3 == LEAD && needs_escape(byte)) {
            Some(byte) => {
                sent.push(byte);
                rest.split_off_first();
            }
            None => sent.push(first),
        }
    }
    sent.into()
}

/// The path and query that the origin will get, as text for request rules. Bytes that are not UTF-8
/// are percent-encoded. Returns `None` if origins disagree about where the target ends.
pub(crate) fn for_rules(target: &Uri) -> Option<String> {
    let mut text = String::from_iter(target.path_and_query().is_none().then_some(target.path()));
    let sent = unescape(target.path_and_query().map_or("", |it| it.as_str()).as_bytes());
    for chunk in sent.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            write!(text, "%{byte:02X}").ok()?;
        }
    }
    // Python and Node read the line as Latin-1, in which these two are white space, and trim it.
    let ends_in_space =
        sent.utf8_chunks().last().is_some_and(|it| matches!(it.invalid(), [0x85 | 0xa0]));
    (!ends_in_space && !text.contains('#')).then_some(text)
}

/// The first byte of U+0100 in UTF-8. Its two low bits are free for the two high bits of a byte.
const LEAD: u8 = 0xc4;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn judged(sent: &[u8]) -> Option<String> {
        for_rules(&Uri::try_from(&*escape(sent)).unwrap())
    }

    #[test]
    fn rules_read_what_the_origin_will() {
        assert_eq!(judged(b"/a<b>?q=\"`").unwrap(), "/a<b>?q=\"`");
        assert_eq!(judged(b"/caf\xe9/voil\xc3\xa0").unwrap(), "/caf%E9/voil\u{e0}");
        assert_eq!(judged(b"http://a.test").unwrap(), "/");
        for ambiguous in [&b"/a#/../b"[..], b"/a?_method=DELETE#", b"/admin\xa0", b"/admin\x85"] {
            assert_eq!(judged(ambiguous), None, "{}", ambiguous.escape_ascii());
        }
    }

    proptest! {
        #[test]
        fn any_visible_target_fits_a_uri_and_comes_back(
            rest in prop::collection::vec(prop_oneof![b'!'..=b'~', 0x80_u8..], 0..40),
        ) {
            let sent = [b"/", rest.as_slice()].concat();
            let uri = Uri::try_from(&*escape(&sent)).unwrap().to_string();
            prop_assert_eq!(&*unescape(uri.as_bytes()), sent);
        }

        #[test]
        fn a_forged_escape_cannot_end_the_line(forged in "[\u{100}-\u{1ff}]{1,20}") {
            prop_assert!(unescape(forged.as_bytes()).iter().all(|&byte| byte > b' '));
        }
    }
}
