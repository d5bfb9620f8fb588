//! The chosen records as one page that needs nothing else.

mod approvals;
mod commands;
mod gaps;
mod grants;
mod html;
mod page;
mod person;
mod timeline;

use self::approvals::Approvals;
use self::commands::CommandRuns;
use self::gaps::Gaps;
use self::grants::Grants;
use self::timeline::Timeline;
use super::counter::Counter;
use super::denials::DenialTally;
use super::filter::Filter;
use super::summary::Summary;
use super::tally::{Few, Tally};
use crate::reader::{ReadError, Reader};

#[derive(Default)]
struct HtmlReport {
    summary: Summary,
    timeline: Timeline,
    denials: DenialTally,
    /// With the hosts that each was allowed to reach.
    sandboxes: Tally<Few>,
    grants: Grants,
    approvals: Approvals,
    commands: CommandRuns,
    gaps: Gaps,
    damaged: u64,
}

/// The page for the records that match.
pub fn html_report(reader: &mut Reader, filter: &Filter) -> Result<String, ReadError> {
    let (mut report, mut counter) = (HtmlReport::default(), Counter::default());
    filter.scan(reader, |line, fields| {
        report.summary.note(line.time, fields);
        report.commands.add(fields.happened(line.time), fields);
        report.gaps.add(line.time, fields);
        report.approvals.add(fields.happened(line.time), fields);
        counter.count(line, fields, |line, fields, counts| {
            report.summary.add(fields, counts);
            report.timeline.add(fields.happened(line.time), counts);
            report.denials.add(line, fields, counts);
            report.grants.add(fields.happened(line.time), fields, counts);
            if !fields.sandbox.is_empty() {
                let hosts = report.sandboxes.add(&fields.sandbox, counts, Few::default);
                let has_reached = counts.allowed > 0 || fields.event == "progress";
                hosts.note(if has_reached { fields.destination() } else { "" });
            }
        });
    })?;
    report.damaged = reader.damaged_lines();
    Ok(page::render(&report, &filter.flags()))
}
