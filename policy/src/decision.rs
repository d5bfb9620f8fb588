//! A verdict with its reason and its rule.

use std::sync::Arc;

use crate::body::{Call, Unreadable};
use crate::rule::Rule;
use crate::verdict::{Reason, Verdict};

/// A decision, as the journal records it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// What happens.
    pub verdict: Verdict,
    /// Why.
    pub reason: Reason,
    /// The deciding rule's `id`, or else its normal spelling.
    pub rule: Option<Arc<str>>,
    /// The id of the grant that allows it, if that rule is one.
    pub grant: Option<Arc<str>>,
    /// What a rule has against the request's body.
    pub objection: Option<Arc<Objection>>,
}

/// What is wrong with a body. It holds none of its values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Objection {
    /// The calls that are not allowed.
    pub calls: Vec<Call>,
    /// The rule's pointer at which a value is not allowed, or is missing.
    pub pointer: Option<String>,
    /// Why it could not be judged.
    pub unreadable: Option<Unreadable>,
}

impl Decision {
    pub(crate) fn allow(rule: &Rule) -> Self {
        let (rule, grant) = (rule.label.clone(), rule.grant.clone());
        Self { verdict: Verdict::Allow, reason: Reason::Rule, rule, grant, objection: None }
    }

    pub(crate) fn deny(reason: Reason, rule: Option<&Rule>) -> Self {
        let rule = rule.and_then(|rule| rule.label.clone());
        Self { verdict: Verdict::Deny, reason, rule, grant: None, objection: None }
    }

    pub(crate) fn with(self, objection: Objection) -> Self {
        Self { objection: Some(Arc::new(objection)), ..self }
    }
}

/// A denial that no rule is behind.
impl From<Reason> for Decision {
    fn from(reason: Reason) -> Self {
        Self::deny(reason, None)
    }
}
