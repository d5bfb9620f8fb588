//! Shell completions and man pages, both drawn from the command line's own definition.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::Cli;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the script that completes outgate's commands in a shell
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Write a man page for each command
    #[command(hide = true)]
    Man {
        /// An existing folder
        folder: PathBuf,
    },
}

pub(crate) fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut without_hidden(), "outgate", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::Man { folder } => {
            let command = crate::finish(without_hidden().disable_help_subcommand(true));
            write_pages(&command, folder)
                .with_context(|| format!("cannot write man pages in {}", folder.display()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The generators of completions would offer hidden commands too.
fn without_hidden() -> clap::Command {
    let whole = Cli::command();
    clap::Command::new("outgate")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
        .subcommand_required(true)
}

fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    let source = concat!("Outgate ", env!("CARGO_PKG_VERSION"));
    let page = Man::new(command.clone()).date(source).source(source).manual("Outgate manual");
    page.generate_to(folder)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}
