//! Warnings about policies that are valid, but may not mean what their author thinks.

mod ask;
mod bypass;
mod cover;
mod exposure;
mod forge;
mod hosts;
mod miss;
mod overlap;
mod risk;

use annotate_snippets::{Level, Renderer};
use jiff::Timestamp;
use serde::Serialize;

pub(crate) use self::cover::sample;
use self::exposure::Exposure;
pub use self::miss::Miss;
use self::overlap::Overlaps;
pub use self::risk::{Risk, risk};
use crate::errors::{Flaw, Problem};
use crate::policy::Policy;
use crate::rule::{Effect, Rule};
use crate::source::Source;

/// The warnings about one file.
#[derive(Clone, Debug, Default)]
pub struct Warnings {
    /// The first hundred, by position.
    pub listed: Vec<Warning>,
    /// How many more there are.
    pub unlisted: usize,
}

/// One lint's objection to one rule.
#[derive(Clone, Debug, Serialize)]
pub struct Warning {
    /// The lint's name, such as `public-suffix`.
    pub lint: &'static str,
    /// Where, what, and the repair.
    #[serde(flatten)]
    pub problem: Problem,
}

impl Policy {
    /// Lints the rules written in `file`, one of this policy's sources, in time linear in their
    /// number. Risks that a rule's `reason` accepts are left out.
    pub fn warnings(&self, file: &Source, now: Timestamp) -> Warnings {
        let Some(text) = file.text() else { return Warnings::default() };
        let overlaps = Overlaps::new(self, file.name(), now);
        let exposure = Exposure::new(&overlaps);
        let mut found = Vec::new();
        let lists = [
            (self.allow.all(), Effect::Allow),
            (self.deny.all(), Effect::Deny),
            (self.filters.all(), Effect::Deny),
            (self.peer_allow.all(), Effect::Allow),
            (self.peer_deny.all(), Effect::Deny),
        ];
        for (rules, effect) in lists {
            for (at, rule) in rules.iter().enumerate() {
                if !rule.is_from(file.name()) {
                    let lapsed = overlaps.expired_preset(rule);
                    found.extend(lapsed.map(|(lint, flaw)| (rule.span, lint, flaw)));
                    continue;
                }
                let previous = at.checked_sub(1).map(|at| &rules[at]);
                let idle = overlaps.check(rule, previous, effect);
                // A rule that lets nothing out has no risks.
                let opens = effect == Effect::Allow && rule.is_live(now) && !overlaps.denied(rule);
                let risks = if opens { exposure.check(rule) } else { Vec::new() };
                let bypass = overlaps.bypass(rule, effect).filter(|_| idle.is_none());
                let api = opens.then(|| overlaps.open_forge_api(rule)).flatten();
                let either = opens
                    .then(|| overlaps.rival_json(rule).or_else(|| overlaps.lifted_arguments(rule)))
                    .flatten();
                let missed = (effect == Effect::Deny).then(|| overlaps.misses_peer(rule)).flatten();
                let open = idle
                    .into_iter()
                    .chain(risks)
                    .chain(bypass.or(api).or(either))
                    .chain(missed)
                    .filter(|(lint, _)| !lint.accepted(rule));
                found.extend(open.map(|(lint, flaw)| (rule.span, lint, flaw)));
            }
        }
        // A person sees each name that an entry asks about, so a broad one is no risk by itself.
        for entry in self.every_ask() {
            let is_own = entry.is_from(file.name());
            let idle =
                if is_own { overlaps.check_ask(entry) } else { overlaps.expired_preset(entry) };
            let idle = idle.filter(|(lint, _)| !lint.accepted(entry));
            found.extend(idle.map(|(lint, flaw)| (entry.span, lint, flaw)));
        }
        // An alias repeats its anchor's warnings, and a preset's rules share one place.
        found.sort_by_key(|&(span, lint, _)| (span, lint));
        found.dedup_by_key(|&mut (span, lint, _)| (span, lint));
        let locate = |((start, end), lint, flaw): &((usize, usize), Lint, Flaw)| Warning {
            lint: lint.name(),
            problem: Problem::new(file.name(), text, *start..*end, flaw),
        };
        Warnings {
            listed: found.iter().take(MAX_LISTED).map(locate).collect(),
            unlisted: found.len().saturating_sub(MAX_LISTED),
        }
    }
}

impl Warnings {
    /// How many there are, listed or not.
    pub fn count(&self) -> usize {
        self.listed.len() + self.unlisted
    }
}

impl Warning {
    /// The warning above its line of the file, with ANSI colours.
    pub fn coloured(&self) -> String {
        let title = Level::WARNING.primary_title(&self.problem.message).id(self.lint);
        self.problem.render_under(title, &Renderer::styled())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lint {
    PublicSuffix,
    SharedStorage,
    Uploads,
    Doh,
    LookAlike,
    TcpOnWebPort,
    Bypass,
    Shadowed,
    Duplicate,
    Expired,
}

type LintHit = (Lint, Flaw);

impl Lint {
    fn name(self) -> &'static str {
        match self {
            Self::PublicSuffix => "public-suffix",
            Self::SharedStorage => "shared-storage",
            Self::Uploads => "uploads",
            Self::Doh => "doh",
            Self::LookAlike => "look-alike",
            Self::TcpOnWebPort => "tcp-on-web-port",
            Self::Bypass => "bypass",
            Self::Shadowed => "shadowed",
            Self::Duplicate => "duplicate",
            Self::Expired => "expired",
        }
    }

    /// Any reason answers for a service that the author chose. The other lints find what an author
    /// may not have seen, so the reason has to name them.
    fn accepted(self, rule: &Rule) -> bool {
        let reason = rule.origin.as_ref().and_then(|origin| origin.reason.as_deref());
        reason.is_some_and(|reason| {
            (matches!(self, Self::Uploads | Self::Doh) && !reason.trim().is_empty())
                || reason.contains(&format!("[{}]", self.name()))
        })
    }

    /// A finding whose help offers the repair, and then the way to keep the rule as it is.
    fn risk(self, message: String, repair: &str) -> LintHit {
        let help = match self {
            Self::Uploads | Self::Doh => format!("{repair}, or accept the risk with a `reason`"),
            _ => format!("{repair}, or accept it with [{}] in a `reason`", self.name()),
        };
        (self, Flaw::new(message).help(help))
    }
}

/// Locating a warning reads the file up to it, and nobody reads more than this many.
const MAX_LISTED: usize = 100;
