//! `outgate policy check`: each file by itself, with all of its errors, or else its warnings.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jiff::Timestamp;
use outgate_policy::{Errors, Policy, Warnings};
use serde_json::{Value, json};

use super::annotation;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The policies, each checked by itself
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// How to report
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Each finding above its line of the file
    Text,
    /// One JSON object for each file
    Json,
    /// Annotations for GitHub Actions
    Github,
}

enum Outcome {
    Valid(Box<Policy>, Warnings),
    Invalid(Errors),
    Unreadable(anyhow::Error),
}

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut worst = 0;
    for path in &args.files {
        let outcome = Outcome::of(path);
        let status = outcome.status(args.strict);
        worst = worst.max(status);
        let file = path.to_string_lossy();
        match if args.json { Format::Json } else { args.format } {
            Format::Text => outcome.print(&file, status == 0)?,
            Format::Json => {
                writeln!(anstream::stdout(), "{}", outcome.to_json(&file, status == 0))?
            }
            Format::Github => {
                for line in outcome.annotations(&file, status == 0) {
                    writeln!(anstream::stdout(), "{line}")?;
                }
            }
        }
    }
    Ok(worst.into())
}

impl Outcome {
    fn of(path: &Path) -> Self {
        let checked = crate::layers::read(path).and_then(|source| {
            let policy = Policy::compile(std::slice::from_ref(&source))?;
            let warnings = policy.warnings(&source, Timestamp::now());
            Ok(Self::Valid(policy.into(), warnings))
        });
        checked
            .unwrap_or_else(|error| error.downcast().map_or_else(Self::Unreadable, Self::Invalid))
    }

    fn status(&self, strict: bool) -> u8 {
        match self {
            Self::Valid(_, warnings) => (strict && warnings.count() > 0).into(),
            Self::Invalid(_) => 1,
            Self::Unreadable(_) => 2,
        }
    }

    fn print(&self, file: &str, ok: bool) -> std::io::Result<()> {
        let mut err = anstream::stderr();
        let (policy, warnings) = match self {
            Self::Valid(policy, warnings) => (policy, warnings),
            Self::Invalid(errors) => return writeln!(err, "{}\n", errors.coloured()),
            Self::Unreadable(error) => return writeln!(err, "outgate: {error:#}"),
        };
        for warning in &warnings.listed {
            writeln!(err, "{}\n", warning.coloured())?;
        }
        if warnings.unlisted > 0 {
            writeln!(err, "{}\n", unlisted(warnings))?;
        }
        let word = if ok { "ok" } else { "fails --strict" };
        let count = match warnings.count() {
            0 => String::new(),
            1 => " with 1 warning".to_owned(),
            count => format!(" with {count} warnings"),
        };
        let ((allow, deny), mode, hash) = (policy.rule_counts(), policy.mode(), policy.hash());
        let ask = policy.asks_anything().then(|| format!(", {} ask", policy.ask_count()));
        let ask = ask.unwrap_or_default();
        writeln!(
            anstream::stdout(),
            "{file}: {word}{count}, {allow} allow{ask} and {deny} deny rules, mode {mode}, {hash}"
        )
    }

    fn to_json(&self, file: &str, ok: bool) -> Value {
        let failure = |errors| json!({ "file": file, "ok": ok, "errors": errors, "warnings": [] });
        match self {
            Self::Valid(policy, warnings) => json!({
                "file": file,
                "ok": ok,
                "errors": [],
                "warnings": warnings.listed,
                "unlisted_warnings": warnings.unlisted,
                "policy": policy.hash(),
                "mode": policy.mode(),
                "allow": policy.rule_counts().0,
                "ask": policy.ask_count(),
                "deny": policy.rule_counts().1,
            }),
            Self::Invalid(errors) => failure(json!(errors)),
            Self::Unreadable(error) => {
                failure(json!([{ "file": file, "message": format!("{error:#}") }]))
            }
        }
    }

    /// Whatever fails the check is shown as an error.
    fn annotations(&self, file: &str, ok: bool) -> Vec<String> {
        let level = if ok { "warning" } else { "error" };
        match self {
            Self::Valid(_, warnings) => {
                let listed = warnings.listed.iter();
                let rest = (warnings.unlisted > 0).then(|| unlisted(warnings));
                (listed.map(|warning| annotation::at(level, warning.lint, &warning.problem)))
                    .chain(rest.map(|rest| annotation::of_file(level, file, &rest)))
                    .collect()
            }
            Self::Invalid(errors) => {
                let problems = errors.problems().iter();
                problems.map(|problem| annotation::at(level, "invalid policy", problem)).collect()
            }
            Self::Unreadable(error) => {
                vec![annotation::of_file(level, file, &format!("{error:#}"))]
            }
        }
    }
}

fn unlisted(warnings: &Warnings) -> String {
    format!("and {} more warnings", warnings.unlisted)
}
