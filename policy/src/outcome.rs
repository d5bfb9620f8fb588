//! What the policy tools say of an attempt. Beside the verdicts, it may wait for a person.

use std::fmt;

use serde::Serialize;

use crate::decision::Decision;
use crate::verdict::{Reason, Verdict};

/// A [`Verdict`], or a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It passes.
    Allow,
    /// It passes once a person has approved it.
    Ask,
    /// It is denied.
    Deny,
    /// Only audit mode lets it pass.
    WouldDeny,
}

impl Outcome {
    /// A denial for want of an answer, or by one, is a question's.
    pub fn new(verdict: Verdict, reason: Option<Reason>) -> Self {
        use Reason::{Ask, QuestionLimit, Rejected, Unanswered};
        match (verdict, reason) {
            (Verdict::Deny, Some(Ask | Unanswered | Rejected | QuestionLimit)) => Self::Ask,
            (Verdict::Deny, _) => Self::Deny,
            (Verdict::Allow, _) => Self::Allow,
            (Verdict::WouldDeny, _) => Self::WouldDeny,
        }
    }

    /// Whether it gets out with nobody being asked.
    pub fn passes(self) -> bool {
        matches!(self, Self::Allow | Self::WouldDeny)
    }
}

impl From<&Decision> for Outcome {
    fn from(decision: &Decision) -> Self {
        Self::new(decision.verdict, Some(decision.reason))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allow => Verdict::Allow.as_str(),
            Self::Ask => Reason::Ask.as_str(),
            Self::Deny => Verdict::Deny.as_str(),
            Self::WouldDeny => Verdict::WouldDeny.as_str(),
        })
    }
}
