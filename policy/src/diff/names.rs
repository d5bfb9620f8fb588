//! Visits one name for each set of rules that some name matches, building names from the right.

use std::collections::BTreeMap;

use super::Exhausted;
use super::findings::Witness;
use super::labels::{self, LabelGlob};
use super::outbound::{Comparison, LiveRule};
use crate::pattern::{Reach, glob_matches};
use crate::rule::Target;

/// A rule, and the labels of its base that a name has yet to match.
type Pending<'a> = (LiveRule<'a>, &'a str);

/// A rule whose base has matched, and the number of labels in front of that.
type Matched<'a> = (LiveRule<'a>, usize);

impl<'a> Comparison<'a> {
    pub(super) fn compare_names(&mut self, entries: &[LiveRule<'a>]) -> Result<(), Exhausted> {
        let pending = entries.iter().filter_map(|&entry| match &entry.rule.target {
            Target::Host(pattern) => Some((entry, &*pattern.base)),
            Target::Cidr(_) | Target::Peer(_) => None,
        });
        self.visit("", pending.collect(), Vec::new())
    }

    /// Compares `name`, and then the names that end in it.
    fn visit(
        &mut self,
        name: &str,
        mut pending: Vec<Pending<'a>>,
        mut matched: Vec<Matched<'a>>,
    ) -> Result<(), Exhausted> {
        self.budget.spend(1 + pending.len() + matched.len())?;
        let ended = pending.extract_if(.., |(_, rest)| rest.is_empty());
        matched.extend(ended.map(|(entry, _)| (entry, 0)));
        let here = matched.iter().filter(|(entry, extra)| entry.rule.reaches(*extra));
        let here: Vec<_> = here.map(|&(entry, _)| entry).collect();
        if !name.is_empty() && here.iter().any(|entry| entry.changed) {
            self.compare(Witness::Name(name), &here)?;
        }

        // Further labels change nothing once every rule here matches at any depth.
        let settled = |&(entry, extra): &Matched| match &entry.rule.target {
            Target::Host(pattern) if pattern.reach == Reach::ItselfAndBelow => !name.is_empty(),
            _ => extra > 0 && entry.rule.depth.is_none(),
        };
        if pending.is_empty() && matched.iter().all(settled) {
            return Ok(());
        }
        matched.retain_mut(|(entry, extra)| {
            *extra += 1;
            entry.rule.reaches(*extra)
        });
        self.descend(name, pending, &matched)
    }

    /// Puts each kind of label in front of `name`, unless no changed rule could match then.
    fn descend(
        &mut self,
        name: &str,
        pending: Vec<Pending<'a>>,
        matched: &[Matched<'a>],
    ) -> Result<(), Exhausted> {
        let (mut literals, mut globbed) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (entry, rest) in pending {
            let (rest, label) = rest.rsplit_once('.').unwrap_or(("", rest));
            let group = if label.contains('*') { &mut globbed } else { &mut literals };
            group.entry(label).or_default().push((entry, rest));
        }
        let changed = |group: &[Pending]| group.iter().any(|(entry, _)| entry.changed);
        let globs: Vec<LabelGlob> =
            globbed.iter().map(|(&glob, group)| (glob, changed(group))).collect();
        let groups: Vec<_> = globbed.into_values().collect();
        let all = matched.iter().any(|(entry, _)| entry.changed);
        let changed_globs: Vec<_> = globs.iter().filter(|(_, changed)| *changed).collect();
        let longer = |label: &str| [label, if name.is_empty() { "" } else { "." }, name].concat();

        if all || !changed_globs.is_empty() {
            let taken = |label: &str| literals.contains_key(label);
            for (label, class) in labels::classes(&globs, all, taken, &mut self.budget)? {
                let pending: Vec<_> = class.iter().flat_map(|&at| &groups[at]).copied().collect();
                if all || changed(&pending) {
                    self.visit(&longer(&label), pending, matched.to_vec())?;
                }
            }
        }
        for (label, mut pending) in literals {
            let matches = |glob: &LabelGlob| glob_matches(glob.0, label);
            self.budget.spend(changed_globs.len())?;
            if all || changed(&pending) || changed_globs.iter().any(|glob| matches(glob)) {
                self.budget.spend(globs.len())?;
                let by_glob = globs.iter().zip(&groups).filter(|(glob, _)| matches(glob));
                pending.extend(by_glob.flat_map(|(_, group)| group));
                self.visit(&longer(label), pending, matched.to_vec())?;
            }
        }
        Ok(())
    }
}
