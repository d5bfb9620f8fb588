//! The directives besides `http_access` that can refuse a request, as denies to put before it.

use super::config::{AccessLine, FILTERS, SquidConfig};

pub(super) fn of(config: &SquidConfig) -> Vec<AccessLine> {
    let mut vetoes: Vec<_> = FILTERS.iter().flat_map(|it| config.lines_of(it)).collect();
    for directive in ["adapted_http_access", "http_reply_access", "miss_access"] {
        vetoes.extend(denies(config.lines_of(directive), "deny"));
    }
    // What may not go direct is refused, unless another proxy is sure to be asked.
    if !config.forwards_all() {
        vetoes.extend(denies(config.lines_of("never_direct"), "allow"));
    }
    vetoes.extend(terminations(config));
    vetoes
}

/// The lines whose action is `refusal`, and the default, which is the opposite of the last line.
fn denies(mut lines: Vec<AccessLine>, refusal: &str) -> Vec<AccessLine> {
    if let Some(last) = lines.last().filter(|last| last.action != refusal) {
        lines.push(AccessLine::all(refusal, format!("the default after {}", last.entry)));
    }
    first_match(lines, |line| line.action == refusal, Vec::new())
}

/// Squid goes through `ssl_bump` up to three times, for as long as it peeks or stares.
fn terminations(config: &SquidConfig) -> Vec<AccessLine> {
    let (mut vetoes, mut impossible) = (Vec::<AccessLine>::new(), Vec::new());
    for step in 1..=3 {
        let lines = config.lines_of("ssl_bump").into_iter();
        let mut lines: Vec<_> = lines.filter_map(|line| at_step(config, line, step)).collect();
        lines.retain(|line| !impossible.contains(&line.action.as_str()));
        let has = |action: &str| lines.iter().any(|line| line.action == action);
        let (peeks, stares) = (has("peek"), has("stare"));
        let found = first_match(lines, |line| line.action == "terminate", vec!["CONNECT".into()]);
        vetoes.extend(found);
        if !peeks && !stares {
            break;
        }
        if step == 2 {
            impossible.extend(["peek", "stare"]);
            impossible.extend(peeks.then_some("bump"));
            impossible.extend(stares.then_some("splice"));
        }
    }
    vetoes
}

/// The line less its `at_step` ACLs, if they all hold.
fn at_step(config: &SquidConfig, mut line: AccessLine, step: u8) -> Option<AccessLine> {
    let mut applies = true;
    line.terms.retain(|term| {
        let name = term.trim_start_matches('!');
        let Some(acl) = config.acl(name).ok().filter(|acl| acl.kind == "at_step") else {
            return true;
        };
        let step = format!("SslBump{step}");
        applies &=
            acl.values.iter().any(|it| it.text.eq_ignore_ascii_case(&step)) == (name == term);
        false
    });
    applies.then_some(line)
}

/// The lines that refuse, each under `terms` and less what an earlier line let through. An earlier
/// line counts only if one ACL says what it matches.
fn first_match(
    lines: Vec<AccessLine>,
    refuses: impl Fn(&AccessLine) -> bool,
    mut terms: Vec<String>,
) -> Vec<AccessLine> {
    let mut denies = Vec::new();
    for mut line in lines {
        line.terms.retain(|term| term != "all");
        let is_last = line.terms.is_empty();
        if refuses(&line) {
            line.terms.extend_from_slice(&terms);
            denies.push(AccessLine { action: "deny".into(), ..line });
        } else if let [only] = &line.terms[..] {
            terms.push(only.strip_prefix('!').map_or(format!("!{only}"), String::from));
        }
        if is_last {
            break;
        }
    }
    denies
}
