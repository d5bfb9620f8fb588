//! What the rules have against a request's body, as `explain` and `test` show it.

use std::io::{self, Write};

use outgate_common::text::escaped;
use outgate_policy::{Call, Decision};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Objection {
    /// The calls that are refused.
    calls: Vec<Call>,
    /// The rule's pointer at which a value is refused.
    pointer: Option<String>,
    /// Why the body cannot be read.
    detail: Option<String>,
}

impl Objection {
    pub(super) fn of(decision: &Decision) -> Self {
        let objection = decision.objection.as_deref().cloned().unwrap_or_default();
        Self {
            calls: Call::for_record(&objection.calls).0,
            pointer: objection.pointer,
            detail: objection.unreadable.map(|why| why.to_string()),
        }
    }

    pub(super) fn print(&self, out: &mut impl Write) -> io::Result<()> {
        self.calls.iter().try_for_each(|call| writeln!(out, "  call: {call}"))?;
        self.pointer.iter().try_for_each(|it| writeln!(out, "  at:   {}", escaped(it)))?;
        self.detail.iter().try_for_each(|detail| writeln!(out, "  body: {detail}"))
    }
}
