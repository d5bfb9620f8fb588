//! The latest grants: who gave each and why, what it allowed, and how it ended.

use std::collections::VecDeque;

use jiff::Timestamp;
use outgate_common::text::grouped;

use super::html::{Html, html};
use super::page::{clock, section, table};
use super::person::Person;
use crate::query::fields::Fields;
use crate::query::tally::{Counts, shown};

#[derive(Default)]
pub(super) struct Grants {
    latest: VecDeque<Grant>,
    /// Whether some were dropped to make room.
    has_earlier: bool,
}

#[derive(Default)]
struct Grant {
    id: String,
    sandbox_id: String,
    sandbox: String,
    rule: String,
    /// `None` if only its traffic or its end is among the records.
    given: Option<(Timestamp, Person)>,
    expires: Option<Timestamp>,
    /// `revoked` or `expired`.
    ended: Option<(&'static str, Timestamp, Person)>,
    counts: Counts,
}

impl Grants {
    pub(super) fn add(&mut self, time: Timestamp, fields: &Fields<'_>, counts: Counts) {
        if fields.grant.is_empty() || fields.event == "approval" {
            return;
        }
        let grant = self.row(fields);
        grant.counts.add(counts);
        grant.expires = fields.expires.or(grant.expires);
        if grant.rule.is_empty() || fields.event == "policy" {
            grant.rule = shown(&fields.rule);
        }
        match &*fields.action {
            "grant" => (grant.given, grant.ended) = (Some((time, Person::of(fields))), None),
            "revoke" => grant.ended = Some(("revoked", time, Person::of(fields))),
            "expire" => grant.ended = Some(("expired", time, Person::default())),
            _ => {}
        }
    }

    pub(super) fn section(&self) -> Html {
        if self.latest.is_empty() {
            return Html::default();
        }
        let head = html!(
            "<th>Rule<th>Sandbox<th>Granted by, and why<th>Granted<th>Ends<th class=n>Allowed"
        );
        let mut note = "Rules that were added for a while, the latest first.".to_owned();
        if self.has_earlier {
            note += " Earlier ones are left out.";
        }
        section("Grants", &note, table(head, self.latest.iter().rev().map(Grant::row)))
    }

    fn row(&mut self, fields: &Fields<'_>) -> &mut Grant {
        let (id, sandbox_id) = (shown(&fields.grant), shown(&fields.sandbox_id));
        let known = self.latest.iter().rposition(|it| it.id == id && it.sandbox_id == sandbox_id);
        let at = known.unwrap_or_else(|| {
            if self.latest.len() == MAX_GRANTS {
                self.latest.pop_front();
                self.has_earlier = true;
            }
            let sandbox = shown(&fields.sandbox);
            self.latest.push_back(Grant { id, sandbox_id, sandbox, ..Grant::default() });
            self.latest.len() - 1
        });
        &mut self.latest[at]
    }
}

impl Grant {
    fn row(&self) -> Html {
        let (person, given) = match &self.given {
            Some((time, person)) => (person.cell(), clock(*time)),
            None => (html!(r#"<span class="faint">not among these records</span>"#), String::new()),
        };
        let end = match &self.ended {
            Some((how, time, person)) => {
                html!("<span class=t>{} {}</span> {}", how, clock(*time), person.cell())
            }
            None => html!("<span class=t>{}</span>", self.expires.map(clock).unwrap_or_default()),
        };
        html!(
            "<tr><th>{}<small>{}</small><td>{}<td>{}<td class=t>{}<td>{}<td class=n>{}\n",
            &self.rule,
            &self.id,
            &self.sandbox,
            person,
            given,
            end,
            grouped(self.counts.allowed),
        )
    }
}

/// More than anyone reads; `--sandbox`, `--host` and `--until` reach the others.
const MAX_GRANTS: usize = 200;
