//! The report's sections. Each table has a limit, so the page has one too.

use std::cmp::Reverse;

use jiff::Timestamp;
use outgate_common::text::{duration, grouped, size};

use super::HtmlReport;
use super::html::{Html, html};
use super::timeline::percent;
use crate::query::denials::DenialKind;
use crate::query::summary::leading;
use crate::query::tally::{Counts, Few, Tally, shown};

pub(super) fn render(report: &HtmlReport, flags: &[String]) -> String {
    let flags = flags.iter().map(|flag| html!(" <code>{}</code>", flag));
    let (span, body) = match report.summary.span {
        Some((first, last)) => {
            let records = grouped(report.summary.records);
            (format!("{} to {} UTC, {records} records", clock(first), clock(last)), body(report))
        }
        None => ("No records match".into(), warnings(report)),
    };
    let (style, version) = (html!(include_str!("page.css")), env!("CARGO_PKG_VERSION"));
    html!(include_str!("page.html"), style, span, Html::from_iter(flags), body, version)
        .into_string()
}

fn body(report: &HtmlReport) -> Html {
    let HtmlReport { summary, sandboxes, .. } = report;
    Html::from_iter([
        warnings(report),
        figures(report),
        timeline(report),
        gaps(report),
        denials(report),
        audit_denials(report),
        report.approvals.section(),
        report.grants.section(),
        uploads(report),
        section(
            "Destinations",
            "Names and addresses, the busiest first.",
            traffic("Destination", "Decided by", &summary.hosts),
        ),
        section(
            "Sandboxes",
            "By name, the busiest first.",
            traffic("Sandbox", "Reached", sandboxes),
        ),
        commands(report),
    ])
}

fn warnings(report: &HtmlReport) -> Html {
    let HtmlReport { summary, denials, sandboxes, .. } = report;
    let crowded =
        [summary.hosts.rest, denials.denied.rest, denials.would_deny.rest, sandboxes.rest];
    let warnings = [
        (report.damaged > 0).then(|| {
            format!("Damaged lines were skipped: {}. Run outgate log verify.", report.damaged)
        }),
        (report.summary.gaps > 0).then(|| {
            format!("Gaps in the journal, whose events are in no count: {}.", report.summary.gaps)
        }),
        crowded.iter().any(|rest| !rest.is_empty()).then(|| {
            "There were too many names to count each. Totals are exact; a row may be low.".into()
        }),
    ];
    warnings.into_iter().flatten().map(|text| html!(r#"<p class="warning">{}</p>"#, text)).collect()
}

fn figures(report: &HtmlReport) -> Html {
    let total = report.summary.total;
    let figures = [
        ("allow", "Allowed", grouped(total.allowed)),
        ("deny", "Denied", grouped(total.denied)),
        ("would", "Would be denied", grouped(total.would_deny)),
        ("out", "Sent", size(total.bytes_out)),
        ("in", "Received", size(total.bytes_in)),
    ];
    let figures = figures.map(|(class, name, value)| {
        html!(r#"<div><dt><i class="{}"></i>{}</dt><dd>{}</dd></div>"#, class, name, value)
    });
    html!("<dl>{}</dl>\n", Html::from_iter(figures))
}

fn timeline(HtmlReport { timeline, .. }: &HtmlReport) -> Html {
    let charts = [
        timeline.chart(&[("allow", "allowed", |it| it.allowed)], grouped),
        timeline.chart(
            &[("deny", "denied", |it| it.denied), ("would", "would be denied", |it| it.would_deny)],
            grouped,
        ),
        timeline.chart(&[("out", "sent", |it| it.bytes_out)], size),
        timeline.axis(),
    ];
    let note = format!("Each bar is {}. Bytes count when they are recorded.", timeline.step());
    section("Timeline", &note, Html::from_iter(charts))
}

fn gaps(HtmlReport { gaps, .. }: &HtmlReport) -> Html {
    if gaps.0.is_empty() {
        return Html::default();
    }
    let rows = gaps.0.iter().rev().map(|gap| {
        html!(
            "<tr><th>{}<small>{}</small><td class=t>{}<td class=t>{}<td class=n>{}\n",
            if gap.sandbox.is_empty() { "(any)" } else { &gap.sandbox },
            &gap.detail,
            gap.began.map_or("unknown".into(), clock),
            clock(gap.ended),
            gap.count.map_or("unknown".into(), grouped),
        )
    });
    let head = html!("<th>Sandbox, and why<th>From<th>To<th class=n>Events");
    section(
        "Gaps",
        "The journal may lack records of these times, the latest first.",
        table(head, rows),
    )
}

fn denials(report: &HtmlReport) -> Html {
    let note = "These were blocked. The sandbox chose the names: check one before you allow it.";
    section("Denials", note, denial_table(&report.denials.denied))
}

fn audit_denials(report: &HtmlReport) -> Html {
    if report.summary.total.would_deny == 0 {
        return Html::default();
    }
    let note = "These were not blocked, because their policy was in audit mode.";
    section("Would be denied", note, denial_table(&report.denials.would_deny))
}

fn denial_table(tally: &Tally<DenialKind>) -> Html {
    let (mut kinds, mut rest) = (tally.rows(), tally.rest);
    kinds.drain(MAX_ROWS.min(kinds.len())..).for_each(|kind| rest.add(kind.1));
    let rows = kinds.into_iter().map(|(_, counts, kind)| {
        let remedy = match &kind.allow_with {
            Some(rule) => html!(r#"<code class="rule">{}</code>"#, rule),
            None => html!(r#"<span class="faint">&ndash;</span>"#),
        };
        let grants = kind.grants.iter().map(|line| html!("<small><code>{}</code></small>", line));
        let remedy = html!("{}{}", remedy, Html::from_iter(grants));
        let audit =
            if counts.would_deny > 0 { html!(" <mark>audit mode</mark>") } else { html!("") };
        let programs =
            (!kind.programs.is_empty()).then(|| html!("<small>{}</small>", &kind.programs));
        html!(
            "<tr><th>{}{}<small>{}</small><td class=n>{}<td>{}<td class=faint>{}{}<td class=t>{}\n",
            &kind.target,
            audit,
            &kind.why,
            grouped(counts.denials()),
            remedy,
            &kind.sandboxes,
            programs.unwrap_or_default(),
            clock(kind.last),
        )
    });
    let rest = (!rest.is_empty())
        .then(|| html!("<tr><th>(all others)<td class=n>{}<td><td><td>", grouped(rest.denials())));
    let head = html!(
        "<th>What, and why<th class=n>Times<th>Rule that would allow it<th>Sandboxes<th>Last"
    );
    table(head, rows.chain(rest))
}

fn uploads(report: &HtmlReport) -> Html {
    let mut hosts = report.summary.hosts.rows();
    hosts.retain(|host| host.1.bytes_out > 0);
    hosts.sort_by_key(|host| Reverse(host.1.bytes_out));
    let most = hosts.first().map_or(0, |host| host.1.bytes_out);
    let rows = hosts.into_iter().take(MAX_UPLOADS).map(|(host, counts, _)| {
        html!(
            r#"<tr><th>{}<td class=bar><i class=out style="width:{}%"></i><td class=n>{}<td class="n faint">{}"#,
            shown(host),
            percent(counts.bytes_out, most),
            size(counts.bytes_out),
            size(counts.bytes_in),
        )
    });
    let head = html!("<th>Destination<th><th class=n>Sent<th class=n>Received");
    section("Bytes out", "The destinations that were sent the most.", table(head, rows))
}

fn traffic(first: &str, last: &str, tally: &Tally<Few>) -> Html {
    let cell = |value: u64, class, show: fn(u64) -> String| match value {
        0 => html!(r#"<td class="n faint">&ndash;"#),
        _ => html!(r#"<td class="n {}">{}"#, class, show(value)),
    };
    let rows = leading(tally, MAX_ROWS).into_iter().map(|(name, counts, few)| {
        let Counts { allowed, denied, would_deny, bytes_out, bytes_in, .. } = counts;
        let cells = [
            cell(allowed, "", grouped),
            cell(denied, "bad", grouped),
            cell(would_deny, "odd", grouped),
            cell(bytes_out, "", size),
            cell(bytes_in, "", size),
        ];
        html!("<tr><th>{}{}<td class=faint>{}\n", name, Html::from_iter(cells), few)
    });
    let counts = ["Allowed", "Denied", "Would deny", "Sent", "Received"];
    let counts = Html::from_iter(counts.map(|name| html!("<th class=n>{}", name)));
    table(html!("<th>{}{}<th>{}", first, counts, last), rows)
}

fn commands(HtmlReport { commands, .. }: &HtmlReport) -> Html {
    let rows = commands.latest.iter().rev().map(|command| {
        let status = match command.exit_status {
            Some(0) => html!("<td class=n>0"),
            Some(status) => html!(r#"<td class="n bad">{}"#, status),
            None => html!(r#"<td class="n faint">not recorded"#),
        };
        html!(
            "<tr><th>{}<td>{}<td class=t>{}<td class=n>{}{}\n",
            &command.program,
            &command.sandbox,
            clock(command.time),
            command.duration_ms.map(duration).unwrap_or_default(),
            status,
        )
    });
    let head = html!("<th>Program<th>Sandbox<th>Started<th class=n>Took<th class=n>Exit status");
    let note = format!(
        "{} started, the latest first. Arguments are never recorded.",
        grouped(commands.started)
    );
    section("Commands", &note, table(head, rows))
}

pub(super) fn section(title: &str, note: &str, content: Html) -> Html {
    html!("<section><h2>{}</h2><p>{}</p>\n{}</section>\n", title, note, content)
}

/// Rows past the first few are folded away.
pub(super) fn table(head: Html, rows: impl Iterator<Item = Html>) -> Html {
    let mut rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return html!(r#"<p class="none">None.</p>"#);
    }
    let more = rows.split_off(OPEN_ROWS.min(rows.len()));
    let switch = (!more.is_empty())
        .then(|| html!("<label><input type=checkbox> Show {} more</label>", more.len()));
    html!(
        "<div class=table><table><thead><tr>{}<tbody>{}<tbody class=more>{}</table></div>{}",
        head,
        Html::from_iter(rows),
        Html::from_iter(more),
        switch.unwrap_or_default(),
    )
}

pub(super) fn clock(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// In a table; the others share one row.
const MAX_ROWS: usize = 200;
const MAX_UPLOADS: usize = 10;
const OPEN_ROWS: usize = 10;
