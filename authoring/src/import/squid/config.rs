//! The text of a squid.conf and the files that it names, as ACLs and access lines.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::import::read;

#[derive(Default)]
pub(super) struct SquidConfig {
    acls: HashMap<String, Acl>,
    lines: Vec<AccessLine>,
    /// Whether there is another proxy to hand requests to.
    has_peer: bool,
    /// Whether some requests may not be handed to it.
    limits_peer: bool,
    /// The directives that restrict something other than destinations.
    pub(super) unread: Vec<String>,
    files_read: usize,
}

pub(super) struct Acl {
    pub(super) kind: String,
    pub(super) values: Vec<AclValue>,
}

/// A value of an ACL, with the options that stood before it.
#[derive(Default)]
pub(super) struct AclValue {
    pub(super) text: String,
    /// `-i`
    pub(super) ignores_case: bool,
    /// `-n`: a name is not turned into an address, nor the reverse.
    pub(super) no_lookup: bool,
}

/// A directive that decides by ACLs, such as `http_access allow a !b`.
#[derive(Clone)]
pub(super) struct AccessLine {
    pub(super) directive: String,
    pub(super) action: String,
    /// The names of ACLs, each perhaps after a `!`. All must hold.
    pub(super) terms: Vec<String>,
    pub(super) entry: String,
}

impl AccessLine {
    /// A line that applies to every request.
    pub(super) fn all(action: &str, entry: String) -> Self {
        let terms = vec!["all".into()];
        Self { directive: "http_access".into(), action: action.into(), terms, entry }
    }
}

impl SquidConfig {
    pub(super) fn parse(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut config = Self::default();
        for (name, kind, values) in BUILT_IN {
            let value = |&text: &&str| AclValue { text: text.into(), ..AclValue::default() };
            config.define(name, kind, values.iter().map(value).collect())?;
        }
        config.add_file(path, text)?;
        Ok(config)
    }

    pub(super) fn acl(&self, name: &str) -> anyhow::Result<&Acl> {
        self.acls.get(&name.to_ascii_lowercase()).with_context(|| format!("there is no ACL {name}"))
    }

    pub(super) fn lines_of(&self, directive: &str) -> Vec<AccessLine> {
        self.lines.iter().filter(|line| line.directive == directive).cloned().collect()
    }

    /// Whether whatever may not go direct is sure of a proxy to go through.
    pub(super) fn forwards_all(&self) -> bool {
        self.has_peer && !self.limits_peer
    }

    /// Whether Squid decrypts some tunnels, and so judges the requests inside them.
    pub(super) fn bumps(&self) -> bool {
        let is_opaque = |action| matches!(action, "peek" | "splice" | "none" | "terminate");
        self.lines_of("ssl_bump").iter().any(|line| !is_opaque(line.action.as_str()))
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
        let mut words: Vec<_> = words(line).collect();
        let Some(first) = words.first_mut() else { return Ok(()) };
        let directive = first.to_ascii_lowercase();
        *first = &directive;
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
                self.lines.push(AccessLine {
                    directive: directive.into(),
                    action: action.into(),
                    terms: terms.iter().map(|&term| term.into()).collect(),
                    entry: format!("{at} {}", words.join(" ")),
                });
            }
            [directive, ..] if directive == "acl" || DECIDERS.contains(&directive) => {
                bail!("{directive} is incomplete")
            }
            [directive, ..] if FILTERS.contains(&directive) => self.lines.push(AccessLine {
                directive: directive.into(),
                action: "deny".into(),
                terms: vec!["(filter)".into()],
                entry: format!("{at} {directive}"),
            }),
            ["cache_peer", ..] => self.has_peer = true,
            ["cache_peer_domain", ..] => self.limits_peer = true,
            ["cache_peer_access", _, ref rule @ ..] => self.limits_peer |= rule != ["allow", "all"],
            [directive, ..] if LIMITS.contains(&directive) => {
                self.unread.push(format!("{at} {directive}"));
            }
            // A misspelt line may be a deny, and Squid would not start on it either.
            [directive, "deny", ..] if directive.contains("http") => {
                bail!("the directive {directive} is not understood")
            }
            _ => {}
        }
        Ok(())
    }

    /// The values less their options, with each file replaced by its content.
    fn values(
        &mut self,
        folder: &Path,
        kind: &str,
        given: &[&str],
    ) -> anyhow::Result<Vec<AclValue>> {
        let (mut values, mut options, mut reads_options) = (Vec::new(), AclValue::default(), true);
        for &word in given {
            let file = word.strip_prefix("parameters(").and_then(|rest| rest.strip_suffix(')'));
            let file = file.or(word.starts_with(['"', '\'']).then_some(word));
            let items = match file.filter(|_| UNDERSTOOD.contains(&kind)) {
                Some(file) => {
                    let text = self.read(&folder.join(file.trim_matches(['"', '\''])))?;
                    // Squid takes a whole line as one value, spaces and all.
                    let lines = text.lines().map(|line| words(line).collect::<Vec<_>>().join(" "));
                    lines.filter(|line| !line.is_empty()).collect()
                }
                None => vec![word.to_owned()],
            };
            for text in items {
                reads_options &= file.is_none() && text.starts_with(['-', '+']);
                match text.as_str() {
                    "-i" | "+i" => options.ignores_case = text == "-i",
                    "-n" if reads_options => options.no_lookup = true,
                    "--" if reads_options => reads_options = false,
                    _ => values.push(AclValue { text, ..options }),
                }
            }
        }
        Ok(values)
    }

    fn define(&mut self, name: &str, kind: &str, values: Vec<AclValue>) -> anyhow::Result<()> {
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

const DECIDERS: [&str; 6] = [
    "http_access",
    "adapted_http_access",
    "http_reply_access",
    "miss_access",
    "never_direct",
    "ssl_bump",
];
/// These ask another program, whose rules are not in the file.
pub(super) const FILTERS: [&str; 4] =
    ["url_rewrite_program", "redirect_program", "adaptation_access", "icap_access"];
const LIMITS: [&str; 4] =
    ["request_body_max_size", "reply_body_max_size", "request_header_access", "delay_pools"];
/// The types whose values are read. Others may name files of passwords.
const UNDERSTOOD: [&str; 11] = [
    "dstdomain",
    "dstdom_regex",
    "ssl::server_name",
    "ssl::server_name_regex",
    "url_regex",
    "urlpath_regex",
    "dst",
    "src",
    "port",
    "proto",
    "method",
];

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
