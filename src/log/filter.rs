//! The flags that choose records, for `log`, `top`, `policy learn` and `policy replay`.

use std::path::Path;

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use jiff::Timestamp;
use outgate_api::record::Verdict;
use outgate_audit::Reader;
use outgate_audit::query::{Filter, HostFilter, PolicyFilter, TimeBound};
use outgate_daemon::Options;
use outgate_policy::Policy;

use crate::flags::parse_label;
use crate::layers;

/// A record must pass every flag. A repeated `--host` or `--verdict` offers a choice.
#[derive(clap::Args)]
pub(crate) struct FilterArgs {
    /// Only what was denied, or would be outside audit mode
    #[arg(long, conflicts_with = "verdict")]
    denied: bool,
    /// Only records with this verdict; repeat for any of several
    #[arg(long, value_parser = verdicts())]
    verdict: Vec<Verdict>,
    /// Only this name, pattern (*.example.com), address or CIDR, with its grants and approvals; repeat for any of several
    #[arg(long)]
    host: Vec<HostFilter>,
    #[command(flatten)]
    scope: ScopeArgs,
}

/// Whose records to read, and of what time.
#[derive(clap::Args)]
pub(crate) struct ScopeArgs {
    /// Only the sandbox with this name or id
    #[arg(long, value_name = "NAME")]
    sandbox: Option<String>,
    /// Only sandboxes with this label; repeat for all of several
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    node: NodeFlag,
    /// Only records under this policy: its name, its file, or the start of its hash
    #[arg(long)]
    policy: Option<String>,
    /// Start this long ago (10m, 7d), at a time of day (10:03) or at a date (2026-12-25), in UTC
    #[arg(long, value_name = "TIME")]
    since: Option<TimeBound>,
    /// Stop just before this time, written as for --since
    #[arg(long, value_name = "TIME")]
    until: Option<TimeBound>,
}

/// Takes the place of the gateway's `--node`, and shares its value. Only what was typed counts:
/// `OUTGATE_NODE` names this machine, and must not hide the records of others.
struct NodeFlag(Option<String>);

impl From<FilterArgs> for Filter {
    fn from(FilterArgs { denied, verdict, host, scope }: FilterArgs) -> Self {
        Self { denied, verdict, host, ..scope.into() }
    }
}

impl From<ScopeArgs> for Filter {
    fn from(ScopeArgs { sandbox, label, node, policy, since, until }: ScopeArgs) -> Self {
        let (since, until) = TimeBound::resolve(since, until, Timestamp::now());
        let policy = policy.map(|text| PolicyFilter::new(text.clone(), hash_of_file(&text)));
        Self { sandbox, label, node: node.0, policy, since, until, ..Self::default() }
    }
}

impl clap::Args for NodeFlag {
    fn augment_args(command: Command) -> Command {
        command.arg(node_flag().help("Only the records of the machine with this name"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for NodeFlag {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_typed = matches.value_source(NODE) == Some(ValueSource::CommandLine);
        Ok(Self(matches.get_one(NODE).filter(|_| is_typed).cloned()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flag| *self = flag)
    }
}

pub(super) fn node_flag() -> Arg {
    Arg::new(NODE).long(NODE).value_name("NAME")
}

/// The journal from the filter's `since` on.
pub(crate) fn open(filter: &Filter, options: &Options) -> anyhow::Result<Reader> {
    check(filter)?;
    Ok(filter.open(&options.audit_dir())?)
}

pub(crate) fn check(filter: &Filter) -> anyhow::Result<()> {
    if let Some((since, until)) = filter.since.zip(filter.until) {
        ensure!(since < until, "--since ({since:.0}) must be before --until ({until:.0})");
    }
    Ok(())
}

/// A file that is gone or no longer valid is still found by its name.
fn hash_of_file(path: &str) -> Option<String> {
    let source = Path::new(path).is_file().then(|| layers::read(path).ok())??;
    Some(Policy::compile(&[source]).ok()?.hash().to_string())
}

fn verdicts() -> impl TypedValueParser<Value = Verdict> {
    PossibleValuesParser::new(Verdict::ALL.iter().map(|verdict| verdict.as_str()))
        .try_map(|text| serde_json::from_value::<Verdict>(text.into()))
}

const NODE: &str = "node";
