//! Reading the config for a command, and `outgate config check`.

use std::path::PathBuf;
use std::process::ExitCode;

use outgate_audit::read_through_daemon;
use outgate_common::text::escaped;
use outgate_daemon::{Findings, Options, Settings, check_config};

use crate::layers;
use crate::output::{print_whole, warn};
use crate::processes::check_exporter;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Find whatever in the config, or in the files that it names, would stop the daemon
    ///
    /// Starts nothing and changes nothing. Exits 1 with errors, and 0 without.
    Check {
        /// The file to check [default: the one that --config names]
        file: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub(crate) fn run(self, settings: Settings) -> anyhow::Result<ExitCode> {
        let Self::Check { file, json } = self;
        let findings = check(file.into_iter().fold(settings, Settings::with_config));
        let lines = |kind, all: &[String]| {
            // The errors of a YAML file say what they are themselves.
            let line = |it: &String| {
                if it.starts_with(kind) { format!("{it}\n") } else { format!("{kind}{it}\n") }
            };
            all.iter().map(line).collect::<String>()
        };
        let verdict =
            if findings.errors.is_empty() { "the daemon can start with this config\n" } else { "" };
        let text = match json {
            true => serde_json::to_string(&findings)? + "\n",
            false => {
                lines("error: ", &findings.errors)
                    + &lines("warning: ", &findings.warnings)
                    + verdict
            }
        };
        print_whole(&text)
            .map(|success| if findings.errors.is_empty() { success } else { ExitCode::FAILURE })
    }
}

pub(crate) fn check(settings: Settings) -> Findings {
    match Options::resolve(settings) {
        Ok(options) => check_config(&options, check_exporter),
        Err(error) => Findings { errors: vec![format!("{error:#}")], warnings: Vec::new() },
    }
}

pub(crate) fn read(settings: &Settings) -> anyhow::Result<Options> {
    Options::resolve(settings.clone()).inspect(prepare)
}

/// Like [`read`], for a command that someone who may not read the file can run through the daemon.
pub(crate) fn read_if_open(settings: &Settings) -> anyhow::Result<Options> {
    if Options::is_closed(settings) { read_or_folders(settings) } else { read(settings) }
}

fn prepare(options: &Options) {
    layers::use_preset_folder(&options.gateway.preset_dir);
    read_through_daemon(&options.gateway.runtime_dir);
}

/// Like [`read`], but makes do with the state and runtime folders if the file is invalid or closed.
pub(crate) fn read_or_folders(settings: &Settings) -> anyhow::Result<Options> {
    Options::resolve(settings.clone()).inspect(prepare).or_else(|error| {
        let options = Options::resolve_folders(settings.clone())?;
        read_through_daemon(&options.gateway.runtime_dir);
        if Options::is_closed(settings) {
            return Ok(options);
        }
        let cause = first_line(&format!("{error:#}"));
        warn(&format!(
            "only the config's folders are used, since `outgate config check` fails: {cause}"
        ));
        Ok(options)
    })
}

/// A finding without the lines that quote its file.
pub(crate) fn first_line(finding: &str) -> String {
    escaped(finding.lines().next().unwrap_or_default().trim_start_matches("error: "))
}
