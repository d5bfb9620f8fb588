//! Which policies a hash, a name or a file stands for.
//!
//! Records name a policy only by its hash. The record of an attach or an update also lists the
//! sandbox's layers, and so ties a name or a file to a hash.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{self, Path};

use jiff::Timestamp;

use super::fields::Fields;
use crate::reader::{Line, ReadError, Reader};

/// The value of `--policy`, and what the journal has told about it.
pub struct PolicyFilter {
    /// As it was typed.
    pub text: String,
    /// With `sha256:`, if the text can be the start of a hash.
    prefix: Option<String>,
    known: RefCell<Known>,
}

#[derive(Default)]
struct Known {
    /// Every version of the policy, with the other layers and the grants that it had.
    hashes: HashSet<String>,
    /// The ids of the sandboxes that have it.
    sandboxes: HashSet<String>,
    /// The time of the last change that was read.
    read_until: Option<Timestamp>,
}

impl PolicyFilter {
    /// `file_hash` is the hash of the file that `text` names, if there is one. It finds the sandboxes
    /// that were given the file's content and not its path.
    pub fn new(text: String, file_hash: Option<String>) -> Self {
        let (digits, least) = match text.strip_prefix(HASH_PREFIX) {
            Some(digits) => (digits, 1),
            None => (&*text, MIN_DIGITS),
        };
        let is_hash = digits.len() >= least && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        let prefix = is_hash.then(|| format!("{HASH_PREFIX}{}", digits.to_ascii_lowercase()));
        let known = Known { hashes: file_hash.into_iter().collect(), ..Known::default() };
        Self { text, prefix, known: known.into() }
    }

    /// Reads every change of policy first. A sandbox may be older than `--since`, and the record of a
    /// change may follow the first records under the new hash.
    pub(super) fn prepare(&self, journal: &Path) -> Result<(), ReadError> {
        if self.text.starts_with(HASH_PREFIX) {
            return Ok(());
        }
        let (mut reader, started) = (Reader::open(journal, None)?, Timestamp::now());
        while let Some(line) = reader.next_line()? {
            if line.text.contains("\"action\"") {
                self.note(line.time, &Fields::of(line.text));
            }
            // A busy journal has no end. What follows is noted as it is chosen.
            if line.time > started {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn matches(&self, line: Line<'_>, fields: &Fields<'_>) -> bool {
        if self.known.borrow().read_until < Some(line.time) {
            self.note(line.time, fields);
        }
        let known = self.known.borrow();
        // A name such as `cafe` is no hash, if a policy has it.
        match self.prefix.as_ref().filter(|_| known.hashes.is_empty()) {
            Some(prefix) => fields.policy.starts_with(prefix),
            None => known.hashes.contains(&*fields.policy),
        }
    }

    fn note(&self, time: Timestamp, fields: &Fields<'_>) {
        if !matches!(&*fields.event, "sandbox" | "policy") || fields.policy.is_empty() {
            return;
        }
        let known = &mut *self.known.borrow_mut();
        known.read_until = known.read_until.max(Some(time));
        let has_it = known.hashes.contains(&*fields.policy)
            || match &*fields.action {
                "attach" | "update" => fields.detail.split(", ").any(|layer| self.names(layer)),
                _ => known.sandboxes.contains(&*fields.sandbox_id),
            };
        if has_it {
            known.hashes.insert(fields.policy.to_string());
        }
        if has_it && fields.action != "detach" && !fields.sandbox_id.is_empty() {
            known.sandboxes.insert(fields.sandbox_id.to_string());
        } else {
            known.sandboxes.remove(&*fields.sandbox_id);
        }
    }

    /// A layer is a name in the policy folder, or an absolute path.
    fn names(&self, layer: &str) -> bool {
        if layer.starts_with('/') && self.text.contains('/') {
            return path::absolute(&self.text).is_ok_and(|path| path == Path::new(layer));
        }
        !layer.starts_with("--") && !layer.is_empty() && name_of(layer) == name_of(&self.text)
    }
}

/// The name that a file would have in the policy folder.
fn name_of(path: &str) -> &str {
    let file = path.rsplit('/').next().unwrap_or(path);
    [".yaml", ".yml", ".json"].into_iter().find_map(|end| file.strip_suffix(end)).unwrap_or(file)
}

const HASH_PREFIX: &str = "sha256:";

/// With fewer, a misspelt name such as `db` would often be the start of some hash.
const MIN_DIGITS: usize = 4;
