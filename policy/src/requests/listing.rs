//! An entry of `http`, `mcp` or `graphql`, in one form in which entries can be compared.

use super::{CallEntry, CallPattern, HttpEntry};
use crate::body::Format;

#[derive(Clone, Copy)]
pub(crate) struct Listing<'a> {
    /// How it reads a body, if it does.
    pub(crate) format: Option<Format>,
    pub(crate) head: &'a HttpEntry,
    pub(crate) calls: &'a [CallPattern],
}

impl<'a> Listing<'a> {
    pub(crate) fn of_http(head: &'a HttpEntry) -> Self {
        Self { format: (!head.json.is_empty()).then_some(Format::Json), head, calls: &[] }
    }

    pub(crate) fn of_calls(entry: &'a CallEntry) -> Self {
        Self { format: Some(entry.format), head: &entry.head, calls: &entry.calls }
    }

    pub(crate) fn includes_head(self, other: Self) -> bool {
        self.head.includes_head(other.head)
    }

    /// `mcp` and `graphql` have a say on their paths whatever the method.
    pub(crate) fn may_guard(self, method: &str) -> bool {
        self.has_calls() || self.head.has_method(method)
    }

    /// Whether both may have a say on one request. Where that is hard to tell, the answer is yes.
    pub(crate) fn may_overlap(self, other: Self) -> bool {
        let is_above = |upper: Self, lower: Self| {
            let (mut globs, path) = (upper.head.path.globs().iter(), lower.head.path.sample());
            upper.has_calls() && globs.any(|it| it.parent_of(path.as_bytes()).is_some())
        };
        let shares_method = self.has_calls()
            || self.head.methods.is_empty()
            || self.head.methods.iter().any(|it| other.may_guard(it));
        shares_method
            && (self.head.path.may_overlap(&other.head.path)
                || is_above(self, other)
                || is_above(other, self))
    }

    /// Whether `others`, which have its format, let by every body that it does.
    pub(crate) fn is_within(self, others: &[Self]) -> bool {
        let theirs = || others.iter().flat_map(|it| it.calls);
        others.iter().any(|it| it.head.json.include(&self.head.json))
            && self.calls.iter().all(|own| theirs().any(|it| it.includes(own)))
    }

    pub(crate) fn has_calls(self) -> bool {
        matches!(self.format, Some(Format::Mcp | Format::Graphql))
    }
}
