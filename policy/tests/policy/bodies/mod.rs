//! `json`, `mcp` and `graphql` rules, and the ways round such rules that others have had reported.

mod asking;
mod graphql;
mod json;
mod mcp;
mod reader;

use outgate_policy::{Attempt, Body, Decision, Message, Protocol, Request};

use crate::{Case, host, words};

/// A request to `a.test:443`.
#[derive(Clone, Copy)]
pub(crate) struct Sent<'a> {
    /// `METHOD TARGET`.
    pub(crate) line: &'a str,
    pub(crate) headers: &'a [(&'a str, &'a str)],
    pub(crate) body: &'a [u8],
}

pub(crate) fn sent<'a>(line: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Sent<'a> {
    Sent { line, headers: &[("content-type", "application/json")], body: body.as_ref() }
}

impl Case {
    /// Reads the body as the gateway does, and shows `look` the attempt.
    pub(crate) fn attempt<T>(&self, sent: Sent, look: impl FnOnce(&Attempt) -> T) -> T {
        let (method, target) = sent.line.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        let (name, head) = (host("a.test"), Request { method, path, query, ..Request::default() });
        let formats = self.judge().formats(&name, 443, &head);
        let headers =
            Vec::from_iter(sent.headers.iter().map(|&(name, it)| (name.into(), it.into())));
        let message =
            Message { method, query, headers: &headers, bytes: sent.body, is_compressed: false };
        let body = (!formats.is_empty()).then(|| Body::read(&message, &formats));
        let request = Some(&Request { body: body.as_ref(), ..head });
        look(&Attempt {
            name: Some(&name),
            connection: Some((443, Protocol::Tls)),
            request,
            ..Attempt::default()
        })
    }

    pub(crate) fn decide(&self, sent: Sent) -> Result<Decision, Decision> {
        self.attempt(sent, |it| {
            let decided =
                self.judge().request(it.name.unwrap(), 443, Protocol::Tls, it.request.unwrap());
            decided.map(|it| it.decision)
        })
    }

    /// The verdict, with the calls, the pointer or the cause that is objected to.
    fn verdict(&self, sent: Sent) -> String {
        let outcome = self.decide(sent);
        let objection = outcome.clone().unwrap_or_else(|it| it).objection.unwrap_or_default();
        let calls = objection.calls.iter().map(ToString::to_string);
        let cause = objection.unreadable.as_ref().map(ToString::to_string);
        let parts = [words(outcome)].into_iter().chain(calls).chain(objection.pointer.clone());
        Vec::from_iter(parts.chain(cause)).join(" ")
    }

    /// Each body is posted to `path`, and its verdict starts as given.
    #[track_caller]
    fn assert_bodies(&self, path: &str, cases: &[(&str, &str)]) {
        for (body, expected) in cases {
            let verdict = self.verdict(sent(&format!("POST {path}"), body));
            assert!(verdict.starts_with(expected), "{body}\n   got {verdict}\nwanted {expected}");
        }
    }
}

fn with_rule(lists: &str) -> Case {
    Case::new(&format!("allow: {{host: a.test, {lists}}}"))
}

const ALLOW: &str = "allow";
const UNREADABLE: &str = "deny unreadable-body";
