//! The flags that choose records, for `outgate log` and `outgate top`.

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use outgate_api::record::Verdict;
use outgate_audit::Reader;
use outgate_audit::query::{Filter, HostFilter, parse_time};
use outgate_daemon::Options;

use crate::flags::parse_label;

/// A record must pass every flag. A repeated `--host` or `--verdict` offers a choice.
#[derive(clap::Args)]
pub(crate) struct FilterArgs {
    /// Only what was denied, or would be outside audit mode
    #[arg(long, conflicts_with = "verdict")]
    denied: bool,
    /// Only records with this verdict; repeat for any of several
    #[arg(long, value_parser = verdicts())]
    verdict: Vec<Verdict>,
    /// Only the sandbox with this name or id
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    /// Only sandboxes with this label; repeat for all of several
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// Only this name, pattern (*.example.com), address or CIDR; repeat for any of several
    #[arg(long)]
    host: Vec<HostFilter>,
    /// Start this long ago (10m, 2h, 7d), at a date (2026-12-25, UTC) or at an RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, Timestamp::now()))]
    since: Option<Timestamp>,
    /// Stop just before this time, written as for --since
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, Timestamp::now()))]
    until: Option<Timestamp>,
}

impl From<FilterArgs> for Filter {
    fn from(args: FilterArgs) -> Self {
        let FilterArgs { denied, verdict, sandbox, label, host, since, until } = args;
        Self { denied, verdict, sandbox, label, host, since, until }
    }
}

/// The journal from the filter's `since` on.
pub(crate) fn open(filter: &Filter, options: &Options) -> anyhow::Result<Reader> {
    if let Some((since, until)) = filter.since.zip(filter.until) {
        ensure!(since < until, "--since ({since:.0}) must be before --until ({until:.0})");
    }
    Ok(Reader::open(&options.audit_dir(), filter.since)?)
}

fn verdicts() -> impl TypedValueParser<Value = Verdict> {
    PossibleValuesParser::new(Verdict::ALL.iter().map(|verdict| verdict.as_str()))
        .try_map(|text| serde_json::from_value::<Verdict>(text.into()))
}
