//! Where the user and the system keep configuration. The default is a machine that has none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub(super) struct HostFiles {
    system: Option<PathBuf>,
    pub(super) variables: BTreeMap<String, String>,
}

impl HostFiles {
    pub(super) fn this(system: PathBuf) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(_, value)| !value.is_empty());
        Self { system: Some(system), variables: variables.collect() }
    }

    /// The paths among `places` that this machine defines. Each starts with `/`, `~` or `$VARIABLE`.
    pub(super) fn paths(&self, places: &[&str]) -> Vec<PathBuf> {
        places.iter().filter_map(|place| self.path(place)).collect()
    }

    pub(super) fn path(&self, place: &str) -> Option<PathBuf> {
        let (start, rest) = place.split_once('/').unwrap_or((place, ""));
        let variable = |name: &str| self.variables.get(name).map(PathBuf::from);
        let base = match start {
            "" => self.system.clone(),
            "~" => variable("HOME"),
            "$XDG_CONFIG_HOME" => variable("XDG_CONFIG_HOME").or_else(|| self.path("~/.config")),
            "$CARGO_HOME" => variable("CARGO_HOME").or_else(|| self.path("~/.cargo")),
            _ => variable(start.strip_prefix('$')?),
        }?;
        Some(if rest.is_empty() { base } else { base.join(rest) })
    }

    /// The folders above the project, where some tools also look.
    pub(super) fn above<'a>(&self, project: &'a Path) -> Vec<&'a Path> {
        project.ancestors().skip(1).filter(|_| self.system.is_some()).collect()
    }

    /// A path as its owner would type it.
    pub(super) fn shorten(&self, path: &Path) -> PathBuf {
        let below = self.path("~").and_then(|home| path.strip_prefix(home).ok());
        below.map_or_else(|| path.to_owned(), |rest| Path::new("~").join(rest))
    }
}
