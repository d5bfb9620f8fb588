//! The text of a squid.conf and the files that it names, as ACLs and access lines.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::policy::import::read;

#[derive(Default)]
pub(super) struct Config {
    pub(super) acls: HashMap<String, Acl>,
    pub(super) lines: Vec<Line>,
    files_read: usize,
}

pub(super) struct Acl {
    pub(super) kind: String,
    pub(super) values: Vec<String>,
}

/// A directive that decides by ACLs, such as `http_access allow a !b`.
#[derive(Clone)]
pub(super) struct Line {
    pub(super) directive: String,
    pub(super) action: String,
    /// The names of ACLs, each perhaps after a `!`. All must hold.
    pub(super) terms: Vec<String>,
    pub(super) entry: String,
}

impl Config {
    pub(super) fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut config = Self::default();
        for (name, kind, values) in BUILT_IN {
            config.define(name, kind, values.iter().map(|&value| value.into()).collect())?;
        }
        config.add_file(path, text)?;
        Ok(config)
    }

    fn add_file(&mut self, path: &Path, text: &str) -> anyhow::Result<()> {
        let mut pending = String::new();
        // The empty line ends a continuation at the end of the file.
        for (number, line) in (1..).zip(text.lines().chain([""])) {
            if line.trim_start().starts_with('#') {
                continue;
            }
            let line = line.trim_end();
            pending += line.strip_suffix('\\').unwrap_or(line);
            if !line.ends_with('\\') {
                let at = format!("{}:{number}", path.file_name().unwrap_or_default().display());
                let folder = path.parent().unwrap_or(path);
                self.add_line(folder, &at, &std::mem::take(&mut pending)).context(at)?;
            }
        }
        Ok(())
    }

    fn add_line(&mut self, folder: &Path, at: &str, line: &str) -> anyhow::Result<()> {
        let words: Vec<_> = words(line).collect();
        match words[..] {
            ["acl", name, kind, ref values @ ..] => {
                let values = self.values(folder, kind, values)?;
                self.define(name, kind, values)?;
            }
            ["include", ref patterns @ ..] => {
                for pattern in patterns {
                    for path in expand(&folder.join(pattern.trim_matches('"')))? {
                        let text = self.read(&path)?;
                        self.add_file(&path, &text)?;
                    }
                }
            }
            ["if", ..] => {
                bail!("conditional configuration is not read; keep the branch that applies")
            }
            [directive, action, ref terms @ ..] if DECIDERS.contains(&directive) => {
                let actions: &[_] = if directive == "ssl_bump" { &[] } else { &["allow", "deny"] };
                ensure!(actions.is_empty() || actions.contains(&action), "expected allow or deny");
                ensure!(!terms.is_empty(), "{directive} names no ACL");
                self.lines.push(Line {
                    directive: directive.into(),
                    action: action.into(),
                    terms: terms.iter().map(|&term| term.into()).collect(),
                    entry: format!("{at} {}", words.join(" ")),
                });
            }
            [directive, ..] if directive == "acl" || DECIDERS.contains(&directive) => {
                bail!("{directive} is incomplete")
            }
            [directive, ..] if FILTERS.contains(&directive) => self.lines.push(Line {
                directive: directive.into(),
                action: "deny".into(),
                terms: vec!["(filter)".into()],
                entry: format!("{at} {directive}"),
            }),
            _ => {}
        }
        Ok(())
    }

    /// The values less their flags, with each quoted file replaced by its content.
    fn values(&mut self, folder: &Path, kind: &str, given: &[&str]) -> anyhow::Result<Vec<String>> {
        let mut values = Vec::new();
        for &value in given.iter().filter(|value| !value.starts_with(['-', '+'])) {
            let quoted = value.starts_with(['"', '\'']);
            if quoted && UNDERSTOOD.contains(&kind) {
                let text = self.read(&folder.join(value.trim_matches(['"', '\''])))?;
                values.extend(text.lines().flat_map(words).map(String::from));
            } else {
                values.push(value.to_owned());
            }
        }
        Ok(values)
    }

    fn define(&mut self, name: &str, kind: &str, values: Vec<String>) -> anyhow::Result<()> {
        let new = || Acl { kind: kind.into(), values: Vec::new() };
        let acl = self.acls.entry(name.to_ascii_lowercase()).or_insert_with(new);
        // Old files define the built-in ACLs themselves, with types of their own.
        let built_in = BUILT_IN.iter().any(|(other, ..)| other.eq_ignore_ascii_case(name));
        ensure!(acl.kind == kind || built_in, "the ACL {name} is already of type {}", acl.kind);
        if acl.kind == kind {
            acl.values.extend(values);
        }
        Ok(())
    }

    fn read(&mut self, path: &Path) -> anyhow::Result<String> {
        self.files_read += 1;
        ensure!(self.files_read <= MAX_FILES, "more than {MAX_FILES} files are included");
        read(path)
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace().take_while(|word| !word.starts_with('#'))
}

/// The files that a path names, with one `*` in its last part.
fn expand(pattern: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let Some((start, end)) = name.split_once('*') else { return Ok(vec![pattern.into()]) };
    ensure!(!format!("{start}{end}").contains(['*', '?', '[']), "only one `*` is understood");
    let folder = Path::new(".").join(pattern.parent().unwrap_or(pattern));
    let mut paths = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') && name.strip_prefix(start).is_some_and(|r| r.ends_with(end)) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

const DECIDERS: [&str; 5] =
    ["http_access", "adapted_http_access", "http_reply_access", "miss_access", "ssl_bump"];
/// These ask another program, whose rules are not in the file.
const FILTERS: [&str; 3] = ["url_rewrite_program", "redirect_program", "adaptation_access"];
/// The types whose values are read. Others may name files of passwords.
const UNDERSTOOD: [&str; 6] = ["dstdomain", "ssl::server_name", "dst", "src", "port", "method"];

/// `never` stands for what no sandbox reaches, and `always` for every request.
const BUILT_IN: [(&str, &str, &[&str]); 7] = [
    ("all", "always", &[]),
    ("manager", "never", &[]),
    ("to_localhost", "never", &[]),
    ("to_linklocal", "never", &[]),
    ("localhost", "src", &["127.0.0.1", "::1"]),
    ("CONNECT", "method", &["CONNECT"]),
    ("(filter)", "another program", &[]),
];

/// Ends a file that includes itself.
const MAX_FILES: usize = 200;
