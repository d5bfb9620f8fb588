//! The flags that make up a policy, shared by every command that takes one.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, bail};
use outgate_api::client::Client;
use outgate_api::control::Layer;
use outgate_common::runtime::block_on;
use outgate_daemon::{Options, PresetFolder, named_policy};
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
    /// Hold connections to a destination until a person approves or rejects them
    #[arg(long, value_name = "RULE")]
    ask: Vec<String>,
    /// Deny a destination, whatever allows it
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// What becomes of traffic that no rule names
    #[arg(long, value_parser = one_of(Mode::ALL, Mode::as_str, Mode::message))]
    mode: Option<Mode>,
}

/// The same for a new sandbox, whose gateway also has policies by name.
#[derive(clap::Args)]
pub(crate) struct SandboxLayers {
    /// A policy file, or the name of one in --policy-dir; several add up
    #[arg(long, value_name = "FILE|NAME")]
    policy: Vec<PathBuf>,
    #[command(flatten)]
    rules: Rules,
}

impl Layers {
    /// Reads the files. Nothing is checked until the sources are compiled.
    pub(crate) fn sources(&self) -> anyhow::Result<Vec<Source>> {
        let files = self.policy.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        Ok(files.into_iter().chain(self.rules.sources()).collect())
    }
}

impl SandboxLayers {
    /// The layers, checked, for a gateway. It follows the files of its policy folder, so that a rollout
    /// reaches the sandbox. Others are taken as they are now, since the sandbox may be able to write them.
    pub(crate) fn for_gateway(&self, options: &Options) -> anyhow::Result<Vec<Layer>> {
        let (layers, _) = self.compile(options)?;
        Ok(layers.into_iter().chain(self.rules.layers()).collect())
    }

    /// The layers as they are now, in audit mode whatever the files say. One more layer could not do
    /// that, since `enforce` wins among layers.
    pub(crate) fn audited(&self, options: &Options) -> anyhow::Result<Vec<Layer>> {
        Ok(vec![Layer::Text(self.compile(options)?.1.to_yaml(Mode::Audit))])
    }

    /// Allows every request to `host` by a request rule, so that each is read and recorded.
    pub(crate) fn inspect(&mut self, host: &str) {
        self.rules.allow.push(format!(
            "{{host: {}, http: [{{path: /**}}]}}",
            outgate_policy::yaml_string(host)
        ));
    }

    /// Also returns a layer for each `--policy`.
    fn compile(&self, options: &Options) -> anyhow::Result<(Vec<Layer>, Policy)> {
        let mut folder = PathBuf::new();
        if !self.policy.is_empty() {
            folder =
                block_on(async { io::Result::Ok(policy_dir(&options.client(), options).await) })?;
        }
        let find = |policy: &PathBuf| {
            let named = as_name(policy).map(|name| named_policy(&folder, name));
            let path = match named {
                Some(named) if policy.is_file() && named.exists() => bail!(
                    "--policy {0} could be ./{0} or {1}; give one of those",
                    policy.display(),
                    named.display()
                ),
                Some(named) if !policy.exists() || policy.is_dir() => named,
                Some(_) | None => policy.clone(),
            };
            let source = read(&path)?;
            Ok((name_in(&folder, &path).map_or_else(|| text_layer(&source), Layer::Name), source))
        };
        let (layers, mut sources): (Vec<_>, Vec<_>) =
            self.policy.iter().map(find).collect::<anyhow::Result<_>>()?;
        sources.extend(self.rules.sources());
        Ok((layers, Policy::compile(&sources)?))
    }
}

impl Rules {
    fn sources(&self) -> impl Iterator<Item = Source> {
        let allow = self.allow.iter().map(|rule| Source::allow(rule));
        let ask = self.ask.iter().map(|rule| Source::ask(rule));
        let rules = allow.chain(ask).chain(self.deny.iter().map(|rule| Source::deny(rule)));
        rules.map(with_presets).chain(self.mode.map(Source::mode))
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = Layer> {
        let allow = self.allow.iter().cloned().map(Layer::Allow);
        let ask = self.ask.iter().cloned().map(Layer::Ask);
        let deny = self.deny.iter().cloned().map(Layer::Deny);
        allow.chain(ask).chain(deny).chain(self.mode.map(Layer::Mode))
    }
}

/// The value of `--policy` as a name, unless it looks like a path.
pub(crate) fn as_name(policy: &Path) -> Option<&str> {
    let has_extension =
        policy.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|it| end == *it));
    policy.to_str().filter(|text| !text.contains('/') && !has_extension)
}

/// The name by which the file at `path` is known in the policy folder, if it is one of that folder's.
pub(crate) fn name_in(folder: &Path, path: &Path) -> Option<String> {
    let name = path.file_stem()?.to_str().filter(|name| !name.starts_with('.'))?;
    (path.canonicalize().ok()? == named_policy(folder, name).canonicalize().ok()?)
        .then(|| name.into())
}

/// The policy folder of `gateway` if that is running, and otherwise the config's.
pub(crate) async fn policy_dir(gateway: &Client, options: &Options) -> PathBuf {
    let theirs = gateway.gateway().await.ok().and_then(|gateway| gateway.policy_dir);
    theirs.unwrap_or_else(|| options.gateway.policy_dir.clone())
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
