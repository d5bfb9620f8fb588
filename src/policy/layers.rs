//! The flags that make up a policy, shared by every command that takes one.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use outgate_api::control::Layer;
use outgate_policy::{MAX_FILE_BYTES, Mode, Policy, Source};

use super::presets::with_presets;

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

/// The hash of the policy in one file.
pub(crate) fn hash_of(path: impl AsRef<Path>) -> anyhow::Result<String> {
    Ok(Policy::compile(&[read(path)?])?.hash().to_string())
}

/// Reads a policy file and its presets. If it is too large, the error is an [`outgate_policy::Errors`].
pub(crate) fn read(path: impl AsRef<Path>) -> anyhow::Result<Source> {
    let path = path.as_ref();
    let mut bytes = Vec::new();
    // One byte more than fits is enough to refuse a file, even an endless one.
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the policy {}", path.display()))?;
    Ok(with_presets(Source::file(&path.to_string_lossy(), &bytes)?))
}

/// A flag whose values are one of the policy's closed lists.
pub(super) fn one_of<T: Copy + Send + Sync + 'static>(
    all: &'static [T],
    spell: fn(T) -> &'static str,
    describe: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let values = all.iter().map(|&value| PossibleValue::new(spell(value)).help(describe(value)));
    PossibleValuesParser::new(values).try_map(move |text| {
        all.iter().copied().find(|&value| spell(value) == text).ok_or("unknown value")
    })
}
