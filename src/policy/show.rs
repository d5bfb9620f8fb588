//! `outgate policy show`: the policy that a record names.

use std::io::Write;
use std::process::ExitCode;

use outgate_authoring::Archive;
use outgate_daemon::Options;
use serde_json::json;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The `policy` of a record, or enough of its first digits to tell it from the others
    hash: String,
    /// Print JSON: the hash, the normalised rules and the YAML
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args, options: &Options) -> anyhow::Result<ExitCode> {
    let archive = Archive::beside(&options.audit_dir());
    let hash = archive.complete(&args.hash)?;
    let policy = archive.load(&hash)?;
    let yaml = format!("# {hash}\n{}", policy.to_yaml(policy.mode()));
    if args.json {
        writeln!(std::io::stdout(), "{}", json!({"policy": hash, "rules": policy, "yaml": yaml}))?;
    } else {
        write!(std::io::stdout(), "{yaml}")?;
    }
    Ok(ExitCode::SUCCESS)
}
