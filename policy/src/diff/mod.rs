//! What one policy allows or asks about and another does not, by meaning.
//!
//! Names and addresses fall into classes whose members match the same rules. One member of each
//! class that a changed rule touches is judged under both policies, so the answer is exact. Where
//! the classes are too many to visit, the changed rules are reported as undecided.

mod addresses;
mod bodies;
mod change;
mod findings;
mod labels;
mod names;
mod outbound;
mod peers;
mod probe;
mod requests;
mod settings;
mod sides;

use jiff::Timestamp;

pub use self::change::{Access, Change, Example, Route};
use self::outbound::Comparison;
use self::sides::Side;
use crate::guard::Guard;
use crate::policy::Policy;

/// The difference between two policies, from some moment on.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Diff {
    /// What only the new policy allows, what it asks about and the old one denies, and whatever could not be decided.
    pub wider: Vec<Change>,
    /// The same for the old policy.
    pub narrower: Vec<Change>,
}

impl Diff {
    /// Compares the policies at `now` and at every later time.
    pub fn between(old: &Policy, new: &Policy, guard: &Guard, now: Timestamp) -> Self {
        // One member stands for its class, so `only` must not keep that one out. It is compared apart.
        let rules = [old, new].map(Policy::without_only);
        let sides = rules.each_ref().map(|policy| Side::new(policy));
        let gains = |[strict, loose]: [&Policy; 2], from: &Side, to: &Side| {
            let mut changes = settings::gains(strict, loose);
            changes.extend(Comparison::gains(from, to, guard, now));
            changes.extend(peers::gains(from, to, now));
            changes
        };
        let mut wider = gains([old, new], &sides[0], &sides[1]);
        let mut narrower = gains([new, old], &sides[1], &sides[0]);
        wider.extend(settings::raised_defaults(old, new));
        narrower.retain(|change| !settings::is_raised_default(change));
        Self { wider, narrower }
    }
}

/// The steps that a comparison may still take.
struct StepBudget(usize);

/// The budget is spent.
struct Exhausted;

impl StepBudget {
    fn spend(&mut self, steps: usize) -> Result<(), Exhausted> {
        self.0 = self.0.saturating_sub(steps);
        if self.0 == 0 { Err(Exhausted) } else { Ok(()) }
    }
}
