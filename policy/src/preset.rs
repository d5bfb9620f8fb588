//! Named lists of rules: those that are built in, and the operator's own.

use serde::{Deserialize, Serialize};

use crate::errors::{Errors, Flaw};
use crate::yaml;

/// The text of one version of a preset, not yet checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    pub(crate) name: String,
    pub(crate) file: String,
    pub(crate) text: String,
}

/// Where the operator's presets are kept. Errors are text for people.
pub trait PresetStore {
    /// The name of each, as `NAME` or `NAME@N`.
    fn names(&self) -> Result<Vec<String>, String>;
    /// Reads one of those.
    fn read(&self, name: &str) -> Result<Preset, String>;
}

impl Preset {
    /// The preset `name`, from the bytes of `file`.
    pub fn new(name: &str, file: &str, bytes: &[u8]) -> Result<Self, Errors> {
        Ok(Self { name: name.into(), file: file.into(), text: yaml::decode(file, bytes)? })
    }

    /// Every version of every built-in preset.
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.iter().map(|&(name, text)| Self {
            name: name.into(),
            file: format!("preset:{name}"),
            text: text.into(),
        })
    }

    /// `NAME@N`, or `NAME` for one of the operator's that has no version.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The preset that `wanted` stands for: that very name, or else its highest version.
    pub(crate) fn find(wanted: &str, store: Option<&dyn PresetStore>) -> Result<Self, Flaw> {
        let own = store.map(PresetStore::names).transpose().map_err(Flaw::new)?.unwrap_or_default();
        let built_in = || BUILT_IN.iter().map(|&(name, _)| name);
        let family = split(wanted).0;
        let is_in_family = |name: &&str| split(name).0 == family;
        // Whichever won, a reader of the policy could take it for the other.
        if let Some(clash) = own.iter().map(String::as_str).find(is_in_family)
            && built_in().any(|name| is_in_family(&name))
        {
            return Err(Flaw::new(format!("the operator's preset `{clash}` has a built-in name"))
                .help("rename the operator's file"));
        }
        let all: Vec<&str> = built_in().chain(own.iter().map(String::as_str)).collect();
        let versions: Vec<_> = all.iter().copied().filter(is_in_family).collect();
        let fits = versions.iter().filter(|&&name| name == wanted || family == wanted);
        let Some(&name) = fits.max_by_key(|&&name| (name == wanted, split(name).1)) else {
            let mut families: Vec<_> = all.iter().map(|name| split(name).0).collect();
            families.dedup();
            return Err(match versions[..] {
                [] => Flaw::unknown("preset", wanted, &families),
                _ => Flaw::new(format!("unknown preset `{wanted}`"))
                    .help(format!("its versions are: {}", versions.join(", "))),
            });
        };
        let found = Self::built_in().find(|preset| preset.name == name).map(Ok);
        let found = found.or_else(|| store.map(|store| store.read(name)));
        found.unwrap_or_else(|| Err(format!("unknown preset `{wanted}`"))).map_err(Flaw::new)
    }
}

/// A name's family and version.
fn split(name: &str) -> (&str, Option<u32>) {
    let versioned = name.split_once('@').and_then(|(family, n)| Some((family, n.parse().ok()?)));
    versioned.map_or((name, None), |(family, version)| (family, Some(version)))
}

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../presets/", $name, ".yaml")))),*]
    };
}

/// The rules of a released version never change: a new list is a new file.
const BUILT_IN: &[(&str, &str)] = files![
    "anthropic@1",
    "anthropic-no-fetch@1",
    "docker-hub@1",
    "doh@1",
    "gemini@1",
    "gemini-no-fetch@1",
    "ghcr@1",
    "github@1",
    "github-read@1",
    "gitlab@1",
    "gitlab-registry@1",
    "huggingface@1",
    "openai@1",
    "openai-no-fetch@1",
    "quay@1",
];
