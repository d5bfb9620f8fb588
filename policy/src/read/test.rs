//! One entry of `tests`.

use std::net::IpAddr;
use std::sync::Arc;

use super::fields::{MapEntries, TEST};
use super::values;
use crate::destination::{Destination, Place};
use crate::errors::{Flaw, Reporter};
use crate::requests::{self, GitEntry};
use crate::verdict::{Protocol, Verdict};
use crate::yaml::Node;

/// An entry of a file's `tests`.
#[derive(Clone, Debug)]
pub struct Test {
    /// Its first line, counted from 1.
    pub line: usize,
    /// Allow or deny.
    pub expected: Verdict,
    /// What it asks about.
    pub destination: Destination,
    /// The address that the name is supposed to have.
    pub resolves_to: Option<IpAddr>,
    /// The author's `reason`.
    pub reason: Option<Arc<str>>,
}

/// The test, or `None` once something has been reported.
pub(super) fn read(node: &Node, report: &mut Reporter) -> Option<Test> {
    let fields = MapEntries::of(node, &TEST, report);
    let parse =
        |text: &str| text.parse::<Destination>().map_err(|error| Flaw::new(error.to_string()));
    let allow = fields.value("allow", report, parse).map(|to| (Verdict::Allow, to));
    let deny = fields.value("deny", report, parse).map(|to| (Verdict::Deny, to));
    let protocol = fields.value("protocol", report, |text| {
        values::word("protocol", Protocol::ALL, Protocol::as_str, text)
    });
    let resolves_to =
        fields.value("resolves_to", report, |text| match allow.as_ref().or(deny.as_ref()) {
            Some((_, Destination { place: Place::Address(_), .. })) => {
                Err(Flaw::new("`resolves_to` is for a name, and this test is of an address"))
            }
            Some((_, Destination { place: Place::Peer(_), .. })) => {
                Err(Flaw::new("`resolves_to` is for a host, and this test is of a peer"))
            }
            _ => text.parse().map_err(|_| Flaw::new(format!("`{text}` is not an address"))),
        });
    let method = fields.value("method", report, requests::method);
    let push = fields.value("push", report, |text| match method {
        Some(_) => Err(Flaw::new("a test has `method` or `push`, not both")),
        None => GitEntry::reference(text).map(|_| text.to_owned()),
    });
    let reason = fields.value("reason", report, values::reason);
    if fields.pair("allow").is_some() == fields.pair("deny").is_some() && !fields.flawed {
        let flaw = Flaw::new("a test has one `allow` or one `deny`");
        report.add(node.span.clone(), flaw.help("start each test with a dash"));
    }
    let (expected, destination) = allow.or(deny)?;
    let destination =
        Destination { protocol: protocol.or(destination.protocol), method, push, ..destination };
    Some(Test { line: node.line, expected, destination, resolves_to, reason })
}
