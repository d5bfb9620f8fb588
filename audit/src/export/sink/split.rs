//! Finding the record that a receiver objects to, by halving what it rejects.

use super::{Delivery, Outage, Sink};
use crate::format::RenderedEvent;

/// A protocol in which one request carries many events.
pub(super) trait BatchProtocol: Send {
    fn send(&mut self, events: &[RenderedEvent]) -> Result<BatchResult, Outage>;
}

pub(super) enum BatchResult {
    /// The fates of the first events, at least one. The receiver did not look at the rest.
    Settled(Vec<Delivery>),
    /// The request as a whole is too large, or holds something bad.
    Rejected(String),
}

impl BatchResult {
    pub(super) fn delivered(count: usize) -> Self {
        Self::Settled(vec![Delivery::Delivered; count])
    }
}

pub(super) struct Splitting<R> {
    receiver: R,
    /// Whether the receiver has ever understood a request of ours.
    proven: bool,
}

impl<R: BatchProtocol + 'static> Splitting<R> {
    pub(super) fn boxed(receiver: R) -> Box<dyn Sink> {
        Box::new(Self { receiver, proven: false })
    }
}

impl<R: BatchProtocol> Sink for Splitting<R> {
    fn deliver(&mut self, batch: &[RenderedEvent]) -> Result<Vec<Delivery>, Outage> {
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
                Ok(BatchResult::Settled(settled)) => {
                    self.proven = true;
                    fates.extend(settled);
                }
                Ok(BatchResult::Rejected(why)) if part.len() == 1 => {
                    fates.push(Delivery::Refused(why))
                }
                Ok(BatchResult::Rejected(_)) => ends.push(fates.len() + part.len() / 2),
                Err(outage) if !fates.contains(&Delivery::Delivered) => return Err(outage),
                Err(_) => fates.resize(batch.len(), Delivery::Retry),
            }
            if fates.len() == batch.len() {
                break;
            }
        }
        match fates.first() {
            Some(Delivery::Refused(why)) if !self.proven && batch.len() >= TOO_MANY_TO_BLAME => {
                Err(Outage::permanent(format!("the receiver rejects every record ({why})")))
            }
            _ => Ok(fates),
        }
    }
}

/// When a receiver has taken nothing and rejects this many, the fault is in the set-up, and
/// turning the whole journal into dead letters would help nobody.
const TOO_MANY_TO_BLAME: usize = 4;
