//! Finding the record that a receiver objects to, by halving what it rejects.

use super::{Fate, Outage, Sink};
use crate::format::Event;

/// A protocol in which one request carries many events.
pub(super) trait Receiver: Send {
    fn send(&mut self, events: &[Event]) -> Result<Answer, Outage>;
}

pub(super) enum Answer {
    /// The fates of the first events, at least one. The receiver did not look at the rest.
    Settled(Vec<Fate>),
    /// The request as a whole is too large, or holds something bad.
    Rejected(String),
}

impl Answer {
    pub(super) fn delivered(count: usize) -> Self {
        Self::Settled(vec![Fate::Delivered; count])
    }
}

pub(super) struct Splitting<R> {
    receiver: R,
    /// Whether the receiver has ever understood a request of ours.
    proven: bool,
}

impl<R: Receiver + 'static> Splitting<R> {
    pub(super) fn boxed(receiver: R) -> Box<dyn Sink> {
        Box::new(Self { receiver, proven: false })
    }
}

impl<R: Receiver> Sink for Splitting<R> {
    fn deliver(&mut self, batch: &[Event]) -> Result<Vec<Fate>, Outage> {
        let mut fates = Vec::with_capacity(batch.len());
        // Where each part that is still to send ends, the nearest last.
        let mut ends = vec![batch.len()];
        while let Some(&end) = ends.last() {
            let part = &batch[fates.len()..end];
            if part.is_empty() {
                ends.pop();
                continue;
            }
            match self.receiver.send(part) {
                Ok(Answer::Settled(settled)) => {
                    self.proven = true;
                    fates.extend(settled);
                }
                Ok(Answer::Rejected(why)) if part.len() == 1 => fates.push(Fate::Refused(why)),
                Ok(Answer::Rejected(_)) => ends.push(fates.len() + part.len() / 2),
                Err(outage) if !fates.contains(&Fate::Delivered) => return Err(outage),
                Err(_) => fates.resize(batch.len(), Fate::Retry),
            }
            if fates.len() == batch.len() {
                break;
            }
        }
        match fates.first() {
            Some(Fate::Refused(why)) if !self.proven && batch.len() >= TOO_MANY_TO_BLAME => {
                Err(Outage::permanent(format!("the receiver rejects every record ({why})")))
            }
            _ => Ok(fates),
        }
    }
}

/// When a receiver has taken nothing and rejects this many, the fault is in the set-up, and
/// turning the whole journal into dead letters would help nobody.
const TOO_MANY_TO_BLAME: usize = 4;
