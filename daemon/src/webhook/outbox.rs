//! What the receiver has yet to be told of each question.
//!
//! The outbox compares each snapshot with what it last saw, so it misses nothing that happened while no
//! daemon ran. Each question has a file, for as long as its sandbox has it or a message about it waits.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use outgate_api::approval::{Question, Status};
use outgate_common::{file, lock};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::versioned;

pub(super) struct Outbox {
    folder: PathBuf,
    /// By the question's id.
    items: HashMap<String, Item>,
    /// The ids of those that the latest snapshot did not have.
    gone: HashSet<String>,
    _lock: Option<File>,
}

/// One question, as it is stored.
#[derive(Serialize, Deserialize)]
struct Item {
    version: u32,
    /// As it was last seen.
    question: Question,
    /// The messages that the receiver has not taken, in their order.
    waiting: Vec<Message>,
}

/// Its content is the question as it is when the message is sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Message {
    pub(super) kind: Kind,
    /// When it happened, or was noticed.
    pub(super) time: Timestamp,
}

/// A question has each at most once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Asked,
    Updated,
    Approved,
    Rejected,
    Withdrawn,
}

impl Outbox {
    /// Blocks until an earlier daemon has left the folder. Without a usable one, it works in memory.
    pub(super) fn open(folder: PathBuf) -> Self {
        let _lock = lock::create_and_lock(&folder, File::lock)
            .inspect_err(|error| warn!(%error, "the webhook's messages will not survive a restart"))
            .ok();
        let paths = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let items = paths.filter_map(|path| load(&path)).map(|it| (it.question.id.clone(), it));
        Self { items: items.collect(), gone: HashSet::new(), folder, _lock }
    }

    /// Takes note of a question of the snapshot. `shown` gives it with its labels. Returns whether that
    /// left a new message.
    pub(super) fn observe(
        &mut self,
        question: &Question,
        shown: impl FnOnce() -> Question,
        now: Timestamp,
    ) -> bool {
        let known = self.items.get(&question.id);
        let is_same = |it: &Item| {
            (it.question.status, &it.question.cause.reason)
                == (question.status, &question.cause.reason)
        };
        if known.is_some_and(is_same) {
            return false;
        }
        let message = |kind| Message { kind, time: now };
        let waiting = match (question.status, known) {
            (Status::Pending, Some(it)) if it.question.status == Status::Pending => {
                [&it.waiting[..], &[message(Kind::Updated)]].concat()
            }
            (Status::Pending, _) => vec![Message { kind: Kind::Asked, time: question.asked }],
            // Nobody is shown a question that has ended, however late.
            (Status::Approved, _) => vec![message(Kind::Approved)],
            (Status::Rejected, _) => vec![message(Kind::Rejected)],
            (Status::Withdrawn, _) => vec![message(Kind::Withdrawn)],
        };
        self.items
            .insert(question.id.clone(), Item { version: VERSION, question: shown(), waiting });
        self.save(&question.id);
        true
    }

    /// Deals with the questions that the snapshot no longer has. Returns the ids of those that this
    /// withdrew, and the number of messages that were given up on.
    pub(super) fn sweep(&mut self, present: &HashSet<&str>, now: Timestamp) -> (Vec<String>, u64) {
        let gone = self.items.keys().filter(|id| !present.contains(id.as_str()));
        let (gone, mut withdrawn) = (Vec::from_iter(gone.cloned()), Vec::new());
        for id in &gone {
            let pending = self.items.get(id).filter(|it| it.question.status == Status::Pending);
            if let Some(Item { question, .. }) = pending {
                let detail = Some("the sandbox has gone".into());
                let question = Question { status: Status::Withdrawn, detail, ..question.clone() };
                self.observe(&question, || question.clone(), now);
                withdrawn.push(id.clone());
            }
        }
        // The latest first, and those that have nothing left to send last.
        let since = |id: &String| Some(self.items.get(id)?.waiting.first()?.time);
        let mut gone = Vec::from_iter(gone.into_iter().map(|id| (since(&id), id)));
        gone.sort_unstable_by(|a, b| b.cmp(a));
        let is_wanted = |time: Timestamp| now.duration_since(time) < LONGEST_WAIT;
        let kept = gone.partition_point(|(since, _)| since.is_some_and(is_wanted)).min(MAX_GONE);
        let mut dropped = 0;
        for (since, id) in gone.split_off(kept) {
            dropped += u64::from(since.is_some());
            self.items.remove(&id);
            self.save(&id);
        }
        self.gone = gone.into_iter().map(|(_, id)| id).collect();
        (withdrawn, dropped)
    }

    /// The ids of the questions that have a message to send.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &String> {
        self.items.iter().filter(|(_, item)| !item.waiting.is_empty()).map(|(id, _)| id)
    }

    /// A question, and its messages that wait.
    pub(super) fn messages(&self, id: &str) -> Option<(&Question, &[Message])> {
        self.items.get(id).map(|item| (&item.question, &item.waiting[..]))
    }

    pub(super) fn mark_delivered(&mut self, id: &str, kind: Kind) {
        if let Some(item) = self.items.get_mut(id) {
            item.waiting.retain(|message| message.kind != kind);
            if item.waiting.is_empty() && self.gone.remove(id) {
                self.items.remove(id);
            }
            self.save(id);
        }
    }

    /// A file is not synced. After a power cut, a message may be sent again.
    fn save(&self, id: &str) {
        let path = self.folder.join(format!("{id}.json"));
        let saved = match self.items.get(id).map(serde_json::to_vec) {
            Some(json) => (json.map_err(io::Error::from))
                .and_then(|json| file::replace(&path, &json, 0o600).map(drop)),
            None => file::if_present(fs::remove_file(&path)).map(drop),
        };
        if let Err(error) = saved {
            warn!(%error, path = %path.display(), "cannot save the state of a webhook message");
        }
    }
}

impl Kind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Asked => "asked",
            Self::Updated => "updated",
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Withdrawn => "withdrawn",
        }
    }
}

/// A later release's file is left alone. A damaged one is removed, and its question is told of again.
fn load(path: &Path) -> Option<Item> {
    let error = match versioned::read(path, VERSION) {
        Ok(item) => return Some(item),
        Err(error) => error,
    };
    warn!(%error, path = %path.display(), "cannot read the state of a webhook message");
    if error.kind() != io::ErrorKind::Unsupported {
        let _ = fs::remove_file(path);
    }
    None
}

const VERSION: u32 = 1;
/// While a receiver is down, sandboxes come and go without end. So many of their questions are kept.
const MAX_GONE: usize = 10_000;
/// And for so long, which covers a weekend.
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(72);

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = include_str!("../../fixtures/webhook-v1.json");
    const ID: &str = "5f0c2a9e";

    fn stored() -> (tempfile::TempDir, Outbox, Question) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(format!("{ID}.json")), FIXTURE).unwrap();
        let outbox = Outbox::open(folder.path().into());
        let question = outbox.messages(ID).unwrap().0.clone();
        (folder, outbox, question)
    }

    fn kinds(outbox: &Outbox) -> Vec<Kind> {
        outbox.messages(ID).unwrap().1.iter().map(|message| message.kind).collect()
    }

    #[test]
    fn a_version_1_file_opens_whole() {
        let (_folder, outbox, _) = stored();
        let fixture: serde_json::Value = serde_json::from_str(FIXTURE).unwrap();
        assert_eq!(serde_json::json!(outbox.items[ID]), fixture);
    }

    #[test]
    fn an_update_follows_its_question_and_an_end_replaces_both() {
        let (folder, mut outbox, mut question) = stored();
        let now = question.asked;
        assert!(!outbox.observe(&question, || question.clone(), now));
        question.cause.reason = Some("for the build".into());
        assert!(outbox.observe(&question, || question.clone(), now));
        assert_eq!(kinds(&outbox), [Kind::Asked, Kind::Updated]);
        question.status = Status::Rejected;
        outbox.observe(&question, || question.clone(), now);
        // The attempt that was under way meanwhile.
        outbox.mark_delivered(ID, Kind::Asked);
        drop(outbox);
        assert_eq!(kinds(&Outbox::open(folder.path().into())), [Kind::Rejected]);
    }

    #[test]
    fn the_file_of_a_question_that_has_gone_is_removed_with_its_last_message() {
        let (folder, mut outbox, question) = stored();
        outbox.sweep(&[].into(), question.asked);
        outbox.mark_delivered(ID, Kind::Withdrawn);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_question_whose_sandbox_has_gone_is_withdrawn_and_at_last_given_up() {
        let (folder, mut outbox, Question { asked: now, .. }) = stored();
        assert_eq!(outbox.sweep(&[ID].into(), now + LONGEST_WAIT), (vec![], 0));
        assert_eq!(outbox.sweep(&[].into(), now), (vec![ID.into()], 0));
        assert_eq!(kinds(&outbox), [Kind::Withdrawn]);
        assert_eq!(outbox.sweep(&[].into(), now + LONGEST_WAIT), (vec![], 1));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
