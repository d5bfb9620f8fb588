//! A plain list. No tool defines it, so an entry means what it would mean in a policy.

use anyhow::{bail, ensure};
use outgate_policy::Ports;

use super::place::{HostSet, port_range};
use super::plan::{DENY_WORDS, RuleList};
use crate::draft::DraftRule;

pub(super) fn plan(text: &str) -> anyhow::Result<RuleList> {
    let mut plan = RuleList::default();
    for (number, line) in (1..).zip(text.lines()) {
        let words = words(line);
        ensure!(
            !matches!(&words[..], [first, _, ..] if SINKS.contains(&first.as_str())),
            "line {number} is from a hosts file, which lists what to block and not what to allow"
        );
        if let Some(word) = words.iter().find(|word| announces_denies(word)) {
            bail!("line {number} says `{word}`, but entries are allows; put `!` before each deny");
        }
        if let Some([host, port]) = words.windows(2).find(|pair| is_port_apart(pair)) {
            bail!("line {number} has {port} after {host}; if it is a port, write {host}:{port}");
        }
        for word in words {
            add(&word, &format!("line {number}, {word}"), &mut plan)?;
        }
    }
    Ok(plan)
}

fn add(word: &str, at: &str, plan: &mut RuleList) -> anyhow::Result<()> {
    if let Some(denied) = word.strip_prefix('!') {
        let entry = DraftRule::new(denied);
        if let Some(why) = entry.refusal_as_deny() {
            bail!("an exception (`!`) cannot be read, and must not be left out: {why}");
        }
        plan.draft.deny.push(entry);
    } else if let Some(range) = HostSet::range(word) {
        plan.changed(at, "an address needs ports, and gets 80 and 443");
        plan.add(true, at, Some(range), &Ports::web());
    } else if let Some(why) = DraftRule::new(word).refusal_as_allow() {
        plan.lost(at, why);
    } else if !word.contains(['.', ':', '*']) {
        plan.lost(at, "a word without a dot is more likely prose than a host");
    } else {
        if word == "*" {
            plan.open(at, "allows every public name");
        }
        plan.draft.allow.push(DraftRule::new(word));
    }
    Ok(())
}

/// A heading or a column such as `deny:` or `[blocked]`, whose hosts would be read as allows.
fn announces_denies(word: &str) -> bool {
    let word = word.trim_end_matches([':', '.']).to_lowercase();
    !word.contains(['.', ':']) && DENY_WORDS.iter().any(|deny| word.contains(deny))
}

/// `db.test 5432`, which would be read as ports 80 and 443.
fn is_port_apart(pair: &[String]) -> bool {
    matches!(pair, [host, port] if host.contains('.') && port_range(port).is_some())
}

/// The entries of a line, less comments, bullets and quotes.
fn words(line: &str) -> Vec<String> {
    let content = line.split('#').next().unwrap_or_default().trim();
    let content = ["- ", "* "].iter().find_map(|b| content.strip_prefix(b)).unwrap_or(content);
    let mut words: Vec<String> = Vec::new();
    let pieces = content.split(|c: char| c == ',' || c.is_whitespace());
    for piece in pieces.take_while(|piece| !piece.starts_with("//") && !piece.starts_with(';')) {
        let piece = piece.trim_matches(['"', '\'']);
        match words.last_mut() {
            // The comma of `db.test:5432,6000` parts ports.
            Some(last) if last.contains(':') && port_range(piece).is_some() => {
                last.extend([",", piece]);
            }
            _ if piece.is_empty() => {}
            _ => words.push(piece.to_owned()),
        }
    }
    words
}

/// Where a hosts file sends the names that it blocks.
const SINKS: [&str; 4] = ["0.0.0.0", "127.0.0.1", "::", "::1"];
