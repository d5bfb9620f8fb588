//! Counts over time, in steps that widen as the records' span grows.

use std::collections::BTreeMap;
use std::mem;

use jiff::Timestamp;

use super::html::{Html, html};
use crate::query::tally::Counts;

#[derive(Default)]
pub(super) struct Timeline {
    /// By the second at which each step begins.
    steps: BTreeMap<i64, Counts>,
    widenings: usize,
}

/// One colour of a chart: its class, its name and its value.
pub(super) type ChartSeries = (&'static str, &'static str, fn(Counts) -> u64);

impl Timeline {
    pub(super) fn add(&mut self, time: Timestamp, counts: Counts) {
        self.put(time.as_second(), counts);
        while self.length() > MAX_STEPS {
            self.widenings += 1;
            for (second, counts) in mem::take(&mut self.steps) {
                self.put(second, counts);
            }
        }
    }

    /// How long a step is, for people.
    pub(super) fn step(&self) -> String {
        match self.width() {
            seconds @ ..60 => format!("{seconds} s"),
            seconds @ ..3600 => format!("{} min", seconds / 60),
            seconds @ ..DAY => format!("{} h", seconds / 3600),
            seconds => format!("{} d", seconds / DAY),
        }
    }

    /// Stacked bars, on a scale of their own.
    pub(super) fn chart(&self, series: &[ChartSeries], show: fn(u64) -> String) -> Html {
        let sum = |counts| series.iter().fold(0, |sum: u64, it| sum.saturating_add(it.2(counts)));
        let peak = self.steps.values().copied().map(sum).max().unwrap_or(0);
        let bars = self.seconds().map(|second| {
            let counts = self.steps.get(&second).copied().unwrap_or_default();
            let present = series.iter().filter(|it| it.2(counts) > 0);
            let values = present.clone().map(|it| format!(", {} {}", show(it.2(counts)), it.1));
            let parts = present.map(|it| {
                html!(r#"<i class="{}" style="height:{}%"></i>"#, it.0, percent(it.2(counts), peak))
            });
            let title = label(second, "%Y-%m-%d %H:%M:%S") + &String::from_iter(values);
            html!(r#"<div title="{}">{}</div>"#, title, Html::from_iter(parts))
        });
        let legend = series.iter().map(|it| html!(r#"<b><i class="{}"></i>{}</b>"#, it.0, it.1));
        html!(
            r#"<figure><figcaption>{}<span>peak {}</span></figcaption><div class="bars">{}</div></figure>"#,
            Html::from_iter(legend),
            show(peak),
            Html::from_iter(bars),
        )
    }

    /// Times under the charts, at round steps.
    pub(super) fn axis(&self) -> Html {
        let every = [1, 2, 3, 6, 12, 30].into_iter().find(|n| self.length() <= n * MAX_TICKS);
        let every = self.width() * every.unwrap_or(MAX_STEPS);
        let format = match every {
            ..60 => "%H:%M:%S",
            60..DAY if self.length() * self.width() <= DAY => "%H:%M",
            60..DAY => "%b %-d %H:%M",
            _ => "%b %-d",
        };
        // A label in the last few steps would run off the edge.
        let last = self.length().max(MIN_STEPS) * 96 / 100;
        let ticks = self.seconds().zip(0..).map(|(second, step)| match second % every {
            0 if step < last => html!("<div><span>{}</span></div>", label(second, format)),
            _ => html!("<div></div>"),
        });
        html!(r#"<div class="axis">{}</div>"#, Html::from_iter(ticks))
    }

    fn put(&mut self, second: i64, counts: Counts) {
        self.steps.entry(second - second.rem_euclid(self.width())).or_default().add(counts);
    }

    fn width(&self) -> i64 {
        WIDTHS
            .get(self.widenings)
            .copied()
            .unwrap_or_else(|| DAY << (self.widenings - WIDTHS.len()))
    }

    fn length(&self) -> i64 {
        let ends = self.steps.first_key_value().zip(self.steps.last_key_value());
        ends.map_or(0, |((first, _), (last, _))| (last - first) / self.width() + 1)
    }

    /// Quiet steps too; a short run is padded, so that its bars stay bars.
    fn seconds(&self) -> impl Iterator<Item = i64> {
        let first = self.steps.keys().next().copied().unwrap_or(0);
        (0..self.length().max(MIN_STEPS)).map(move |n| first + n * self.width())
    }
}

/// To a tenth.
pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}", part as f64 * 100.0 / whole.max(1) as f64)
}

fn label(second: i64, format: &str) -> String {
    Timestamp::from_second(second).map(|time| time.strftime(format).to_string()).unwrap_or_default()
}

const DAY: i64 = 86_400;

/// In seconds. Each divides the next, so that steps merge exactly; days then double.
const WIDTHS: [i64; 12] = [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10_800, 21_600, 43_200];

/// A bar is still two pixels wide on a phone.
const MAX_STEPS: i64 = 150;
const MIN_STEPS: i64 = 12;
const MAX_TICKS: i64 = 8;
