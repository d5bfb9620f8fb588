//! The `outgate` command: arguments in, text out.

mod cni;
mod control;
mod demo;
mod doctor;
mod gateway;
mod image;
mod lasting;
mod log;
mod manual;
mod options;
mod policy;
mod run;
mod secrets;
mod text;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::options::{Options, Settings};

/// An egress firewall for AI-agent sandboxes.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a sandbox that reaches only what its policy allows
    ///
    /// Exits as the command does, with 124 after --timeout, and with 125 if Outgate itself fails.
    Run(Box<run::Once>),
    #[command(flatten)]
    Lasting(lasting::Command),
    /// Guard the sandboxes of this host until SIGTERM
    Daemon,
    #[command(flatten)]
    Control(control::Command),
    /// Install or remove the CNI plugin on a node
    #[command(subcommand)]
    Cni(cni::install::Command),
    /// Guard a container as its OCI hook, at createRuntime and poststop
    OciHook(cni::hook::Args),
    /// Check, explain and set policies
    Policy(policy::Args),
    /// Pull, list and prune container images
    Image(image::Args),
    /// Show the audit journal
    Log(log::Args),
    /// Watch sandboxes, destinations, rates and denials live
    Top(top::Args),
    /// Check that this machine can run Outgate, and say how to fix it
    Doctor(doctor::Args),
    /// Watch a sandbox meet the firewall, in a sealed network
    Demo(demo::Args),
    #[command(flatten)]
    Manual(manual::Command),
}

fn main() -> ExitCode {
    if let Some(outcome) =
        gateway::run_as_child().or_else(lasting::run_as_janitor).or_else(cni::run_as_plugin)
    {
        return conclude(outcome, 1);
    }
    let Cli { command, settings } = parse();
    let failure = match &command {
        Command::Lasting(command) => command.failure(),
        Command::Run(_) => run::OWN_FAILURE,
        Command::Daemon => 1,
        // A shell that is starting must not trip over a bad config file.
        Command::Manual(command) => return conclude(manual::run(command), 2),
        _ => 2,
    };
    conclude(Options::resolve(settings).and_then(|options| dispatch(command, &options)), failure)
}

fn dispatch(command: Command, options: &Options) -> anyhow::Result<ExitCode> {
    policy::use_preset_folder(&options.gateway.preset_dir);
    match command {
        Command::Run(args) => run::run(*args, options),
        Command::Lasting(command) => lasting::run(command, options),
        Command::Daemon => gateway::run_daemon(options),
        Command::Control(command) => control::run(command, options),
        Command::Cni(command) => cni::install::run(&command, options),
        Command::OciHook(args) => cni::hook::run(args, options),
        Command::Policy(args) => policy::run(args, options),
        Command::Image(args) => image::run(args, options),
        Command::Log(args) => log::run(args, options),
        Command::Top(args) => top::run(args, options),
        Command::Doctor(args) => doctor::run(args, options),
        Command::Demo(args) => demo::run(args),
        Command::Manual(command) => manual::run(&command),
    }
}

fn conclude(outcome: anyhow::Result<ExitCode>, failure: u8) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        let cause = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        if cause == Some(std::io::ErrorKind::BrokenPipe) && error.chain().count() == 1 {
            // Our reader has seen enough, as `head` does.
            return ExitCode::from(failure);
        }
        match error.downcast_ref::<outgate_policy::Errors>() {
            Some(errors) => anstream::eprintln!("{}", errors.coloured()),
            None => anstream::eprintln!("outgate: {error:#}"),
        }
        ExitCode::from(failure)
    })
}

fn parse() -> Cli {
    // Finishing every command takes milliseconds, and only help and errors show it.
    let parsed = Cli::command().try_get_matches();
    let matches = parsed.unwrap_or_else(|_| finish(Cli::command()).get_matches());
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// Hands the global options down to every command.
fn finish(mut command: clap::Command) -> clap::Command {
    command.build();
    tidy_help(command)
}

/// Every command takes the gateway's options, but only those that start one list them all.
fn tidy_help(command: clap::Command) -> clap::Command {
    let listed: &[_] = match command.get_name() {
        "run" | "create" | "daemon" => return command,
        "explain" | "test" => &["ceiling", "preset_dir", "public_range"],
        "hash" => &["ceiling", "policy_dir", "preset_dir"],
        "import" | "presets" => &["preset_dir"],
        _ => &[],
    };
    let tidy = |arg: clap::Arg| {
        let is_noise = arg.get_help_heading() == Some(options::HEADING)
            && !listed.contains(&arg.get_id().as_str());
        if is_noise { arg.hide(true) } else { arg }
    };
    command.mut_args(tidy).mut_subcommands(tidy_help)
}

fn warn(warning: &str) {
    anstream::eprintln!("outgate: warning: {}", text::escaped(warning));
}

/// Runs `work` on this thread. Nothing in the command itself needs more.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A thread that still waits for standard input must not keep us.
    runtime.shutdown_background();
    outcome
}
