//! A caller's snapshots among the host's. All that is kept of one is in its tag:
//! `e2b1.OWNER.NAME.VERSION.RANDOM`, where the digit is the version of this form.

use outgate_common::random;
use serde::{Deserialize, Serialize};

use super::problem::{Kind, Problem};

/// What a caller knows a snapshot by: `NAME:VERSION`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SnapshotName(String);

impl SnapshotName {
    pub(super) fn parse(text: &str) -> Result<Self, Problem> {
        let (name, version) = text.split_once(':').unwrap_or((text, "default"));
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        };
        if is_word(name) && is_word(version) && name.len() + version.len() <= MAX_BYTES {
            return Ok(Self(format!("{name}:{version}")));
        }
        Err(Kind::Invalid.because(format!(
            "a snapshot's name is NAME or NAME:TAG, with up to {MAX_BYTES} letters, digits, `_` and `-`"
        )))
    }

    /// Returns `None` if the snapshot is not this owner's.
    pub(super) fn of_tag(tag: &str, owner: &str) -> Option<Self> {
        match Vec::from_iter(tag.split('.'))[..] {
            [FORM, own, name, version, _] if own == owner => {
                Some(Self(format!("{name}:{version}")))
            }
            _ => None,
        }
    }

    /// A tag that no snapshot has, so that one of this name stays until it is replaced.
    pub(super) fn new_tag(&self, owner: &str) -> String {
        format!("{FORM}.{owner}.{}.{}", self.0.replace(':', "."), random::id::<4>())
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// The part before the colon.
    pub(super) fn stem(&self) -> &str {
        self.0.split(':').next().unwrap_or_default()
    }
}

const FORM: &str = "e2b1";
/// What is left of the 128 that a tag may have.
const MAX_BYTES: usize = 80;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_of_the_first_form_is_read_by_its_owner_alone() {
        let tag = "e2b1.0f1e2d3c4b5a69788796a5b4c3d2e1f0.built.default.9f3a6c1d";
        let name = SnapshotName::parse("built").ok();
        assert_eq!(SnapshotName::of_tag(tag, "0f1e2d3c4b5a69788796a5b4c3d2e1f0"), name);
        assert_eq!(SnapshotName::of_tag(tag, "0f1e"), None);
    }

    #[test]
    fn the_longest_name_fits_a_tag() {
        let (name, owner) =
            (SnapshotName::parse(&format!("{}:v", "a".repeat(79))).unwrap(), "0".repeat(32));
        let tag = name.new_tag(&owner);
        assert_eq!((tag.len(), SnapshotName::of_tag(&tag, &owner)), (128, Some(name)));
        assert!(
            ["", "a.b", "a:", "../a", "a:b:c"].iter().all(|it| SnapshotName::parse(it).is_err())
        );
    }
}
