//! Which destinations an ACL of regular expressions cannot match, whatever the request.
//!
//! The patterns become one automaton, which is fed every text that Squid could test for a
//! destination at once: a set of states stands for all the texts read so far.

use std::collections::BTreeSet;

use outgate_policy::Ports;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::{start, syntax};

use super::config::{Acl, AclValue};
use super::posix;
use crate::import::place::{HostSet, Subdomains, depth};

pub(super) struct Search {
    dfa: DFA,
    cache: Cache,
    /// The ports that share their forms of text, and the forms.
    forms: Vec<(Ports, Vec<UrlForm>)>,
    /// One byte of each kind that the patterns tell apart.
    any: Vec<u8>,
    /// The transitions made so far, for the caller to bound.
    pub(super) work: usize,
}

/// A text that Squid tests: `before`, the host if `host`, `after`, a port if `port`, and a path if
/// `path`.
#[derive(Clone, Copy, Default)]
struct UrlForm {
    before: &'static str,
    host: bool,
    after: &'static str,
    port: bool,
    path: bool,
}

/// Where the automaton may be. Each step gives `None` if a text may match, or if it cannot tell.
type States = BTreeSet<LazyStateID>;

impl Search {
    /// `None` if the ACL is of another type, or has a pattern that is not understood.
    pub(super) fn new(acl: &Acl, bumps: bool) -> Option<Self> {
        let forms = forms(&acl.kind, bumps)?;
        let pattern = |value: &AclValue| {
            let flag = if value.ignores_case { "i" } else { "" };
            Some(format!("(?{flag}:{})", posix::translate(&value.text)?))
        };
        let patterns = acl.values.iter().map(pattern).collect::<Option<Vec<_>>>()?;
        let nfa = thompson::Config::new().utf8(false).which_captures(WhichCaptures::None);
        let dfa = DFA::builder()
            // Clearing the cache would void the states that are held, so it is an error instead.
            .configure(DFA::config().cache_capacity(MAX_BYTES).minimum_cache_clear_count(Some(0)))
            .syntax(syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true))
            .thompson(nfa.nfa_size_limit(Some(MAX_BYTES)))
            .build_many(&patterns)
            .ok()?;
        let any = dfa.byte_classes().representatives(..).filter_map(|unit| unit.as_u8()).collect();
        let work = dfa.get_nfa().memory_usage();
        Some(Self { cache: dfa.create_cache(), dfa, forms, any, work })
    }

    /// The parts of an allow of `place` that no pattern can match.
    pub(super) fn unmatched(&mut self, place: &HostSet, ports: &Ports) -> Vec<(HostSet, Ports)> {
        let mut parts: Vec<(HostSet, Ports)> = Vec::new();
        for (class, forms) in self.forms.clone() {
            let ports = class.intersection(ports);
            let places = if ports.is_empty() { Vec::new() } else { self.misses(place, &forms) };
            for place in places {
                match parts.iter_mut().find(|(other, _)| *other == place) {
                    Some((_, others)) => *others = others.union(&ports),
                    None => parts.push((place, ports.clone())),
                }
            }
        }
        parts
    }

    fn misses(&mut self, place: &HostSet, forms: &[UrlForm]) -> Vec<HostSet> {
        let HostSet::Names(base, reach) = place else {
            let address = |search: &mut Self, states| search.one_or_more(states, ADDRESS);
            let addresses = forms.iter().all(|form| self.read(form, address).is_some());
            let mut names = Vec::new();
            if *place == HostSet::Anywhere {
                names = self.misses(&HostSet::every_name(), forms);
            }
            let is_whole = *place != HostSet::Anywhere || names == [HostSet::every_name()];
            return if addresses && is_whole { vec![place.clone()] } else { names };
        };
        let (fewest, most) = reach.labels(base);
        let (itself, most) = (fewest == depth(base), most - depth(base));
        let mut misses = |more: LabelCount| {
            let name = |search: &mut Self, states| search.name(states, more, base);
            forms.iter().all(|form| self.read(form, name).is_some())
        };
        let keeps_itself = itself && misses(LabelCount::Exactly(0));
        let below = match most {
            0 => None,
            _ if misses(LabelCount::Any) => {
                Some(if *reach == Subdomains::ItselfAndBelow { Subdomains::Below } else { *reach })
            }
            // `^[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+` matches some names too, but only deep ones.
            _ => (1..=most.min(MAX_LABELS))
                .take_while(|&count| misses(LabelCount::Exactly(count)))
                .last()
                .map(Subdomains::Within),
        };
        let reaches = match (keeps_itself, below) {
            (true, Some(Subdomains::Below)) => vec![Subdomains::ItselfAndBelow],
            // `*` alone would be read as every name.
            _ => Vec::from_iter(
                (keeps_itself && base != "*")
                    .then_some(Subdomains::Itself)
                    .into_iter()
                    .chain(below),
            ),
        };
        reaches.into_iter().map(|reach| HostSet::Names(base.clone(), reach)).collect()
    }

    /// Reads every text of one form, with the hosts that `host` reads.
    fn read(
        &mut self,
        form: &UrlForm,
        host: impl Fn(&mut Self, States) -> Option<States>,
    ) -> Option<()> {
        let start = self.dfa.start_state(&mut self.cache, &start::Config::new()).ok()?;
        let mut states = self.text(States::from([start]), form.before)?;
        if form.host {
            states = host(self, states)?;
        }
        states = self.text(states, form.after)?;
        if form.port {
            states = self.one_or_more(states, DIGITS)?;
        }
        if form.path {
            states = self.text(states, "/")?;
            states = self.any_number(states, &self.any.clone())?;
        }
        let mut ends = states.into_iter().map(|it| self.dfa.next_eoi_state(&mut self.cache, it));
        ends.all(|end| end.is_ok_and(|state| !state.is_match())).then_some(())
    }

    /// Reads some labels and then `base`, which is `*` for any last label.
    fn name(&mut self, mut states: States, more: LabelCount, base: &str) -> Option<States> {
        match more {
            LabelCount::Exactly(count) => {
                for _ in 0..count {
                    states = self.label(states)?;
                }
            }
            LabelCount::Any => {
                let mut fresh = std::mem::take(&mut states);
                while !fresh.is_empty() {
                    fresh = &self.label(fresh)? - &states;
                    states.extend(&fresh);
                }
            }
        }
        if base != "*" {
            return self.text(states, base);
        }
        // No name ends in a number.
        states = self.any_number(states, DIGITS)?;
        states = self.one(&states, &LABEL[DIGITS.len()..])?;
        self.any_number(states, LABEL)
    }

    fn label(&mut self, states: States) -> Option<States> {
        let states = self.one_or_more(states, LABEL)?;
        self.text(states, ".")
    }

    fn text(&mut self, states: States, text: &str) -> Option<States> {
        text.bytes().try_fold(states, |states, byte| self.one(&states, &[byte]))
    }

    fn one_or_more(&mut self, states: States, bytes: &[u8]) -> Option<States> {
        let states = self.one(&states, bytes)?;
        self.any_number(states, bytes)
    }

    fn any_number(&mut self, mut states: States, bytes: &[u8]) -> Option<States> {
        let mut fresh = states.clone();
        while !fresh.is_empty() {
            fresh = &self.one(&fresh, bytes)? - &states;
            states.extend(&fresh);
        }
        Some(states)
    }

    fn one(&mut self, states: &States, bytes: &[u8]) -> Option<States> {
        self.work += states.len() * bytes.len();
        let mut next = States::new();
        for (&state, &byte) in states.iter().flat_map(|it| bytes.iter().map(move |byte| (it, byte)))
        {
            let state = self.dfa.next_state(&mut self.cache, state, byte).ok()?;
            if state.is_match() || state.is_quit() {
                return None;
            }
            next.extend((!state.is_dead()).then_some(state));
        }
        Some(next)
    }
}

/// How many labels stand in front of a name.
#[derive(Clone, Copy)]
enum LabelCount {
    Exactly(usize),
    /// One or more.
    Any,
}

/// What an ACL of this type is tested against, on port 80, on 443 and on the others.
fn forms(kind: &str, bumps: bool) -> Option<Vec<(Ports, Vec<UrlForm>)>> {
    let (plain, web) = (Ports::of(&[80]), Ports::web());
    let (host, path) = (
        UrlForm { host: true, ..UrlForm::default() },
        UrlForm { path: true, ..UrlForm::default() },
    );
    let url = |before| UrlForm { before, path: true, ..host };
    let (usual, other) =
        (UrlForm { after: ":443", ..host }, UrlForm { after: ":", port: true, ..host });
    // A tunnel is judged by its `CONNECT`, and once it is decrypted by each request too.
    let tunnel = |connect, request| if bumps { vec![connect, request] } else { vec![connect] };
    Some(match kind {
        "dstdom_regex" | "ssl::server_name_regex" => vec![(Ports::all(), vec![host])],
        "urlpath_regex" => {
            vec![(plain.complement(), tunnel(UrlForm::default(), path)), (plain, vec![path])]
        }
        "url_regex" => vec![
            (plain, vec![url("http://")]),
            (Ports::of(&[443]), tunnel(usual, url("https://"))),
            (web.complement(), tunnel(other, UrlForm { before: "https://", path: true, ..other })),
        ],
        _ => return None,
    })
}

const DIGITS: &[u8] = b"0123456789";
const LABEL: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz-_";
const ADDRESS: &[u8] = b"0123456789abcdef.:[]";
/// Deeper than the names that services use.
const MAX_LABELS: usize = 8;
/// Holds a blocklist of tens of thousands of patterns.
const MAX_BYTES: usize = 64 << 20;
