//! Sandboxes that last over many commands: `create`, `exec`, `cp` and `rm`.
//!
//! A keeper process holds each one. The other three commands are its clients.

mod client;
mod create;
mod home;
mod janitor;
mod keeper;
mod step;

use std::process::ExitCode;

pub(crate) use self::home::{gateway_of, private_gateways};
pub(crate) use self::janitor::run_as_janitor;
use crate::options::Options;
use crate::run::OWN_FAILURE;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a sandbox that lasts over many commands, and print its name
    Create(Box<create::Args>),
    /// Run a command in a lasting sandbox
    ///
    /// Exits as the command does, with 124 after --timeout, and with 125 if Outgate itself fails.
    Exec(client::Exec),
    /// Copy files into or out of a lasting sandbox
    Cp(client::Cp),
    /// End lasting sandboxes
    Rm(client::Rm),
}

impl Command {
    /// The exit status when Outgate fails.
    pub(crate) fn failure(&self) -> u8 {
        match self {
            Self::Create(_) | Self::Exec(_) => OWN_FAILURE,
            Self::Cp(_) | Self::Rm(_) => 1,
        }
    }
}

pub(crate) fn run(command: Command, options: &Options) -> anyhow::Result<ExitCode> {
    let runtime_dir = &options.listen.runtime_dir;
    match command {
        Command::Create(args) => create::run(*args, options),
        Command::Exec(args) => crate::block_on(args.perform(runtime_dir)),
        Command::Cp(args) => crate::block_on(args.perform(runtime_dir)),
        Command::Rm(args) => Ok(args.perform(runtime_dir)),
    }
}
