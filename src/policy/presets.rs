//! `outgate policy presets`: the built-in presets and the operator's.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use outgate_daemon::Options;
use outgate_daemon::PresetFolder;
use outgate_policy::{Policy, Preset, PresetStore, Source};
use serde_json::json;

use crate::layers::with_presets;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Show this preset only, with its rules
    name: Option<String>,
    /// Print one JSON object for each preset, with its rules
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args, options: &Options) -> anyhow::Result<ExitCode> {
    let folder = PresetFolder(options.gateway.preset_dir.clone());
    let is_wanted = |name: &str| {
        let family = name.split('@').next();
        args.name.as_deref().is_none_or(|wanted| wanted == name || Some(wanted) == family)
    };
    let built_in = Preset::built_in().map(|preset| (preset.name().to_owned(), Some(preset)));
    let own = folder.names().map_err(|error| anyhow!(error))?.into_iter().map(|name| (name, None));
    let presets: Vec<_> = built_in.chain(own).filter(|(name, _)| is_wanted(name)).collect();
    ensure!(!presets.is_empty(), "no preset has that name; `outgate policy presets` lists them");

    let (mut out, mut status) = (anstream::stdout().lock(), ExitCode::SUCCESS);
    for (name, built_in) in presets {
        let is_built_in = built_in.is_some();
        let summary = built_in.map_or_else(|| folder.read(&name), Ok).and_then(|preset| {
            let summary = preset.summary();
            // A sound file is still of no use under a name that a policy cannot give.
            let usable =
                || Policy::compile(&[with_presets(Source::deny(&format!("preset:{name}")))]);
            summary.and_then(|summary| usable().map(|_| summary)).map_err(|it| it.to_string())
        });
        match summary {
            Ok(summary) if args.json => {
                let mut object = json!(summary);
                (object["name"], object["built_in"]) = (json!(name), json!(is_built_in));
                writeln!(out, "{object}")?;
            }
            Ok(summary) => {
                let owner = if is_built_in { "built in" } else { "the operator's" };
                let list = if summary.deny_only { ", for deny only" } else { "" };
                writeln!(out, "{name} ({owner}{list})\n  {}", summary.note)?;
                for rule in summary.rules.iter().filter(|_| args.name.is_some()) {
                    writeln!(out, "  - {rule}")?;
                }
            }
            Err(error) => {
                status = ExitCode::FAILURE;
                if args.json {
                    writeln!(
                        out,
                        "{}",
                        json!({ "name": name, "built_in": false, "error": error })
                    )?;
                } else {
                    writeln!(anstream::stderr(), "{error}\n")?;
                }
            }
        }
    }
    Ok(status)
}
