//! One record a line, for a pipe into another shipper.

use std::io::{self, Write};

use super::{Delivery, Outage, Sink};
use crate::format::RenderedEvent;

pub(super) struct Stdout;

impl Sink for Stdout {
    fn deliver(&mut self, batch: &[RenderedEvent]) -> Result<Vec<Delivery>, Outage> {
        let lines: String = batch.iter().flat_map(|event| [&event.text, "\n"]).collect();
        let mut stdout = io::stdout().lock();
        match stdout.write_all(lines.as_bytes()).and_then(|()| stdout.flush()) {
            Ok(()) => Ok(vec![Delivery::Delivered; batch.len()]),
            Err(error) => Err(Outage::permanent(format!("cannot write to stdout: {error}"))),
        }
    }
}
