//! Offers a batch until the receiver has taken or refused each of its records.

use std::mem;
use std::time::{Duration, Instant};

use outgate_api::backoff;
use tracing::warn;

use super::batch::ExportBatch;
use super::dead_letters::DeadLetter;
use super::sink::{Delivery, Outage};
use super::{ExportError, Exporter, ProgressHandler};

impl Exporter {
    /// Leaves the batch without events, and with a note for each that was refused.
    pub(super) fn deliver(
        &mut self,
        batch: &mut ExportBatch,
        handler: &mut dyn ProgressHandler,
    ) -> Result<(), ExportError> {
        let (mut failures, mut stuck_since) = (0, Instant::now());
        while let Some(first) = batch.events.first() {
            self.progress.oldest = Some(first.time);
            self.report(handler);
            let offered = batch.events.len();
            let Err(outage) = self.offer(batch) else { break };
            if batch.events.len() < offered {
                (failures, stuck_since) = (0, Instant::now());
            }
            self.progress.failures += 1;
            self.report(handler);

            let mut pause = backoff::pause(failures, outage.retry_after);
            failures = failures.saturating_add(1);
            if let Some(patience) = handler.patience() {
                let left = patience.saturating_sub(stuck_since.elapsed());
                if outage.is_permanent || left <= outage.retry_after.unwrap_or_default() {
                    return Err(ExportError::Undelivered(outage.cause));
                }
                pause = pause.min(left);
            }
            let pause_ms = pause.as_millis();
            warn!(exporter = self.name, cause = outage.cause, pause_ms, "cannot deliver yet");
            if !self.wait(pause, handler) {
                return Err(ExportError::Undelivered(outage.cause));
            }
        }
        Ok(())
    }

    /// One attempt. The events that are left in the batch are to be sent again.
    fn offer(&mut self, batch: &mut ExportBatch) -> Result<(), Outage> {
        let mut fates = self.target.sink.deliver(&batch.events)?.into_iter();
        for (event, line) in
            mem::take(&mut batch.events).into_iter().zip(mem::take(&mut batch.lines))
        {
            match fates.next() {
                Some(Delivery::Delivered) => self.progress.delivered += 1,
                Some(Delivery::Refused(reason)) => {
                    batch.notes.push(DeadLetter::line(&line, reason))
                }
                Some(Delivery::Retry) | None => {
                    batch.events.push(event);
                    batch.lines.push(line);
                }
            }
        }
        if batch.events.is_empty() {
            return Ok(());
        }
        Err(Outage::transient(format!("the receiver put off {} records", batch.events.len())))
    }

    /// Keeps the lag fresh meanwhile. Returns false if the handler wants no more waiting.
    fn wait(&mut self, mut left: Duration, handler: &mut dyn ProgressHandler) -> bool {
        while !left.is_zero() {
            let span = left.min(MEASURE_PERIOD);
            if !handler.pause(span) {
                return false;
            }
            left -= span;
            self.report(handler);
        }
        true
    }

    fn report(&mut self, handler: &mut dyn ProgressHandler) {
        // The next survey names a folder that cannot be listed.
        if self.measured.elapsed() >= MEASURE_PERIOD && self.backlog.list().is_ok() {
            self.measure();
        }
        handler.report(&self.progress);
    }
}

/// Measuring the lag looks at every unfinished file, of which there may be thousands.
const MEASURE_PERIOD: Duration = Duration::from_secs(5);
