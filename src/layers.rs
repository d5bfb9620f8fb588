//! The flags that make up a policy, shared by every command that takes one.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Context;
use outgate_api::control::Layer;
use outgate_daemon::PresetFolder;
use outgate_policy::{MAX_FILE_BYTES, Mode, Policy, Source};

use crate::flags::one_of;

/// The layers of one policy. They add up, and any deny wins.
#[derive(clap::Args)]
pub(crate) struct Layers {
    /// A policy file; several add up
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    #[command(flatten)]
    rules: Rules,
}

/// The layers that are written on the command line itself.
#[derive(clap::Args)]
pub(crate) struct Rules {
    /// Allow a destination, such as api.example.com, '*.example.com' or git.example.com:22
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Deny a destination, whatever allows it
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// What becomes of traffic that no rule names
    #[arg(long, value_parser = one_of(Mode::ALL, Mode::as_str, Mode::message))]
    mode: Option<Mode>,
}

impl Layers {
    /// Reads the files. Nothing is checked until the sources are compiled.
    pub(crate) fn sources(&self) -> anyhow::Result<Vec<Source>> {
        let mut sources = self.policy.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        let Rules { allow, deny, mode } = &self.rules;
        sources.extend(allow.iter().map(|rule| with_presets(Source::allow(rule))));
        sources.extend(deny.iter().map(|rule| with_presets(Source::deny(rule))));
        sources.extend(mode.map(Source::mode));
        Ok(sources)
    }

    /// The layers as they are now, checked, for a gateway. It must not follow the files: they may lie
    /// in a folder that the sandbox can write.
    pub(crate) fn snapshot(&self) -> anyhow::Result<Vec<Layer>> {
        let sources = self.sources()?;
        Policy::compile(&sources)?;
        let files = sources.iter().take(self.policy.len()).map(text_layer);
        Ok(files.chain(self.rules.layers()).collect())
    }

    /// Like [`Self::snapshot`], but in audit mode whatever the files say. One more layer could not
    /// do that, since `enforce` wins among layers.
    pub(crate) fn audited(&self) -> anyhow::Result<Vec<Layer>> {
        Ok(vec![Layer::Text(Policy::compile(&self.sources()?)?.to_yaml(Mode::Audit))])
    }
}

impl Rules {
    pub(crate) fn layers(&self) -> impl Iterator<Item = Layer> {
        let allow = self.allow.iter().cloned().map(Layer::Allow);
        allow.chain(self.deny.iter().cloned().map(Layer::Deny)).chain(self.mode.map(Layer::Mode))
    }
}

/// A file's content, for a gateway that is not to read the file itself.
pub(crate) fn text_layer(file: &Source) -> Layer {
    Layer::Text(file.text().unwrap_or_default().into())
}

/// Reads a policy file and its presets.
pub(crate) fn read(path: impl AsRef<Path>) -> anyhow::Result<Source> {
    let path = path.as_ref();
    let bytes = outgate_common::file::read(path, MAX_FILE_BYTES)
        .with_context(|| format!("cannot read the policy {}", path.display()))?;
    Ok(with_presets(Source::file(&path.to_string_lossy(), &bytes)?))
}

/// Says where the operator's presets are, for every policy that this process goes on to read.
pub(crate) fn use_preset_folder(path: &Path) {
    FOLDER.get_or_init(|| PresetFolder(path.into()));
}

/// Gives a source the presets that it names, as they are now.
pub(crate) fn with_presets(source: Source) -> Source {
    match FOLDER.get() {
        Some(folder) => source.with_presets(folder, &[]),
        None => source,
    }
}

static FOLDER: OnceLock<PresetFolder> = OnceLock::new();
