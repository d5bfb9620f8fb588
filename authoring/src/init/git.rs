//! Git: remotes, submodules and LFS servers, after `insteadOf` has rewritten them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::files::parent;
use super::git_url::{as_url, rewrite};
use super::survey::{Location, Survey};

struct Setting {
    /// The section and the key in lowercase, such as `remote.url`.
    name: String,
    subsection: String,
    value: String,
}

pub(super) fn read(survey: &mut Survey) {
    let mut configs = survey.machine.paths(&MACHINE);
    configs.extend(repository_configs(survey));
    let mut settings = Vec::new();
    let mut seen = BTreeSet::new();
    while let Some(path) = configs.pop().filter(|_| seen.len() < MAX_CONFIGS) {
        if !path
            .canonicalize()
            .is_ok_and(|real| real != Path::new("/dev/null") && seen.insert(real))
        {
            continue;
        }
        let Some((place, text)) = survey.open_global(GIT, &path) else { continue };
        let place = Rc::new(place);
        for setting in parse(&text) {
            let rewrites = match &*setting.name {
                "url.insteadof" => &mut survey.rewrites.fetch,
                "url.pushinsteadof" => &mut survey.rewrites.push,
                "include.path" => {
                    configs.extend(included(survey, &path, &setting.value));
                    continue;
                }
                _ => {
                    settings.push((Rc::clone(&place), setting));
                    continue;
                }
            };
            if rewrites.len() < MAX_REWRITES {
                rewrites.push((setting.value, setting.subsection));
            } else {
                survey.skip(&place, &format!("it has rewrites beyond the first {MAX_REWRITES}"));
            }
        }
    }
    for (place, setting) in &settings {
        note(survey, place, setting);
    }
    for path in survey.named(&[".gitmodules", ".lfsconfig"]) {
        let Some((place, text)) = survey.open(GIT, &path) else { continue };
        parse(&text).for_each(|setting| note(survey, &place, &setting));
    }
}

fn note(survey: &mut Survey, place: &Location, Setting { name, value, .. }: &Setting) {
    match name.as_str() {
        "remote.url" => {
            survey.repository(place, "remote", value);
            if let Some(url) = rewrite(&survey.rewrites.push, value) {
                survey.url(place, "remote for pushing", &as_url(&url));
            }
        }
        "remote.pushurl" => survey.repository(place, "remote for pushing", value),
        "submodule.url" => survey.repository(place, "submodule", value),
        "lfs.url" | "remote.lfsurl" => survey.repository(place, "LFS server", value),
        _ => {}
    }
}

/// The configuration of the repository that holds the project, which may be a linked worktree.
fn repository_configs(survey: &mut Survey) -> Vec<PathBuf> {
    let mut candidates = survey.root.ancestors().map(|folder| folder.join(".git"));
    let Some(mut folder) = candidates.find(|path| path.exists()) else { return Vec::new() };
    if !folder.is_dir() {
        let Some((_, text)) = survey.open_global(GIT, &folder) else { return Vec::new() };
        let Some(target) = text.strip_prefix("gitdir:") else { return Vec::new() };
        folder = parent(&folder).join(target.trim());
    }
    let Ok(folder) = folder.canonicalize() else { return Vec::new() };
    let common = survey.open_global(GIT, &folder.join("commondir"));
    let common = common.and_then(|(_, text)| folder.join(text.trim()).canonicalize().ok());
    vec![common.as_ref().unwrap_or(&folder).join("config"), folder.join("config.worktree")]
}

fn included(survey: &Survey, from: &Path, path: &str) -> Option<PathBuf> {
    if path.starts_with("~/") { survey.machine.path(path) } else { Some(parent(from).join(path)) }
}

fn parse(text: &str) -> impl Iterator<Item = Setting> {
    let (mut section, mut subsection) = (String::new(), String::new());
    text.lines().filter(|line| line.len() <= MAX_LINE).take(MAX_LINES).filter_map(move |line| {
        let mut line = line.trim();
        if let Some(header) = line.strip_prefix('[') {
            let (inside, rest) = header.split_once("\"]").or_else(|| header.split_once(']'))?;
            let (name, quoted) = inside.split_once('"').unwrap_or((inside, ""));
            section = name.split('.').next()?.trim().to_ascii_lowercase();
            quoted.clone_into(&mut subsection);
            line = rest;
        }
        let (key, raw) = line.split_once('=')?;
        let name = format!("{section}.{}", key.trim().to_ascii_lowercase());
        Some(Setting { name, subsection: subsection.clone(), value: value(raw) })
    })
}

/// Drops quotes, and a comment outside them.
fn value(raw: &str) -> String {
    let mut quoted = false;
    let before_comment = raw.chars().take_while(|&c| {
        quoted ^= c == '"';
        quoted || !matches!(c, '#' | ';')
    });
    before_comment.filter(|&c| c != '"').collect::<String>().trim().to_owned()
}

const GIT: &str = "git";
const MACHINE: [&str; 5] = [
    "/etc/gitconfig",
    "$GIT_CONFIG_SYSTEM",
    "$XDG_CONFIG_HOME/git/config",
    "~/.gitconfig",
    "$GIT_CONFIG_GLOBAL",
];
/// Every URL is compared with each.
const MAX_REWRITES: usize = 256;
/// With the next two, bounds the memory that includes and long section names can take.
const MAX_CONFIGS: usize = 16;
const MAX_LINE: usize = 2048;
const MAX_LINES: usize = 20_000;
