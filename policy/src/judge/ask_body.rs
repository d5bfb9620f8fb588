//! The rule that a person is asked for, where an entry of `ask` judges the request's body.
//!
//! It names the calls, and keeps the entry's conditions, so that no value gets into a question.

use super::{Attempt, BodyRules};
use crate::body::{Call, Format, needs_no_rule};
use crate::requests::{
    self, CallEntry, CallPattern, HttpEntry, PathPattern, Readings, Requests, ValueSource,
};

/// The lists for the attempt's request, less the calls that are not `refused`, if any are named.
/// `path` is that request's own, if a rule can spell it.
pub(super) fn narrowed(
    entries: &BodyRules,
    attempt: &Attempt,
    refused: &[Call],
    path: Option<&PathPattern>,
) -> Option<Requests> {
    let (request, mut own) = (attempt.request?, Requests::default());
    let (body, readings) = (request.body?, Readings::of(request)?);
    let (method, sent) = readings.iter().next()?;
    let place = |entry: &HttpEntry| path.unwrap_or(&entry.path).clone();

    let is_met = |it: &&HttpEntry| {
        body.json().is_ok_and(|root| it.json.unmet(root, ValueSource::Body).is_none())
    };
    if let Some(entry) = entries.json_for(method, sent).map(|(_, it)| it).find(is_met) {
        let methods = requests::method(method).map_or(entry.methods.clone(), |it| vec![it]);
        own.http.push(HttpEntry { path: place(entry), methods, json: entry.json.clone() });
    }
    for format in [Format::Mcp, Format::Graphql] {
        let alike =
            Vec::from_iter(entries.calls_for(format, method, sent).into_iter().map(|it| it.1));
        let Some(first) = alike.first() else { continue };
        let is_wanted =
            |call: &Call| !needs_no_rule(call) && (refused.is_empty() || refused.contains(call));
        let calls = body.calls_in(format).ok()?.filter(|(call, _)| is_wanted(call));
        let patterns = calls.map(|(call, arguments)| {
            let mut patterns = alike.iter().flat_map(|it| &it.calls);
            let pattern = patterns.find(|it| it.names(call) && it.unmet(arguments).is_none())?;
            let exact = CallPattern::exactly(call).filter(|it| pattern.name.includes(&it.name));
            Some(CallPattern { name: exact.unwrap_or(pattern.clone()).name, ..pattern.clone() })
        });
        own.calls.push(CallEntry::new(
            format,
            place(&first.head),
            patterns.collect::<Option<_>>()?,
        ));
    }
    own.judges_bodies().then_some(own)
}
