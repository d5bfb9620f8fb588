//! Squid's access lines: the first whose ACLs all hold decides, and else the opposite of the last.

mod acl;
mod config;
mod line;
mod posix;
mod search;
mod vetoes;

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use self::config::{AccessLine, Acl, SquidConfig};
use self::line::LineReader;
use super::plan::RuleList;

pub(super) fn plan(path: &Path, text: &str, select: Option<&str>) -> anyhow::Result<RuleList> {
    let config = SquidConfig::parse(path, text)?;
    let selected = select.map(|name| config.acl(name)).transpose()?;
    ensure!(
        selected.is_none_or(|acl| acl.is_about_client() || acl.is_about_place()),
        "--select takes an ACL of clients or of destinations"
    );
    let mut plan = RuleList::default();
    config.unread.iter().for_each(|entry| plan.dropped(entry, "a rule has no such setting"));
    let wanted = select.filter(|_| selected.is_some_and(Acl::is_about_place));
    let lines = [vetoes::of(&config), access(&config, wanted, &mut plan)?].concat();

    // From the last line up, because a negation is written in terms of the lines after it.
    let end = AccessLine::all("deny", "the end of the list".into());
    let mut reader = LineReader::new(&config, selected.filter(|acl| acl.is_about_client()));
    let mut notes = VecDeque::from_iter(plan.notes.drain(..));
    let lost_to_select = plan.lost_allow;
    for line in lines.iter().chain([&end]).rev() {
        reader.prepend(line, &mut plan).context(line.entry.clone())?;
        plan.notes.drain(..).rev().for_each(|note| notes.push_front(note));
    }

    let terms = lines.iter().filter(|line| line.action == "allow").flat_map(|line| &line.terms);
    let is_client = |name: &&String| config.acl(name).is_ok_and(Acl::needs_client);
    let mut clients: Vec<_> = terms.filter(is_client).cloned().collect();
    clients.sort();
    clients.dedup();
    if select.is_none() && !clients.is_empty() && !reader.steps.iter().any(|step| step.allow) {
        bail!("say which client the sandbox is with --select: {}", clients.join(", "));
    }
    plan.lost_allow |= lost_to_select;
    (plan.steps, plan.notes) = (reader.steps.into(), notes.into());
    Ok(plan)
}

/// The lines of `http_access` with their default; of the allows, only those that name `wanted`.
fn access(
    config: &SquidConfig,
    wanted: Option<&str>,
    plan: &mut RuleList,
) -> anyhow::Result<Vec<AccessLine>> {
    let mut lines = config.lines_of("http_access");
    match (lines.last(), wanted) {
        (None, None) => {
            bail!("there is no http_access line; to allow one ACL, name it with --select")
        }
        (None, Some(name)) => {
            let entry = format!("acl {name}");
            plan.changed(&entry, "no http_access line uses it, so it is taken as an allowlist");
            lines.push(AccessLine { terms: vec![name.into()], ..AccessLine::all("allow", entry) });
        }
        (Some(last), _) if last.action == "deny" && last.terms != ["all"] => {
            let entry = "the default, which is the opposite of the last line";
            lines.push(AccessLine::all("allow", entry.into()));
        }
        (Some(_), _) => {}
    }
    lines.retain(|line| {
        let names = |wanted: &str| line.terms.iter().any(|term| term.eq_ignore_ascii_case(wanted));
        let keep = line.action == "deny" || wanted.is_none_or(names);
        if !keep {
            plan.lost(&line.entry, "it does not name the selected ACL");
        }
        keep
    });
    Ok(lines)
}
