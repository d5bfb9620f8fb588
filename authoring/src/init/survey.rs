//! What has been found so far, and the only way to files for the readers of each ecosystem.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::endpoint::Endpoint;
use super::files::{self, ReadBudget};
use super::formats::DataFormat;
use super::git_url::Rewrites;
use super::machine::HostFiles;

pub(super) struct Survey {
    pub(super) root: PathBuf,
    pub(super) machine: HostFiles,
    pub(super) rewrites: Rewrites,
    pub(super) found: BTreeMap<Endpoint, BTreeSet<Sighting>>,
    /// What could not be used, by file and cause.
    pub(super) skipped: BTreeSet<(String, String)>,
    /// The dependency files that no reader understands, each with the cause.
    pub(super) unread: BTreeMap<String, String>,
    /// The files in which a host was found.
    with_hosts: BTreeSet<String>,
    listing: Vec<PathBuf>,
    budget: ReadBudget,
    /// The files that need each tool's main registry.
    needs: BTreeMap<&'static str, Vec<PathBuf>>,
    /// The folders below which a tool's main registry is known.
    known: BTreeSet<(&'static str, PathBuf)>,
}

/// A file or a variable, and the tool that reads it.
pub(super) struct Location {
    tool: &'static str,
    label: String,
    /// The folder to which its settings apply.
    scope: PathBuf,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Sighting {
    pub(super) tool: &'static str,
    pub(super) what: &'static str,
    pub(super) source: String,
}

impl Survey {
    pub(super) fn new(root: PathBuf, machine: HostFiles) -> Self {
        let mut survey = Self {
            root: root.clone(),
            machine,
            rewrites: Rewrites::default(),
            found: BTreeMap::new(),
            skipped: BTreeSet::new(),
            unread: BTreeMap::new(),
            with_hosts: BTreeSet::new(),
            listing: Vec::new(),
            budget: ReadBudget::new(),
            needs: BTreeMap::new(),
            known: BTreeSet::new(),
        };
        survey.listing = files::list(&root, |path, why| survey.skip_file(path, &why));
        survey
    }

    /// The project's files with one of these names.
    pub(super) fn named(&self, names: &[&str]) -> Vec<PathBuf> {
        self.matching(|name, _| names.contains(&name))
    }

    /// The project's files that pass a test of their name and their folder's.
    pub(super) fn matching(&self, test: impl Fn(&str, &str) -> bool) -> Vec<PathBuf> {
        let passes = |path: &&PathBuf| test(files::name(path), files::name(files::parent(path)));
        self.listing.iter().filter(passes).cloned().collect()
    }

    /// Reads a file. One in the project may not be a link that leads out of it.
    pub(super) fn open(&mut self, tool: &'static str, path: &Path) -> Option<(Location, String)> {
        let inside = path.starts_with(&self.root);
        if inside && path.canonicalize().is_ok_and(|real| !real.starts_with(&self.root)) {
            self.skip_file(path, "it leads out of the project");
            return None;
        }
        if path.is_symlink() && path.try_exists().is_ok_and(|exists| !exists) {
            self.skip_file(path, "it is a link to nothing");
        }
        let scope = if inside { files::parent(path) } else { &self.root }.to_owned();
        self.read(Location { tool, label: self.label(path), scope }, path)
    }

    /// Reads a file that applies to the whole project, wherever it is or leads.
    pub(super) fn open_global(
        &mut self,
        tool: &'static str,
        path: &Path,
    ) -> Option<(Location, String)> {
        self.read(Location { tool, label: self.label(path), scope: self.root.clone() }, path)
    }

    /// Reads the machine's files at `places`, which [`HostFiles::paths`] explains.
    pub(super) fn configs(
        &mut self,
        tool: &'static str,
        places: &[&str],
    ) -> Vec<(Location, String)> {
        let paths = self.machine.paths(places).into_iter().filter(|path| path != "/dev/null");
        paths.filter_map(|path| self.open_global(tool, &path)).collect()
    }

    pub(super) fn variable(&self, tool: &'static str, name: &str) -> Option<(Location, String)> {
        let value = self.machine.variables.get(name)?.clone();
        Some((Location { tool, label: format!("${name}"), scope: self.root.clone() }, value))
    }

    /// The document, or null once the failure is noted. A parser's error may quote a secret.
    pub(super) fn parse(&mut self, place: &Location, format: DataFormat, text: &str) -> Value {
        format.parse(text).unwrap_or_else(|why| {
            self.skip(place, why);
            Value::Null
        })
    }

    /// Notes a URL that the tool fetches from.
    pub(super) fn url(&mut self, place: &Location, what: &'static str, url: &str) {
        match Endpoint::parse(url) {
            Ok(None) => {}
            Ok(Some(new)) if self.found.len() == MAX_RULES && !self.found.contains_key(&new) => {
                self.skip(place, &format!("it names hosts beyond the first {MAX_RULES}"));
            }
            Ok(Some(endpoint)) => {
                if !self.with_hosts.contains(&place.label) {
                    self.with_hosts.insert(place.label.clone());
                }
                let sightings = self.found.entry(endpoint).or_default();
                if sightings.len() < MAX_SIGHTINGS {
                    sightings.insert(Sighting {
                        tool: place.tool,
                        what,
                        source: place.label.clone(),
                    });
                }
            }
            Err(why) => self.skip(place, why),
        }
    }

    /// Notes a URL of the tool's main registry, as opposed to an extra one.
    pub(super) fn registry(&mut self, place: &Location, what: &'static str, url: &str) {
        self.url(place, what, url);
        if matches!(Endpoint::parse(url), Ok(Some(_))) {
            self.settle(place);
        }
    }

    /// Notes a repository that git fetches, by a URL or as `host:path`.
    pub(super) fn repository(&mut self, place: &Location, what: &'static str, url: &str) {
        let url = self.rewrites.fetch(url.strip_prefix("git+").unwrap_or(url));
        self.url(place, what, &url);
    }

    /// Notes that nothing remains to be found about the main registry where `place` applies.
    pub(super) fn settle(&mut self, place: &Location) {
        self.known.insert((place.tool, place.scope.clone()));
    }

    /// Notes that the file at `path` needs the tool's main registry.
    pub(super) fn need(&mut self, tool: &'static str, path: &Path) {
        self.needs.entry(tool).or_default().push(path.to_owned());
    }

    pub(super) fn uses(&self, tool: &str) -> bool {
        self.needs.contains_key(tool)
    }

    /// Each tool whose registry nothing names, with the first file that needs it.
    pub(super) fn unnamed(&self) -> Vec<(&'static str, String)> {
        let first = |(&tool, paths): (&&'static str, &Vec<PathBuf>)| {
            let is_known = |folder: &Path| self.known.contains(&(tool, folder.to_owned()));
            Some((tool, self.label(paths.iter().find(|path| !path.ancestors().any(is_known))?)))
        };
        self.needs.iter().filter_map(first).collect()
    }

    /// Each dependency file that gave no rule and has no entry in `skipped`, with the cause.
    pub(super) fn passed_over(&self) -> BTreeMap<String, &str> {
        let mut files = BTreeMap::new();
        for (&tool, paths) in &self.needs {
            let why = if tool == APT { APT_ONLY } else { NO_HOST };
            files.extend(paths.iter().map(|path| (self.label(path), why)));
        }
        files.extend(self.unread.iter().map(|(label, why)| (label.clone(), why.as_str())));
        files.retain(|label, _| !self.with_hosts.contains(label));
        for (label, _) in &self.skipped {
            files.remove(label);
        }
        files
    }

    pub(super) fn skip(&mut self, place: &Location, why: &str) {
        self.note(place.label.clone(), why);
    }

    fn skip_file(&mut self, path: &Path, why: &str) {
        self.note(self.label(path), why);
    }

    fn note(&mut self, label: String, why: &str) {
        if self.skipped.len() < MAX_SKIPPED {
            self.skipped.insert((label, why.to_owned()));
        } else {
            self.skipped.insert(("...".to_owned(), format!("only {MAX_SKIPPED} are listed")));
        }
    }

    fn read(&mut self, place: Location, path: &Path) -> Option<(Location, String)> {
        let text = self.budget.read(path).map_err(|error| self.skip(&place, &error.to_string()));
        Some((place, text.ok()??))
    }

    pub(super) fn label(&self, path: &Path) -> String {
        let short =
            path.strip_prefix(&self.root).map_or_else(|_| self.machine.shorten(path), Into::into);
        short.to_string_lossy().chars().take(MAX_LABEL).collect()
    }
}

impl Location {
    /// For the part of a file that is handed to another tool.
    pub(super) fn for_tool(self, tool: &'static str) -> Self {
        Self { tool, ..self }
    }

    /// For a file that a tool keeps in a folder of its own, such as `.cargo`.
    pub(super) fn for_parent(self) -> Self {
        Self { scope: files::parent(&self.scope).to_owned(), ..self }
    }
}

const NO_HOST: &str = "no host to download from is named";
pub(super) const APT: &str = "apt";
const APT_ONLY: &str = "only the use of apt is read";
/// More than anyone would review.
const MAX_RULES: usize = 1000;
/// Enough to see why a rule is there, in a monorepo too.
const MAX_SIGHTINGS: usize = 20;
const MAX_SKIPPED: usize = 1000;
const MAX_LABEL: usize = 200;
