//! Advice on allowing more: the rule that cures a denial, and what still overrides a grant.
//!
//! Neither is guessed from a reason. Each is found by asking the judge.

mod overrides;
mod remedy;
