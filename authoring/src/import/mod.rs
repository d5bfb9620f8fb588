//! Another tool's rules as a policy that allows no more than they did.
//!
//! Each format is read into a `RuleList`, a list in which the first match decides. `unordered` turns
//! that into allows and denies whose order does not matter.

mod cilium;
mod document;
mod e2b;
mod ecosystems;
mod gh_aw;
mod list;
mod place;
mod plan;
mod sandbox_runtime;
mod smokescreen;
mod squid;
mod unordered;

use std::path::Path;

use anyhow::{Context, ensure};
use outgate_common::text::escaped;
use outgate_policy::{MAX_FILE_BYTES, PresetStore, Source};
use serde_json::json;

use self::plan::RuleList;
use crate::draft::Draft;

/// A tool whose rules can be imported.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "`description` describes each")]
pub enum Format {
    List,
    Squid,
    Smokescreen,
    Cilium,
    E2b,
    SandboxRuntime,
    GhAw,
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::List,
        Self::Squid,
        Self::Smokescreen,
        Self::Cilium,
        Self::E2b,
        Self::SandboxRuntime,
        Self::GhAw,
    ];

    /// Its name after `--from`.
    pub fn as_str(self) -> &'static str {
        self.words().0
    }

    /// What a file of this format is.
    pub fn description(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::List => ("list", "Destinations, parted by lines, commas or spaces"),
            Self::Squid => ("squid", "A squid.conf"),
            Self::Smokescreen => ("smokescreen", "A Smokescreen egress ACL"),
            Self::Cilium => ("cilium", "CiliumNetworkPolicy manifests"),
            Self::E2b => ("e2b", "The options of an E2B sandbox, as JSON"),
            Self::SandboxRuntime => ("sandbox-runtime", "The settings of sandbox-runtime (srt)"),
            Self::GhAw => ("gh-aw", "A GitHub agentic workflow"),
        }
    }
}

/// Converts a file. `select` names the ACL, service or policy that stands for the sandbox. The
/// draft's footer lists what was dropped or changed.
pub fn convert(
    path: &Path,
    from: Format,
    select: Option<&str>,
    presets: &dyn PresetStore,
) -> anyhow::Result<Draft> {
    let (file, format) = (path.to_string_lossy(), from.as_str());
    let failed = || format!("cannot import {file} as {format}");
    // Errors quote the file, which may hold anything.
    let harmless = |error: anyhow::Error| {
        let lines: Vec<_> = format!("{error:#}").lines().map(|l| escaped(l).to_string()).collect();
        anyhow::anyhow!(lines.join("\n"))
    };
    let converted = plan(path, from, select, presets).and_then(unordered::draft);
    let (mut draft, notes) = converted.map_err(harmless).with_context(failed)?;

    let selected = select.iter().map(|name| format!(", for {name}")).collect::<String>();
    draft.header = vec![format!("Imported from {file} ({format}{selected}).")];
    draft.footer = notes.iter().map(ToString::to_string).collect();
    draft.report = json!({ "from": format, "file": file, "select": select, "notes": notes });
    Ok(draft)
}

fn plan(
    path: &Path,
    from: Format,
    select: Option<&str>,
    presets: &dyn PresetStore,
) -> anyhow::Result<RuleList> {
    ensure!(
        select.is_none() || matches!(from, Format::Squid | Format::Smokescreen | Format::Cilium),
        "this format holds one policy, so there is nothing for --select to choose"
    );
    let (name, text) = (path.to_string_lossy(), read(path)?);
    match from {
        Format::List => list::plan(&text),
        Format::Squid => squid::plan(path, &text, select),
        Format::Smokescreen => smokescreen::plan(&document::parse(&name, &text)?, select),
        Format::Cilium => cilium::plan(&document::parse_all(&name, &text)?, select),
        Format::E2b => e2b::plan(&document::parse(&name, &text)?),
        Format::SandboxRuntime => sandbox_runtime::plan(&document::parse(&name, &text)?),
        Format::GhAw => gh_aw::plan(&name, &text, presets),
    }
}

/// A file's text, with the encodings and the size limit of a policy.
fn read(path: &Path) -> anyhow::Result<String> {
    let bytes = outgate_common::file::read(path, MAX_FILE_BYTES)
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Source::file(&path.to_string_lossy(), &bytes)?.text().unwrap_or_default().to_owned())
}
