//! `outgate policy`: questions about a policy that need no sandbox and send nothing.

mod annotation;
mod authoring;
mod check;
mod diff;
mod explain;
mod neighbours;
mod objection;
mod presets;
mod show;
mod test;

use std::io::Write;
use std::process::ExitCode;

use outgate_daemon::Options;

use crate::control;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Find the errors in policy files, and warn of risky or idle rules
    ///
    /// Exits 0 without errors, 1 with errors (or with warnings, under --strict), and 2 if a file cannot be read.
    Check(check::Args),
    /// Say what a change to a policy makes reachable and unreachable
    ///
    /// Exits 1 if the new policy allows more or asks about what was denied, 0 if it does not, and 2 if either cannot be used.
    Diff(diff::Args),
    /// Say what a policy does with a destination, and why; sends nothing
    ///
    /// Exits 0 if it passes, 1 if it is denied or a person is asked, and 2 if the policy or the target is invalid.
    Explain(Box<explain::Args>),
    /// Print a policy made from another tool's rules
    ///
    /// It never allows more than they did. What was dropped or changed is listed on stderr.
    /// Exits 2 if the file cannot be understood, or if nothing that it allows could be kept.
    Import(authoring::Import),
    /// Run the `tests` of policy files; sends nothing
    ///
    /// Exits 0 if all pass, 1 if one fails or a policy is invalid, and 2 if a file cannot be read.
    Test(test::Args),
    /// List the presets, with what each lets out
    Presets(presets::Args),
    /// Print a JSON Schema of policy files, for editors
    Schema {
        /// Changes nothing: the schema is JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the hash that a daemon reports once it runs this policy folder, ceiling and `kubernetes` section
    Hash {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a starting policy from a project's remotes, lock files and package configuration
    ///
    /// Runs nothing and sends nothing. Exits 2 if the folder cannot be read.
    Init(authoring::Init),
    /// Print the narrowest policy that covers what the journal says was used
    Learn(authoring::Learn),
    /// List the recorded attempts that a policy would have judged otherwise
    Replay(authoring::Replay),
    /// Print the policy that a record names by its hash
    Show(show::Args),
    /// Replace the policy of one of the daemon's sandboxes; its grants stay
    Set(control::SetPolicy),
}

impl Args {
    /// Whether it only asks a gateway or the journal.
    pub(crate) fn needs_only_folders(&self) -> bool {
        matches!(self.command, Command::Set(_) | Command::Show(_))
    }
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::Check(args) => check::run(&args),
        Command::Diff(args) => diff::run(&args, options),
        Command::Explain(args) => explain::run(&args, options),
        Command::Import(args) => args.run(options),
        Command::Test(args) => test::run(&args, options),
        Command::Presets(args) => presets::run(&args, options),
        Command::Schema { .. } => {
            anstream::stdout().write_all(outgate_policy::SCHEMA.as_bytes())?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Hash { json } => {
            let hash = outgate_daemon::hash_policies(&options.gateway)?;
            let line = if json { serde_json::json!({"policies": hash}).to_string() } else { hash };
            writeln!(anstream::stdout(), "{line}")?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Init(args) => args.run(),
        Command::Learn(args) => args.run(options),
        Command::Replay(args) => args.run(options),
        Command::Show(args) => show::run(&args, options),
        Command::Set(args) => control::run(control::Command::SetPolicy(args), options),
    }
}
