//! `outgate run`, `create`, `exec`, `cp` and `rm`.

mod create;
mod denials;
mod exec;
mod flags;

use std::process::ExitCode;

use outgate_common::runtime::block_on;
use outgate_daemon::Options;
use outgate_runner::{Exit, OWN_FAILURE, Registry};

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
    Cp(exec::Cp),
    /// End sandboxes that `run` or `create` made
    Rm(exec::Rm),
}

impl Command {
    /// The exit status when Outgate fails.
    pub(crate) fn failure(&self) -> u8 {
        match self {
            Self::Run(_) | Self::Create(_) | Self::Exec(_) => OWN_FAILURE,
            Self::Cp(_) | Self::Rm(_) => 1,
        }
    }

    pub(crate) fn starts_a_sandbox(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Create(_))
    }

    pub(crate) fn run(self, options: &Options) -> anyhow::Result<ExitCode> {
        let registry = &Registry::new(&options.gateway.runtime_dir);
        match self {
            Self::Run(args) => args.perform(registry, options),
            Self::Create(args) => args.perform(registry, options),
            Self::Exec(args) => block_on(args.perform(registry)),
            Self::Cp(args) => block_on(args.perform(registry)),
            Self::Rm(args) => Ok(args.perform(registry)),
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
        Exit::Code(_) | Exit::Signal(_) => {}
    }
    exit.status().into()
}
