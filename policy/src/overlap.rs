//! Whether a policy's allows speak of any name of a pattern, or any address of a range.

use ipnet::IpNet;

use crate::pattern::{NamePattern, Pattern, Reach, glob_matches};
use crate::policy::Policy;
use crate::rule::{Rule, Target};

impl Policy {
    /// Whether an allow matches some name that `names` does, whatever its ports and its expiry.
    pub fn mentions_names(&self, NamePattern(names): &NamePattern) -> bool {
        self.every_allow().any(|rule| match &rule.target {
            Target::Host(own) => share_a_name(rule, own, names),
            Target::Peer(peer) => globs_overlap(peer.as_str(), &names.to_string()),
            Target::Cidr(_) => false,
        })
    }

    /// Whether an allow's range, or one under its `private`, has an address of `range`.
    pub fn mentions_addresses(&self, range: IpNet) -> bool {
        let overlaps = |net: &IpNet| net.contains(&range) || range.contains(net);
        self.every_allow().any(|rule| match &rule.target {
            Target::Cidr(net) => overlaps(net),
            Target::Host(_) | Target::Peer(_) => rule.private.iter().any(overlaps),
        })
    }
}

fn share_a_name(rule: &Rule, own: &Pattern, other: &Pattern) -> bool {
    let [ours, theirs] = [own, other].map(|pattern| pattern.base.rsplit_terminator('.'));
    let (our_labels, their_labels) = (ours.clone().count(), theirs.clone().count());
    let both_reach = |labels: usize| {
        rule.reaches(labels - our_labels)
            && match other.reach {
                Reach::Itself => labels == their_labels,
                Reach::Below => labels > their_labels,
                Reach::ItselfAndBelow => true,
            }
    };
    // If they share any name, they share one with at most a label more than the longer base.
    let fewest = our_labels.max(their_labels);
    (both_reach(fewest) || both_reach(fewest + 1))
        && ours.zip(theirs).all(|(ours, theirs)| globs_overlap(ours, theirs))
}

/// Whether some text matches both. Between the first `*` and the last, each can take in the other.
fn globs_overlap(a: &str, b: &str) -> bool {
    let ends = |glob| Some((str::split_once(glob, '*')?.0, str::rsplit_once(glob, '*')?.1));
    match (ends(a), ends(b)) {
        (Some((a_start, a_end)), Some((b_start, b_end))) => {
            (a_start.starts_with(b_start) || b_start.starts_with(a_start))
                && (a_end.ends_with(b_end) || b_end.ends_with(a_end))
        }
        (_, None) => glob_matches(a, b),
        (None, Some(_)) => glob_matches(b, a),
    }
}
