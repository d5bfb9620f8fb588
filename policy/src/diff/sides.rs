//! The two policies of a comparison, and what their `ask` entries make of a gain.
//!
//! An attempt is denied, asked about or allowed. So the search runs twice. Between the policies as they
//! are, it finds what is newly allowed. Between them with their `ask` entries as allows, it finds what
//! is newly asked about.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::outcome::Outcome;
use crate::policy::Policy;
use crate::rule::Rule;

/// One policy of a comparison.
pub(super) struct Side<'a> {
    pub(super) own: &'a Policy,
    /// The same once every question is approved.
    pub(super) approved: Cow<'a, Policy>,
    asks: BTreeSet<&'a Rule>,
}

/// Which form of the policies is searched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    Allowed,
    Asked,
}

/// What the stricter policy does with an attempt, and what the looser one does.
pub(super) type Step = (Outcome, Outcome);

pub(super) const DENY_TO_ALLOW: Step = (Outcome::Deny, Outcome::Allow);
pub(super) const DENY_TO_ASK: Step = (Outcome::Deny, Outcome::Ask);
pub(super) const ASK_TO_ALLOW: Step = (Outcome::Ask, Outcome::Allow);

impl<'a> Side<'a> {
    pub(super) fn new(own: &'a Policy) -> Self {
        let approved = match own.asks_anything() {
            true => Cow::Owned(own.with_asks_allowed()),
            false => Cow::Borrowed(own),
        };
        Self { own, approved, asks: own.every_ask().collect() }
    }

    pub(super) fn policy(&self, search: Search) -> &Policy {
        match search {
            Search::Allowed => self.own,
            Search::Asked => &self.approved,
        }
    }

    /// Whether `rule` stands under `ask`.
    pub(super) fn asks_with(&self, rule: &Rule) -> bool {
        self.asks.contains(rule)
    }

    /// The outcome of an attempt, given a way to tell whether a policy lets it pass.
    pub(super) fn outcome(&self, passes: impl Fn(&Policy) -> bool) -> Outcome {
        if passes(self.own) {
            Outcome::Allow
        } else if !self.asks.is_empty() && passes(&self.approved) {
            Outcome::Ask
        } else {
            Outcome::Deny
        }
    }
}
