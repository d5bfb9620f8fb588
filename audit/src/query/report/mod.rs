//! The chosen records as one page that needs nothing else.

mod commands;
mod html;
mod page;
mod timeline;

use self::commands::CommandRuns;
use self::timeline::Timeline;
use super::denials::DenialTally;
use super::filter::Filter;
use super::summary::Summary;
use super::tally::{Counts, Few, Tally};
use crate::reader::{ReadError, Reader};

#[derive(Default)]
struct HtmlReport {
    summary: Summary,
    timeline: Timeline,
    denials: DenialTally,
    /// With the hosts that each was allowed to reach.
    sandboxes: Tally<Few>,
    commands: CommandRuns,
    damaged: u64,
}

/// The page for the records that match.
pub fn html_report(reader: &mut Reader, filter: &Filter) -> Result<String, ReadError> {
    let mut report = HtmlReport::default();
    filter.scan(reader, |line, fields| {
        let counts = Counts::of(fields);
        report.summary.add(line.time, fields);
        report.timeline.add(line.time, counts);
        report.denials.add(line, fields);
        report.commands.add(line.time, fields);
        if !fields.sandbox.is_empty() {
            let hosts = report.sandboxes.add(&fields.sandbox, counts, Few::default);
            hosts.note(if counts.allowed > 0 { fields.destination() } else { "" });
        }
    })?;
    report.damaged = reader.damaged_lines();
    Ok(page::render(&report, &filter.flags()))
}
