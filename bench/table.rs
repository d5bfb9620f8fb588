//! The rows of the result, and their statistics.

use serde::Serialize;

use crate::contestant::OUTGATE;

pub(crate) const HEADER: &str = "\
| Measure | Contestant | Median (range) | Beside the first | Beside the best peer | CPU, all | CPU, gateway |
|---|---|---|---|---|---|---|";

/// One contestant's result in one measure.
#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) measure: String,
    pub(crate) contestant: &'static str,
    pub(crate) figure: Spread,
    pub(crate) unit: &'static str,
    pub(crate) beside: Option<Beside>,
    /// For Outgate, the peer with the best median.
    pub(crate) peer: Option<(&'static str, Beside)>,
    pub(crate) cpu: Option<Cost>,
}

/// A figure, and the lowest and highest that a round gave.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Spread {
    pub(crate) value: f64,
    pub(crate) low: f64,
    pub(crate) high: f64,
}

/// What a figure is, and so how two are compared.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sense {
    /// As a ratio, and more is better.
    Rate,
    /// As a difference, and less is better.
    Time,
}

/// A comparison with another contestant, made round by round.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Beside {
    Ratio(Spread),
    Added(Spread),
}

/// CPU time for a unit of work.
#[derive(Serialize)]
pub(crate) struct Cost {
    pub(crate) all: f64,
    pub(crate) gateway: f64,
    pub(crate) unit: &'static str,
}

impl Row {
    /// A figure of Outgate's that has nothing to stand beside.
    pub(crate) fn alone(measure: impl Into<String>, figure: Spread, unit: &'static str) -> Self {
        let measure = measure.into();
        Self { measure, contestant: OUTGATE, figure, unit, beside: None, peer: None, cpu: None }
    }

    /// A row for each contestant's `values`, one from each round. Those after Outgate are its peers.
    pub(crate) fn side_by_side(
        measure: &str,
        unit: &'static str,
        sense: Sense,
        names: &[&'static str],
        values: &[Vec<f64>],
    ) -> Vec<Self> {
        let figure = |index: usize| Spread::of(values[index].iter().copied());
        let compare = |own: usize, other: usize| {
            let pairs = values[own].iter().zip(&values[other]);
            match sense {
                Sense::Rate => Beside::Ratio(Spread::of(pairs.map(|(own, other)| own / other))),
                Sense::Time => Beside::Added(Spread::of(pairs.map(|(own, other)| own - other))),
            }
        };
        let merit = |index| figure(index).value * if sense == Sense::Rate { 1.0 } else { -1.0 };
        let row = |index: usize| {
            let peers = (index + 1..names.len()).filter(|_| names[index] == OUTGATE);
            let best = peers.max_by(|&a, &b| merit(a).total_cmp(&merit(b)));
            Self {
                contestant: names[index],
                beside: (index > 0 && names[0] != OUTGATE).then(|| compare(index, 0)),
                peer: best.map(|best| (names[best], compare(index, best))),
                ..Self::alone(measure, figure(index), unit)
            }
        };
        (0..names.len()).map(row).collect()
    }

    /// The row in Markdown.
    pub(crate) fn line(&self) -> String {
        let Self { measure, contestant, unit, .. } = self;
        let figure = self.figure.show(&format!(" {unit}"));
        let show = |beside: &Beside| match beside {
            Beside::Ratio(ratio) => ratio.show("×"),
            Beside::Added(added) => added.show(&format!(" {unit} more")),
        };
        let beside = self.beside.as_ref().map(show).unwrap_or_default();
        let peer = self.peer.as_ref().map(|(name, beside)| format!("{name}: {}", show(beside)));
        let peer = peer.unwrap_or_default();
        let cpu = |part: fn(&Cost) -> f64| {
            let cost = self.cpu.as_ref().filter(|cost| part(cost) > 0.0);
            cost.map(|cost| format!("{} {}", digits(part(cost)), cost.unit)).unwrap_or_default()
        };
        let (all, gateway) = (cpu(|cost| cost.all), cpu(|cost| cost.gateway));
        format!("| {measure} | {contestant} | {figure} | {beside} | {peer} | {all} | {gateway} |")
    }
}

impl Spread {
    /// The median and range of at least one sample.
    pub(crate) fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let samples: Vec<_> = samples.into_iter().collect();
        let [low, value, high] = [0, 50, 100].map(|rank| percentile(&samples, rank));
        Self { value, low, high }
    }

    fn show(self, unit: &str) -> String {
        let [value, low, high] = [self.value, self.low, self.high].map(digits);
        if low == high { value + unit } else { format!("{value}{unit} ({low} to {high})") }
    }
}

/// By nearest rank, so it is always a value that was seen.
pub(crate) fn percentile(samples: &[f64], rank: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * rank).div_ceil(100).saturating_sub(1)]
}

pub(crate) fn digits(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}
