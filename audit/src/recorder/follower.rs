//! Live copies of the journal. A follower may lag or be cut off; the journal never waits for one.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use outgate_api::record::{Action, Entry, Event, Verdict};
use outgate_api::recorder::Topics;
use tokio::net::UnixStream;
use tokio::sync::Notify;

/// A follower further behind than this, some 10,000 records, is closed.
const MAX_LAG_BYTES: usize = 4 << 20;

/// What followers choose a record by.
pub(super) struct Topic {
    sandbox_id: Option<Arc<str>>,
    concerns_denials: bool,
    is_approval: bool,
    is_detach: bool,
}

impl Topic {
    pub(super) fn of(entry: Entry) -> Self {
        Self {
            concerns_denials: matches!(entry.verdict, Some(Verdict::Deny | Verdict::WouldDeny))
                || matches!(entry.event, Event::Gap | Event::Sandbox)
                || matches!(entry.action, Some(Action::Unfilled | Action::Withhold)),
            is_approval: entry.event == Event::Approval,
            is_detach: entry.event == Event::Sandbox && entry.action == Some(Action::Detach),
            sandbox_id: entry.sandbox_id,
        }
    }
}

#[derive(Default)]
pub(super) struct Followers {
    of_all: Vec<Weak<LineQueue>>,
    of_one: HashMap<String, Vec<Weak<LineQueue>>>,
}

impl Followers {
    /// The follower lasts as long as the feed that is returned.
    pub(super) fn add(&mut self, sandbox_id: Option<String>, topics: Topics) -> Rc<LineQueue> {
        let feed = Rc::new(LineQueue { topics, ..LineQueue::default() });
        let feeds = match sandbox_id {
            Some(id) => self.of_one.entry(id).or_default(),
            None => &mut self.of_all,
        };
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(Rc::downgrade(&feed));
        feed
    }

    pub(super) fn publish(&mut self, topic: &Topic, line: &[u8]) {
        let offer =
            |feed: &Weak<LineQueue>| feed.upgrade().is_some_and(|feed| feed.offer(topic, line));
        self.of_all.retain(offer);
        if let Some(id) = topic.sandbox_id.as_deref()
            && let Some(feeds) = self.of_one.get_mut(id)
        {
            feeds.retain(offer);
            if topic.is_detach || feeds.is_empty() {
                end(feeds);
                self.of_one.remove(id);
            }
        }
    }

    pub(super) fn end_all(&mut self) {
        self.of_one.values().chain([&self.of_all]).for_each(|feeds| end(feeds));
    }
}

fn end(feeds: &[Weak<LineQueue>]) {
    feeds.iter().filter_map(Weak::upgrade).for_each(|feed| feed.end());
}

/// The lines on their way to one follower.
#[derive(Default)]
pub(super) struct LineQueue {
    topics: Topics,
    unsent: RefCell<VecDeque<u8>>,
    ended: Cell<bool>,
    changed: Notify,
}

impl LineQueue {
    /// Returns whether the feed goes on.
    fn offer(&self, topic: &Topic, line: &[u8]) -> bool {
        let Topics { denials, approvals } = self.topics;
        let is_wanted = (denials && topic.concerns_denials) || (approvals && topic.is_approval);
        if (denials || approvals) && !is_wanted {
            return true;
        }
        let mut unsent = self.unsent.borrow_mut();
        if unsent.len() > MAX_LAG_BYTES {
            unsent.clear();
            self.end();
            return false;
        }
        if unsent.is_empty() {
            self.changed.notify_one();
        }
        unsent.extend(line);
        true
    }

    /// The follower is closed once it has what is queued.
    fn end(&self) {
        self.ended.set(true);
        self.changed.notify_one();
    }
}

pub(super) async fn serve(descriptor: OwnedFd, feed: Rc<LineQueue>) {
    if let Err(error) = deliver(descriptor, &feed).await {
        tracing::debug!(%error, "lost a follower");
    }
}

async fn deliver(descriptor: OwnedFd, feed: &LineQueue) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    let sink = UnixStream::from_std(descriptor.into())?;
    loop {
        let has_lines = !feed.unsent.borrow().is_empty();
        if feed.ended.get() && !has_lines {
            return Ok(());
        }
        tokio::select! {
            () = feed.changed.notified() => {}
            // A follower says nothing, so it has left. One of a silent sandbox would be kept for ever.
            _ = sink.readable() => match sink.try_read(&mut [0]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(_) | Err(_) => return Ok(()),
            },
            ready = sink.writable(), if has_lines => {
                ready?;
                let mut unsent = feed.unsent.borrow_mut();
                match sink.try_write(unsent.as_slices().0) {
                    Ok(bytes) => drop(unsent.drain(..bytes)),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
}
