//! The commands for sandboxes that Outgate starts itself.

mod copy;
pub(crate) mod create;
mod denials;
mod exec;
pub(crate) mod flags;
mod jobs;
mod lifecycle;
mod prompt;
mod snapshots;
mod worktree;

use std::process::ExitCode;

use outgate_common::runtime::block_on;
use outgate_daemon::Options;
use outgate_runner::{Exit, OWN_FAILURE, Registry, Snapshots};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a command in a sandbox that reaches only what its policy allows
    ///
    /// Exits as the command does, with 124 after --timeout, and with 125 if Outgate itself fails.
    Run(Box<create::Run>),
    /// Start a sandbox that stays for many commands, and print its name
    Create(Box<create::Create>),
    /// Run a command in a sandbox
    ///
    /// Exits as the command does, with 124 after --timeout, and with 125 if Outgate itself fails.
    Exec(exec::Exec),
    /// Copy files into or out of a sandbox
    Cp(copy::Cp),
    /// List the jobs that `exec --detach` has started in a sandbox
    Jobs(jobs::Jobs),
    /// Print a job's output until it ends, and exit as it does
    Follow(jobs::Follow),
    /// Kill a job and all that it has started
    Kill(jobs::Kill),
    /// Reach ports in a sandbox from the host, until interrupted
    Forward(lifecycle::Forward),
    /// Stop a sandbox's processes where they are, until `resume`
    Pause(lifecycle::Pause),
    /// Let a paused sandbox go on
    Resume(lifecycle::Pause),
    /// Move a sandbox's time limit
    Extend(lifecycle::Extend),
    /// Keep a sandbox's files, so that others can start from them with --image snapshot:TAG
    Snapshot(snapshots::Take),
    /// List or remove snapshots
    Snapshots(snapshots::Manage),
    /// End sandboxes that `run` or `create` made
    Rm(lifecycle::Rm),
}

impl Command {
    /// The exit status when Outgate fails.
    pub(crate) fn failure(&self) -> u8 {
        match self {
            Self::Run(_) | Self::Create(_) | Self::Exec(_) | Self::Follow(_) => OWN_FAILURE,
            _ => 1,
        }
    }

    pub(crate) fn starts_a_sandbox(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Create(_))
    }

    fn reason(&self) -> Option<String> {
        let why = match self {
            Self::Run(args) => &args.why,
            Self::Create(args) => &args.why,
            Self::Pause(args) | Self::Resume(args) => &args.why,
            Self::Extend(args) => &args.why,
            Self::Snapshot(args) => &args.why,
            Self::Rm(args) => &args.why,
            Self::Kill(args) => &args.why,
            _ => return None,
        };
        why.reason.clone()
    }

    pub(crate) fn run(self, options: &Options) -> anyhow::Result<ExitCode> {
        let registry = &Registry::new(&options.gateway.runtime_dir).because(self.reason());
        let done = |()| ExitCode::SUCCESS;
        match self {
            Self::Run(args) => args.perform(registry, options),
            Self::Create(args) => args.perform(registry, options),
            Self::Exec(args) => block_on(args.perform(registry)),
            Self::Cp(args) => block_on(args.perform(registry)),
            Self::Jobs(args) => block_on(args.perform(registry)).map(done),
            Self::Follow(args) => block_on(args.perform(registry)),
            Self::Kill(args) => block_on(args.perform(registry)).map(done),
            Self::Forward(args) => block_on(args.perform(registry)).map(done),
            Self::Pause(args) => block_on(args.perform(registry, true)).map(done),
            Self::Resume(args) => block_on(args.perform(registry, false)).map(done),
            Self::Extend(args) => block_on(args.perform(registry)).map(done),
            Self::Snapshot(args) => block_on(args.perform(registry)).map(done),
            Self::Snapshots(args) => args.perform(&Snapshots::new(&options.gateway.state_dir)),
            Self::Rm(args) => block_on(args.perform(registry)),
        }
    }
}

/// Our exit status for a command's, with a word on those that the command did not choose.
fn status_of(exit: Exit) -> ExitCode {
    match exit {
        Exit::TimedOut => anstream::eprintln!("outgate: the command ran past --timeout"),
        Exit::OutOfMemory => {
            anstream::eprintln!("outgate: the command ran out of memory; --memory raises the limit")
        }
        Exit::TtlExpired => anstream::eprintln!(
            "outgate: the sandbox's --ttl ended the command; `outgate extend` moves that limit"
        ),
        Exit::Removed => {
            anstream::eprintln!("outgate: the sandbox has ended, and the command with it")
        }
        Exit::Code(_) | Exit::Signal(_) => {}
    }
    exit.status().into()
}
