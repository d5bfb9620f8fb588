//! A request's method and path, as records name them.
//!
//! The sandbox chooses their length, and must not be able to push its target out of the record.

use hyper::Request;
use outgate_api::record::Entry;
use outgate_policy::{escape_whole, lenient_path, normal_path};

use crate::message::target;

/// All of it is printable ASCII. The query and fragment are left out, since they may hold secrets.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RequestLine {
    pub(crate) method: String,
    /// The path that the origin will act on.
    pub(crate) path: String,
    /// The path as it was sent, if that differs.
    raw_path: Option<String>,
    truncated: bool,
}

impl RequestLine {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let path = target::unescape(request.uri().path().as_bytes());
        Self::new(request.method().as_str().as_bytes(), &path)
    }

    pub(super) fn new(method: &[u8], target: &[u8]) -> Self {
        let sent = target.split(|byte| b"?#".contains(byte)).next().unwrap_or_default();
        let normal = normal_path(sent);
        let mut path = escape_whole(&normal);
        let mut raw_path = (path.len() > MAX_PATH || *normal != *sent).then(|| escape_whole(sent));
        let mut truncated = false;
        if path.len() > MAX_PATH {
            // Padding that only some servers drop goes first. The others' reading is then what is
            // worth keeping of the raw path.
            let lenient = escape_whole(&lenient_path(sent));
            if lenient != path {
                raw_path = Some(std::mem::replace(&mut path, lenient));
            }
        }
        let mut cut = |text: String, most| {
            if text.len() <= most {
                return text;
            }
            truncated = true;
            let segments = text.split('/').map(|segment| cut_middle(segment.into(), MAX_SEGMENT));
            cut_middle(Vec::from_iter(segments).join("/"), most)
        };
        Self {
            method: cut(escape_whole(method), MAX_METHOD),
            path: cut(path, MAX_PATH),
            raw_path: raw_path.map(|raw_path| cut(raw_path, MAX_RAW_PATH)),
            truncated,
        }
    }

    /// Puts it in a record.
    pub(super) fn describe(self, entry: Entry) -> Entry {
        Entry {
            method: Some(self.method),
            path: Some(self.path),
            raw_path: self.raw_path,
            truncated: self.truncated.then_some(true).or(entry.truncated),
            ..entry
        }
    }
}

/// Keeps both ends of ASCII text that is longer than `most`.
fn cut_middle(text: String, most: usize) -> String {
    if text.len() <= most {
        return text;
    }
    let kept = (most - CUT_MARK.len()) / 2;
    let (start, end) = (text.get(..kept), text.get(text.len() - kept..));
    [start.unwrap_or_default(), CUT_MARK, end.unwrap_or_default()].concat()
}

const CUT_MARK: &str = "[...]";
/// In characters. A record with all of these still fits in a syslog message, unless they are mostly
/// escapes.
const MAX_PATH: usize = 1536;
const MAX_RAW_PATH: usize = 768;
const MAX_SEGMENT: usize = 128;
const MAX_METHOD: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;

    fn line(target: &str) -> RequestLine {
        RequestLine::new(b"DELETE", target.as_bytes())
    }

    #[test]
    fn an_ordinary_path_is_recorded_as_it_was_sent() {
        let long = format!("/{}", "a".repeat(MAX_PATH - 1));
        for path in ["/", "*", "/@scope%2fpkg/-/a%20b.tgz", "/.well-known/a..b/", &long] {
            let line = line(&format!("{path}?token=1"));
            assert_eq!((&*line.path, line.raw_path, line.truncated), (path, None, false));
        }
    }

    #[test]
    fn a_path_is_resolved_and_its_spelling_is_kept() {
        for sent in ["/./repos/x/../acme", "//repos//acme", "/%72epos/%2e/acme"] {
            let line = line(sent);
            assert_eq!((&*line.path, line.raw_path.as_deref()), ("/repos/acme", Some(sent)));
            assert!(!line.truncated);
        }
    }

    #[test]
    fn no_padding_hides_the_target() {
        for unit in ["/.", "/", "/%2e", "/a/..", "/.%2f", "/;a", "/%5c", "/%252e", "/\u{e9}/.."] {
            let padding = unit.repeat(5000);
            let line = line(&format!("{padding}/repos/acme/prod{padding}"));
            assert_eq!(line.path.trim_end_matches('/'), "/repos/acme/prod", "{unit}");
            assert!(line.truncated && line.raw_path.is_some_and(|it| it.contains(CUT_MARK)));
        }
    }

    #[test]
    fn a_long_path_that_servers_read_differently_keeps_both_readings() {
        let (padding, bulk, up) = ("/.".repeat(400), "a".repeat(1600), "%2f..".repeat(4));
        let line = line(&format!("{padding}/repos/acme/prod/{bulk}{up}%2fhealth"));
        assert_eq!((&*line.path, line.truncated), ("/health", true));
        assert!(line.raw_path.is_some_and(|it| it.starts_with("/repos/acme/prod/aaa")));
    }

    #[test]
    fn a_cut_is_marked_and_spares_the_short_segments() {
        let bulk = "a".repeat(5000);
        let cut = line(&format!("/{bulk}/repos/acme/prod/{bulk}"));
        assert!(cut.truncated && cut.path.contains("a/repos/acme/prod/a"), "{}", cut.path);
        let cut = line(&format!("/first{}/last", "/a".repeat(5000)));
        assert!(cut.path.starts_with("/first/") && cut.path.ends_with("/last"));
        assert!(cut.truncated && cut.path.contains(CUT_MARK) && cut.path.len() <= MAX_PATH);
    }
}
