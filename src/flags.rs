//! Flags and values that several commands take.

use anyhow::Context;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use outgate_api::actor::check_text;
use outgate_api::record::Labels;

#[derive(clap::Args)]
pub(crate) struct LabelArgs {
    /// Copy this into each of the sandbox's records
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub(crate) struct ReasonArg {
    /// Why, for the log
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    pub(crate) reason: Option<String>,
}

fn parse_reason(text: &str) -> Result<String, String> {
    check_text(text).map(|()| text.into())
}

impl From<LabelArgs> for Labels {
    fn from(args: LabelArgs) -> Self {
        args.label.into_iter().collect()
    }
}

pub(crate) fn parse_label(text: &str) -> anyhow::Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.context("expected KEY=VALUE, as in team=data")?;
    Ok((key.into(), value.into()))
}

/// A flag whose values come from a closed list.
pub(crate) fn one_of<T: Copy + Send + Sync + 'static>(
    all: &'static [T],
    spell: fn(T) -> &'static str,
    describe: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let values = all.iter().map(|&value| PossibleValue::new(spell(value)).help(describe(value)));
    PossibleValuesParser::new(values).try_map(move |text| {
        all.iter().copied().find(|&value| spell(value) == text).ok_or("unknown value")
    })
}
