//! The latest questions, each with its answer.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::html::{Html, html};
use super::page::{clock, section, table};
use super::person::Person;
use crate::query::fields::Fields;
use crate::query::tally::shown;

#[derive(Default)]
pub(super) struct Approvals {
    latest: VecDeque<Question>,
    /// Whether some were dropped to make room.
    has_earlier: bool,
}

#[derive(Default)]
struct Question {
    id: String,
    sandbox: String,
    rule: String,
    program: String,
    secrets: String,
    /// The sandbox's own text.
    justification: String,
    /// `None` if only its answer is among the records.
    asked: Option<Timestamp>,
    /// `approved`, `rejected` or `withdrawn`.
    end: Option<(&'static str, Timestamp, Person)>,
}

impl Approvals {
    pub(super) fn add(&mut self, time: Timestamp, fields: &Fields<'_>) {
        if fields.event != "approval" {
            return;
        }
        let question = self.row(shown(&fields.question));
        for (cell, text) in [
            (&mut question.sandbox, &fields.sandbox),
            (&mut question.rule, &fields.rule),
            (&mut question.program, &fields.process.exe),
            (&mut question.secrets, &fields.secret),
        ] {
            if !text.is_empty() {
                *cell = shown(text);
            }
        }
        let ended = |how| Some((how, time, Person::of(fields)));
        match &*fields.action {
            "ask" | "update" => {
                question.asked.get_or_insert(time);
                question.justification = shown(&fields.justification);
            }
            "approve" => question.end = ended("approved"),
            "reject" => question.end = ended("rejected"),
            "withdraw" => question.end = ended("withdrawn"),
            _ => {}
        }
    }

    pub(super) fn section(&self) -> Html {
        if self.latest.is_empty() {
            return Html::default();
        }
        let head = html!("<th>Rule asked for<th>Sandbox<th>Asked<th>Answer<th>By, and why");
        let mut note = "The questions that were put to a person, the latest first.".to_owned();
        if self.has_earlier {
            note += " Unanswered ones were the first to be left out, for want of room.";
        }
        section("Approvals", &note, table(head, self.latest.iter().rev().map(Question::row)))
    }

    fn row(&mut self, id: String) -> &mut Question {
        let at = self.latest.iter().rposition(|it| it.id == id).unwrap_or_else(|| {
            if self.latest.len() == MAX_QUESTIONS {
                // A sandbox can ask without end, and must not push out what a person decided.
                let undecided = self.latest.iter().position(|it| !it.is_decided());
                self.latest.remove(undecided.unwrap_or(0));
                self.has_earlier = true;
            }
            self.latest.push_back(Question { id, ..Question::default() });
            self.latest.len() - 1
        });
        &mut self.latest[at]
    }
}

impl Question {
    fn is_decided(&self) -> bool {
        self.end.as_ref().is_some_and(|(how, ..)| *how != "withdrawn")
    }

    fn row(&self) -> Html {
        let notes = [
            ("", &self.id),
            ("Program: ", &self.program),
            ("Secrets in reach: ", &self.secrets),
            ("The sandbox says: ", &self.justification),
        ];
        let notes = notes.into_iter().filter(|(_, text)| !text.is_empty());
        let notes = notes.map(|(label, text)| html!("<small>{}{}</small>", label, text));
        let answer = match &self.end {
            Some((how, time, person)) => {
                html!("<td>{}<small class=t>{}</small><td>{}", how, clock(*time), person.cell())
            }
            None => html!("<td class=faint>none<td>"),
        };
        html!(
            "<tr><th>{}{}<td>{}<td class=t>{}{}\n",
            &self.rule,
            Html::from_iter(notes),
            &self.sandbox,
            self.asked.map(clock).unwrap_or_default(),
            answer,
        )
    }
}

/// More than anyone reads; `--sandbox`, `--host` and `--until` reach the others.
const MAX_QUESTIONS: usize = 200;
