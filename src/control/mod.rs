//! The commands that talk to the daemon.

mod approvals;
mod attach;
mod ps;
mod quarantine;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use futures_util::future::join_all;
use outgate_api::actor::Claim;
use outgate_api::approval::Answer;
use outgate_api::client::{self, Client};
use outgate_api::control::{NewGrant, Reloaded, Sandbox};
use outgate_common::duration::parse_duration;
use outgate_common::runtime::block_on;
use outgate_common::text::escaped;
use outgate_daemon::Options;
use outgate_policy::{Policy, Source, one_line_rule};
use outgate_runner::Registry;
use serde::Serialize;

pub(crate) use self::approvals::{answer, pending};
pub(crate) use self::attach::SetPolicy;
use self::quarantine::Whom;
use crate::output::{conclude, warn};
use crate::questions;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Guard a veth or tap; returns once enforcement is on
    Attach(Box<attach::Args>),
    /// Stop guarding a sandbox; its interface stays blocked
    Detach {
        name: String,
        /// Remove Outgate's programs, so that the interface passes everything
        #[arg(long)]
        open: bool,
        #[command(flatten)]
        change: Change,
    },
    /// List the sandboxes
    Ps(Output),
    /// Read the config, the ceiling, every policy file and the CA's files again
    Reload(Change),
    /// Print the certificates that an inspected sandbox must trust, in PEM
    Ca(Output),
    /// Cut sandboxes off until `release`, open connections included
    Quarantine(Whom),
    /// End a quarantine
    Release(Whom),
    /// Allow a destination for a while
    Grant {
        name: String,
        /// Such as api.example.com or git.example.com:22
        rule: String,
        /// For how long, such as 10m
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        duration: Duration,
        #[command(flatten)]
        change: Change,
    },
    /// Withdraw a grant, and reset the connections that relied on it
    Revoke {
        name: String,
        rule: String,
        #[command(flatten)]
        change: Change,
    },
    /// List the questions that wait for a person
    Approvals(approvals::List),
    /// Grant the rule of a question, and let the connections that wait for it through
    Approve {
        /// The question, as `outgate approvals` lists it
        id: String,
        /// For how long, such as 10m [default: 1h]
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        duration: Option<Duration>,
        #[command(flatten)]
        change: Change,
    },
    /// Refuse a question; the sandbox is told the reason
    Reject {
        /// The question, as `outgate approvals` lists it
        id: String,
        #[command(flatten)]
        change: Change,
    },
    #[command(skip)]
    SetPolicy(SetPolicy),
}

#[derive(clap::Args)]
pub(crate) struct Output {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The flags of every command that changes something.
#[derive(clap::Args)]
pub(crate) struct Change {
    /// Why, for the log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    output: Output,
}

/// Detaching twice is no error, but whoever asks for an open interface must not think it is.
#[derive(Debug)]
struct NothingOpened(String);

impl std::fmt::Display for NothingOpened {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let remedy = "to open a blocked interface, attach it again and detach it with --open";
        write!(out, "{:?} is not attached, so nothing was opened; {remedy}", self.0)
    }
}

impl std::error::Error for NothingOpened {}

/// Exits 1 if the daemon refuses or cannot be reached.
pub(crate) fn run(command: Command, options: &Options) -> anyhow::Result<ExitCode> {
    let registry = &Registry::new(&options.gateway.runtime_dir);
    let client =
        command.sandbox().map_or_else(|| registry.daemon(), |name| registry.gateway_of(name));
    let client = client.acting_for(command.change().map(Change::claim).unwrap_or_default());
    match block_on(perform(command, &client, registry, options)) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) if error.is::<client::Error>() || error.is::<NothingOpened>() => {
            Ok(conclude(Err(error), 1))
        }
        Err(error) => Err(error),
    }
}

async fn perform(
    command: Command,
    client: &Client,
    registry: &Registry,
    options: &Options,
) -> anyhow::Result<()> {
    match command {
        Command::Attach(args) => args.perform(client, options).await,
        Command::SetPolicy(args) => args.perform(client, options).await,
        Command::Detach { name, open, change: Change { output, .. } } => {
            let sandbox = client.detach(&name, open).await?;
            if open && sandbox.is_none() {
                return Err(NothingOpened(name).into());
            }
            let state = if open { "open" } else { "blocked" };
            let done = |it: &Sandbox| format!("{name} is detached; {} is {state}", it.interface);
            output.show(&sandbox, sandbox.as_ref().map_or(format!("{name} was not attached"), done))
        }
        Command::Ps(output) => {
            let (sandboxes, daemon) = tokio::join!(sandboxes(registry), client.gateway());
            let notes =
                ps::notes(daemon.ok(), &options.gateway, sandboxes.as_deref().unwrap_or_default());
            if output.json || sandboxes.is_err() {
                notes.iter().for_each(|note| warn(note));
            }
            let sandboxes = ps::with_status(registry, sandboxes?).await;
            output.show(&sandboxes, ps::table(&sandboxes, &notes, jiff::Timestamp::now()))
        }
        Command::Reload(Change { output, .. }) => {
            let reloaded = client.reload().await?;
            output.show(&reloaded, describe(&reloaded))
        }
        Command::Ca(output) => {
            let bundle = client.ca().await?;
            output.show(&bundle, bundle.pem.trim_end().into())
        }
        Command::Approvals(args) => args.perform(registry).await,
        Command::Approve { id, duration, change } => {
            let approval = Answer::Approve(duration.map(|it| it.as_secs_f64()));
            let question = answer(registry, &id, approval, change.claim()).await?;
            change.output.show(&question, questions::outcome(&question))
        }
        Command::Reject { id, change } => {
            let question = answer(registry, &id, Answer::Reject, change.claim()).await?;
            change.output.show(&question, questions::outcome(&question))
        }
        Command::Quarantine(whom) => whom.perform(client, registry, options, true).await,
        Command::Release(whom) => whom.perform(client, registry, options, false).await,
        Command::Grant { name, rule, duration, change: Change { output, .. } } => {
            let grant = NewGrant {
                rule: one_line_rule(&rule)?,
                seconds: duration.as_secs_f64(),
                reason: None,
            };
            let was_inspected = is_inspected(client, &name).await;
            let sandbox = client.grant(&name, &grant).await?;
            let alone = Policy::compile(&[Source::allow(&grant.rule)]);
            if alone.is_ok_and(|it| it.inspects_anything()) || !was_inspected {
                warn_of_distrust(client, &sandbox).await;
            }
            sandbox.warnings.iter().for_each(|warning| warn(warning));
            let made = sandbox.grants.iter().filter(|it| it.rule == grant.rule);
            let text =
                made.map(|it| format!("{name} is granted {} until {:.0}", it.rule, it.expires));
            output.show(&sandbox, text.collect())
        }
        Command::Revoke { name, rule, change: Change { output, .. } } => {
            let rule = one_line_rule(&rule)?;
            let sandbox = revoke(client, &name, &rule).await?;
            output.show(&sandbox, format!("{name} is no longer granted {rule}"))
        }
    }
}

/// Whether any of the sandbox's TLS is inspected, as far as its gateway can say.
async fn is_inspected(client: &Client, name: &str) -> bool {
    client.ca_for(name).await.is_ok_and(|bundle| bundle.is_some())
}

/// Says so if the sandbox has a host inspected, and nobody has said that it trusts the CA.
async fn warn_of_distrust(client: &Client, sandbox: &Sandbox) {
    if !sandbox.trusts_ca && is_inspected(client, &sandbox.name).await {
        warn(&format!(
            "{} now has a host inspected, which fails unless it trusts the gateway's CA; add what \
             `outgate ca` prints to its trust store or, if `outgate create` made it, create it anew",
            sandbox.name,
        ));
    }
}

/// Those of every gateway, by name.
pub(crate) async fn sandboxes(registry: &Registry) -> Result<Vec<Sandbox>, client::Error> {
    let mut all = everywhere(registry, Client::sandboxes).await?;
    all.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(all)
}

/// Asks the daemon and every on-demand gateway. It is an error if none of them is running.
async fn everywhere<T: Clone>(
    registry: &Registry,
    ask: impl AsyncFn(&Client) -> Result<Vec<T>, client::Error>,
) -> Result<Vec<T>, client::Error> {
    // One that fails or stalls does not keep the rest from being asked. An on-demand gateway may
    // have failed because it was leaving, and is then absent the second time.
    let ask_twice = async |gateway| match ask(gateway).await {
        Err(_) => ask(gateway).await,
        answer => answer,
    };
    let (daemon, others) = (registry.daemon(), registry.on_demand_gateways());
    let (first, mut answers) = tokio::join!(ask(&daemon), join_all(others.iter().map(ask_twice)));
    answers.insert(0, first);
    let is_absent = |answer: &Result<_, _>| matches!(answer, Err(client::Error::NoDaemon(_)));
    if !answers.iter().all(is_absent) {
        answers.retain(|answer| !is_absent(answer));
    }
    Ok(answers.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
}

impl Command {
    /// The sandbox to change, which an on-demand gateway may guard in place of the daemon.
    fn sandbox(&self) -> Option<&str> {
        match self {
            Self::Detach { name, .. } | Self::Grant { name, .. } | Self::Revoke { name, .. } => {
                Some(name)
            }
            Self::Quarantine(whom) | Self::Release(whom) => whom.name.as_deref(),
            Self::SetPolicy(args) => Some(&args.name),
            Self::Attach(_) | Self::Ps(_) | Self::Reload(_) | Self::Ca(_) => None,
            Self::Approvals(_) | Self::Approve { .. } | Self::Reject { .. } => None,
        }
    }

    fn change(&self) -> Option<&Change> {
        match self {
            Self::Detach { change, .. }
            | Self::Reload(change)
            | Self::Grant { change, .. }
            | Self::Revoke { change, .. }
            | Self::Approve { change, .. }
            | Self::Reject { change, .. } => Some(change),
            Self::Quarantine(whom) | Self::Release(whom) => Some(&whom.change),
            Self::Attach(args) => Some(&args.change),
            Self::SetPolicy(args) => Some(&args.change),
            Self::Ps(_) | Self::Ca(_) | Self::Approvals(_) => None,
        }
    }
}

impl Change {
    fn claim(&self) -> Claim {
        Claim::of_this_process(self.reason.clone())
    }
}

/// The API's revocation is idempotent, but a person who mistypes must not think that it worked.
async fn revoke(client: &Client, name: &str, rule: &str) -> anyhow::Result<Sandbox> {
    let grants: Vec<_> = client.sandbox(name).await?.grants.into_iter().map(|it| it.rule).collect();
    let others = if grants.is_empty() { "none".into() } else { grants.join(", ") };
    ensure!(
        grants.iter().any(|granted| granted == rule),
        "{name} has no grant of {rule} (its grants: {others}); `outgate policy set` changes its policy"
    );
    Ok(client.revoke(name, rule).await?)
}

impl Output {
    pub(crate) fn show(&self, value: &impl Serialize, text: String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(value)? } else { text };
        match writeln!(anstream::stdout(), "{text}") {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn describe(reloaded: &Reloaded) -> String {
    let ceiling = reloaded.ceiling_changed.then(|| "the ceiling".to_owned());
    let config = reloaded.config.iter().map(|key| format!("the config's `{key}`"));
    let changed = Vec::from_iter(config.chain(ceiling).chain(reloaded.changed.iter().cloned()));
    let lists = [
        ("changed", &changed),
        ("deleted policies", &reloaded.deleted),
        ("not in force until `outgate daemon --take-over`", &reloaded.needs_take_over),
        ("not in force until a restart", &reloaded.needs_restart),
    ];
    let lines = lists.into_iter().filter(|(_, list)| !list.is_empty());
    let lines = Vec::from_iter(
        lines.map(|(heading, list)| escaped(&format!("{heading}: {}", list.join(", ")))),
    );
    if lines.is_empty() { "nothing changed".into() } else { lines.join("\n") }
}
