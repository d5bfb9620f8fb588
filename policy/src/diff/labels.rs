//! One label for each combination of globs that some label matches.

use std::collections::{BTreeSet, HashSet, VecDeque};

use super::{Exhausted, StepBudget};
use crate::pattern::glob_matches;

/// A label's pattern, and whether the labels that match it are of interest.
pub(super) type LabelGlob<'a> = (&'a str, bool);

/// A label, and the indices of the globs that it matches.
type LabelClass = (String, Vec<usize>);

/// The classes of the labels that are not `taken`. Unless `all` is set, those without a glob of
/// interest may be left out.
pub(super) fn classes(
    globs: &[LabelGlob],
    all: bool,
    taken: impl Fn(&str) -> bool,
    budget: &mut StepBudget,
) -> Result<Vec<LabelClass>, Exhausted> {
    // A taken label that turns up becomes a pattern too, which parts it from the rest of its class.
    let mut avoided = Vec::<String>::new();
    loop {
        let literals = avoided.iter().map(|label| (label.as_str(), false));
        let patterns: Vec<_> = globs.iter().copied().chain(literals).collect();
        let mut found = search(&patterns, all, budget)?;
        found.retain(|(_, matched)| matched.iter().all(|&at| at < globs.len()));
        let known = avoided.len();
        avoided.extend(found.iter().map(|(label, _)| label).filter(|label| taken(label)).cloned());
        if avoided.len() > known {
            continue;
        }
        // The shortest label for `cache-*` is `cache-`, which reads like a mistake.
        for (label, matched) in found.iter_mut().take(MAX_TIDIED) {
            let pad = |needed| if needed { "x" } else { "" };
            let tidy = [pad(label.starts_with('-')), label, pad(label.ends_with('-'))].concat();
            let matches = (0..globs.len()).filter(|&at| glob_matches(globs[at].0, &tidy));
            if tidy != *label && !taken(&tidy) && matches.eq(matched.iter().copied()) {
                *label = tidy;
            }
        }
        return Ok(found);
    }
}

/// Runs all the globs at once over every label, shortest first. A state is the set of places that
/// the globs have got to, so the search ends when no new one turns up.
fn search(
    globs: &[LabelGlob],
    all: bool,
    budget: &mut StepBudget,
) -> Result<Vec<LabelClass>, Exhausted> {
    let next = |(glob, at): (usize, usize)| globs[glob].0.as_bytes().get(at).copied();
    // A star may match nothing. Two never stand together.
    let enter = |place: (usize, usize)| {
        [Some(place), (next(place) == Some(b'*')).then_some((place.0, place.1 + 1))]
    };
    let start: Vec<_> = (0..globs.len()).flat_map(|glob| enter((glob, 0))).flatten().collect();
    let mut queue = VecDeque::from([(String::new(), start)]);
    let (mut states, mut combinations, mut found) = (HashSet::new(), HashSet::new(), Vec::new());
    while let Some((label, places)) = queue.pop_front() {
        let expected: BTreeSet<_> = places.iter().filter_map(|&place| next(place)).collect();
        let other = ALPHABET.iter().find(|byte| !expected.contains(byte));
        for &byte in other.into_iter().chain(&expected).filter(|&&byte| byte != b'*') {
            budget.spend(STATE_COST + places.len())?;
            let step = |&place: &(usize, usize)| match next(place)? {
                b'*' => Some(enter(place)),
                wanted => (wanted == byte).then(|| enter((place.0, place.1 + 1))),
            };
            let mut state: Vec<_> = places.iter().filter_map(step).flatten().flatten().collect();
            state.sort_unstable();
            state.dedup();
            if !(all || state.iter().any(|&(glob, _)| globs[glob].1))
                || !states.insert(state.clone())
            {
                continue;
            }
            let label = format!("{label}{}", char::from(byte));
            let ended = state.iter().filter(|&&place| next(place).is_none());
            let matched: Vec<_> = ended.map(|&(glob, _)| glob).collect();
            if combinations.insert(matched.clone()) {
                found.push((label.clone(), matched));
            }
            queue.push_back((label, state));
        }
    }
    Ok(found)
}

/// Every byte of a label, in the order that examples prefer.
const ALPHABET: &[u8] = b"xyzabcdefghijklmnopqrstuvw0123456789-_";
/// What keeping a state costs beside its places, in steps.
const STATE_COST: usize = 8;
/// Tidying a label costs a pass over the globs, and nobody reads more examples than this.
const MAX_TIDIED: usize = 100;
