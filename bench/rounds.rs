//! Timing work, and taking turns so that a noisy moment falls on every contestant alike.

use std::time::Instant;

use anyhow::Result;
use outgate_lab::Process;

use crate::table::{Cost, Row, Sense};
use crate::usage::cpu_seconds;

/// What one turn took, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub(crate) wall: f64,
    /// Of the gateway, the load generator, the origin and any program that ran to its end.
    cpu_all: f64,
    cpu_gateway: f64,
}

/// How much work a turn does, and how to show it.
pub(crate) struct Work {
    pub(crate) measure: String,
    pub(crate) amount: f64,
    pub(crate) figure: Figure,
    /// The unit of CPU time for one of `amount`, and how many of it make a second.
    pub(crate) cpu: (&'static str, f64),
}

pub(crate) enum Figure {
    /// Work a second in this unit, compared as a ratio.
    Rate(&'static str),
    /// Milliseconds for each piece of work, compared as a difference.
    Time,
}

impl Turn {
    /// Times `work`, which the processes of `gateway` serve.
    pub(crate) fn take(gateway: &[Process], work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let us = [Process(std::process::id())];
        let before = (cpu_seconds(&us)?, cpu_seconds(gateway)?);
        let started = Instant::now();
        work()?;
        let wall = started.elapsed().as_secs_f64();
        let cpu_gateway = cpu_seconds(gateway)? - before.1;
        Ok(Self { wall, cpu_all: cpu_seconds(&us)? - before.0 + cpu_gateway, cpu_gateway })
    }

    /// The same, as timed by the load generator itself.
    pub(crate) fn timed_at(self, wall: f64) -> Self {
        Self { wall, ..self }
    }
}

/// Gives each contestant, by its index, a turn in every round. Each round begins with a different
/// contestant, and an extra first round is thrown away.
pub(crate) fn interleave<T>(
    rounds: usize,
    contestants: usize,
    mut take_turn: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut turns: Vec<_> = (0..contestants).map(|_| Vec::new()).collect();
    for round in 0..=rounds {
        for index in (0..contestants).map(|place| (place + round) % contestants) {
            let turn = take_turn(index)?;
            turns[index].extend((round > 0).then_some(turn));
        }
    }
    Ok(turns)
}

impl Work {
    /// A row for each contestant's turns in interleaved rounds.
    pub(crate) fn compare(
        &self,
        rounds: usize,
        contestants: &[&'static str],
        take_turn: impl FnMut(usize) -> Result<Turn>,
    ) -> Result<Vec<Row>> {
        Ok(self.rows(contestants, &interleave(rounds, contestants.len(), take_turn)?))
    }

    pub(crate) fn rows(&self, contestants: &[&'static str], turns: &[Vec<Turn>]) -> Vec<Row> {
        let (unit, sense) = match self.figure {
            Figure::Rate(unit) => (unit, Sense::Rate),
            Figure::Time => ("ms", Sense::Time),
        };
        let value = |turn: &Turn| match sense {
            Sense::Rate => self.amount / turn.wall,
            Sense::Time => turn.wall * 1e3 / self.amount,
        };
        let values: Vec<_> = turns.iter().map(|turns| turns.iter().map(value).collect()).collect();
        let rows = Row::side_by_side(&self.measure, unit, sense, contestants, &values);
        let with_cost = |(row, turns): (Row, &Vec<_>)| Row { cpu: Some(self.cost(turns)), ..row };
        rows.into_iter().zip(turns).map(with_cost).collect()
    }

    /// CPU time comes in ticks of 10 ms, so it is summed over the turns before it is divided.
    fn cost(&self, turns: &[Turn]) -> Cost {
        let (unit, scale) = self.cpu;
        let cost = |part: fn(&Turn) -> f64| {
            turns.iter().map(part).sum::<f64>() * scale / (self.amount * turns.len() as f64)
        };
        Cost { all: cost(|it| it.cpu_all), gateway: cost(|it| it.cpu_gateway), unit }
    }
}
