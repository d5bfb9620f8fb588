//! The patterns to look for in one response, and the masking of its headers and trailers.

use std::rc::Rc;
use std::sync::Arc;

use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

use super::mask::{Length, Mask, Patterns};
use super::report::{EchoPlace, SecretRecorder};

/// What to look for in one response, and where to record it.
pub(super) struct Echoes {
    patterns: Rc<Patterns>,
    /// Each secret's name and value in lower case, as a header's name would have it.
    lowered: Vec<(Arc<str>, Vec<u8>)>,
    report: Rc<SecretRecorder>,
}

impl Echoes {
    pub(super) fn new(
        patterns: Patterns,
        lowered: Vec<(Arc<str>, Vec<u8>)>,
        report: Rc<SecretRecorder>,
    ) -> Self {
        Self { patterns: Rc::new(patterns), lowered, report }
    }

    pub(super) fn mask_headers(&self, headers: &mut HeaderMap, place: EchoPlace) {
        let mut mask = self.mask(place);
        for value in headers.values_mut() {
            if let Some(masked) = mask.changed(value.as_bytes(), Length::Free) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
            }
        }
        let is_echo = |name: &[u8]| {
            let echo = self.lowered.iter().find(|(_, value)| memmem::find(name, value).is_some());
            echo.inspect(|(secret, _)| self.report.echo(secret, place)).is_some()
        };
        let names = headers.keys().filter(|name| {
            is_echo(name.as_ref()) || mask.changed(name.as_ref(), Length::Free).is_some()
        });
        for name in names.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    pub(super) fn report(&self) -> &Rc<SecretRecorder> {
        &self.report
    }

    pub(super) fn mask(&self, place: EchoPlace) -> Mask {
        Mask::new(Rc::clone(&self.patterns), Rc::clone(&self.report), place)
    }
}
