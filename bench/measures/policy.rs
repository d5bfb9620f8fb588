//! The cost of a verdict in a small and a large policy, and of loading and comparing the large one.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use outgate_policy::{Diff, Guard, Hostname, Judge, Policy, Protocol, Source};

use crate::rig::Setup;
use crate::table::{Beside, Row, Spread};

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let text = yaml(LARGE);
    let (small, large, larger) = (load(&yaml(SMALL))?, load(&text)?, load(&yaml(LARGE + 1))?);
    let contestants = [
        ("10 names", &small, questions(SMALL)?),
        ("100,000 names, 1,000 in use", &large, questions(1000)?),
        ("100,000 names, all in use", &large, questions(LARGE)?),
    ];
    let guard = Guard::default();
    let (mut verdicts, mut loads, mut diffs) = ([const { Vec::new() }; 3], Vec::new(), Vec::new());
    for _ in 0..=setup.rounds {
        for ((_, policy, names), samples) in contestants.iter().zip(&mut verdicts) {
            let judge = Judge { policy, ceiling: None, guard: &guard, now: Timestamp::now() };
            samples.push(verdict_nanoseconds(judge, names)?);
        }
        let (loaded, milliseconds) = timed(|| load(&text));
        ensure!(loaded?.rule_counts() == (LARGE, 0), "some rules were not loaded");
        loads.push(milliseconds);
        let (diff, milliseconds) =
            timed(|| Diff::between(&large, &larger, &guard, Timestamp::now()));
        ensure!((diff.wider.len(), diff.narrower.len()) == (1, 0), "the comparison found {diff:?}");
        diffs.push(milliseconds);
    }

    // The first round warms up.
    let spread = |samples: &[f64]| Spread::of(samples.iter().skip(1).copied());
    let row = |(index, samples): (usize, &Vec<f64>)| {
        let ratios =
            Vec::from_iter(samples.iter().zip(&verdicts[0]).map(|(own, first)| own / first));
        Row {
            contestant: contestants[index].0,
            beside: (index > 0).then(|| Beside::Ratio(spread(&ratios))),
            ..Row::alone("A verdict", spread(samples), "ns")
        }
    };
    let whole = [
        Row::alone("Loading 100,000 names", spread(&loads), "ms"),
        Row::alone("Comparing two policies of 100,000 names", spread(&diffs), "ms"),
    ];
    Ok(verdicts.iter().enumerate().map(row).chain(whole).collect())
}

fn verdict_nanoseconds(judge: Judge, names: &[Hostname]) -> Result<f64> {
    let allows = |name: &&Hostname| black_box(judge.name(name, 443, Protocol::Tls)).is_ok();
    let (allowed, milliseconds) = timed(|| names.iter().filter(allows).count());
    ensure!(allowed == names.len(), "only {allowed} names were allowed");
    ensure!(!allows(&&name(LARGE).parse()?), "a name that is not listed was allowed");
    Ok(milliseconds * 1e6 / names.len() as f64)
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let started = Instant::now();
    (work(), started.elapsed().as_secs_f64() * 1e3)
}

/// The first `among` names, in an order that gives the caches no help.
fn questions(among: usize) -> Result<Vec<Hostname>> {
    (0..VERDICTS).map(|n| Ok(name(n * STRIDE % among).parse()?)).collect()
}

fn load(text: &str) -> Result<Policy> {
    Ok(Policy::compile(&[Source::file("bench.yaml", text.as_bytes())?])?)
}

fn yaml(names: usize) -> String {
    (0..names).fold("allow:\n".to_owned(), |text, n| text + "  - " + &name(n) + "\n")
}

fn name(n: usize) -> String {
    format!("host-{n}.team-{}.example.com", n % 1000)
}

const SMALL: usize = 10;
const LARGE: usize = 100_000;
/// In a turn.
const VERDICTS: usize = 200_000;
/// A prime, so that every name has its turn.
const STRIDE: usize = 7919;
