//! pip, uv, Poetry and Pipenv. None of the others reads pip's configuration, so each counts apart.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files::{name, parent};
use super::formats::{DataFormat, lines, members, strings, unquote};
use super::survey::{Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    requirement_files(survey);
    let locks: BTreeSet<_> = survey.named(&["uv.lock", "poetry.lock"]).into_iter().collect();
    let documents = survey.matching(|name, _| {
        DOCUMENTS.contains(&name) || name.starts_with("pylock.") && name.ends_with(".toml")
    });
    for path in documents {
        let tool = tool_of(&path, &locks);
        survey.need(tool, &path);
        let Some((place, text)) = survey.open(tool, &path) else { continue };
        let format =
            if name(&path) == "Pipfile.lock" { DataFormat::Json } else { DataFormat::Toml };
        let parsed = survey.parse(&place, format, &text);
        document(survey, &place, &parsed);
    }
    for path in survey.named(&["setup.py"]) {
        survey.need(tool_of(&path, &locks), &path);
    }
    for path in survey.named(&["pip.conf", "pip.ini"]) {
        if let Some((place, text)) = survey.open(PIP, &path) {
            pip_conf(survey, &place, &text);
        }
    }
    if survey.uses(PIP) {
        for (place, text) in survey.configs(PIP, &PIP_CONFIGS) {
            pip_conf(survey, &place, &text);
        }
        variables(survey, PIP, "PIP_");
    }
    // `uv pip` installs from pip's files too, and leaves no trace of that in the project.
    if survey.uses(UV) || survey.uses(PIP) {
        for (place, text) in survey.configs(UV, &UV_CONFIGS) {
            let parsed = survey.parse(&place, DataFormat::Toml, &text);
            uv_settings(survey, &place, &parsed);
        }
        variables(survey, UV, "UV_");
    }
}

/// Reads one line of a requirements file, and returns the file that it includes, if any.
pub(super) fn requirement<'a>(
    survey: &mut Survey,
    place: &Location,
    line: &'a str,
) -> Option<&'a str> {
    if !line.starts_with('-') {
        line.split_whitespace().for_each(|word| direct(survey, place, word));
        return None;
    }
    let mut words = line.split_whitespace();
    while let Some(word) = words.next().filter(|word| word.starts_with('-')) {
        if word == "--no-index" {
            survey.settle(place);
        }
        let (flag, value) = match word.split_once('=').filter(|_| word.starts_with("--")) {
            Some(both) => both,
            None if FLAGS.contains(&word) => continue,
            None if !word.starts_with("--") && word.len() > 2 => word.split_at_checked(2)?,
            None => (word, words.next()?),
        };
        match flag.trim_start_matches('-') {
            "r" | "requirement" | "c" | "constraint" if !value.contains("://") => {
                return Some(value);
            }
            "r" | "requirement" | "c" | "constraint" | "e" | "editable" => {
                direct(survey, place, value)
            }
            key => option(survey, place, key, unquote(value)),
        }
    }
    None
}

fn tool_of(path: &Path, locks: &BTreeSet<PathBuf>) -> &'static str {
    let locked = |lock| path.ancestors().any(|folder| locks.contains(&folder.join(lock)));
    match name(path) {
        "uv.lock" | "uv.toml" => UV,
        "poetry.lock" => POETRY,
        "Pipfile" | "Pipfile.lock" => "pipenv",
        "pyproject.toml" | "setup.py" if locked("uv.lock") => UV,
        "pyproject.toml" | "setup.py" if locked("poetry.lock") => POETRY,
        _ => PIP,
    }
}

fn requirement_files(survey: &mut Survey) {
    let mut paths = survey.matching(|name, folder| {
        let name = name.to_ascii_lowercase();
        (name.ends_with(".txt") || name.ends_with(".in"))
            && (name.contains("requirements")
                || name.starts_with("constraints")
                || folder == "requirements")
    });
    paths.iter().for_each(|path| survey.need(PIP, path));
    let mut seen: BTreeSet<_> = paths.iter().cloned().collect();
    while let Some(path) = paths.pop() {
        let Some((place, text)) = survey.open(PIP, &path) else { continue };
        let joined = text.replace("\\\r\n", "").replace("\\\n", "");
        let includes: BTreeSet<_> =
            lines(&joined).filter_map(|line| requirement(survey, &place, line)).collect();
        if includes.len() > MAX_INCLUDES {
            survey.skip(&place, &format!("it includes files beyond the first {MAX_INCLUDES}"));
        }
        for include in includes.into_iter().take(MAX_INCLUDES) {
            match parent(&path).join(include).canonicalize() {
                Ok(real) if real.starts_with(&survey.root) => {
                    paths.extend(seen.insert(real.clone()).then_some(real));
                }
                _ => survey.skip(&place, "it includes a file that is not in the project"),
            }
        }
    }
}

/// Any TOML or JSON file of these tools: their keys do not collide.
fn document(survey: &mut Survey, place: &Location, document: &Value) {
    uv_settings(survey, place, document);
    uv_settings(survey, place, &document["tool"]["uv"]);
    for source in members(&document["tool"]["poetry"]["source"]) {
        let url = source["url"].as_str().unwrap_or_default();
        match source["priority"].as_str() {
            None | Some("primary" | "default") => survey.registry(place, "index", url),
            Some(_) => survey.url(place, "extra index", url),
        }
    }
    for source in members(&document["package"]).map(|package| &package["source"]) {
        match (source["type"].as_str(), source["url"].as_str()) {
            (Some("git"), Some(url)) => survey.repository(place, "git dependency", url),
            (_, Some(url)) => survey.url(place, "packages", url),
            (_, None) => {}
        }
    }
    strings(document, |keys, text| match keys {
        ["package", "source", "registry"]
        | ["source", "url"]
        | ["_meta", "sources", "url"]
        | ["packages", "index"] => {
            survey.registry(place, "index", text);
        }
        ["package" | "packages", "sdist" | "wheels" | "archive", "url"]
        | ["packages" | "dev-packages" | "default" | "develop", _, "file"]
        | ["tool", "uv", "sources", _, "url"]
        | ["tool", "poetry", .., "dependencies", _, "url"] => survey.url(place, "packages", text),
        ["project", "urls", ..] | ["tool", "poetry", "urls", ..] => {}
        ["tool", "uv" | "poetry", .., "git"]
        | ["package", "source", "git"]
        | ["packages" | "dev-packages" | "default" | "develop", _, "git"]
        | ["packages", "vcs", "url"] => survey.repository(place, "git dependency", text),
        ["project", "dependencies" | "optional-dependencies", ..]
        | ["dependency-groups", _]
        | ["build-system", "requires"] => {
            text.split_whitespace().for_each(|word| direct(survey, place, word));
        }
        _ => {}
    });
}

fn uv_settings(survey: &mut Survey, place: &Location, settings: &Value) {
    for index in members(&settings["index"]) {
        let key = if index["default"] == true { "index-url" } else { "index" };
        option(survey, place, key, index["url"].as_str().unwrap_or_default());
    }
    strings(settings, |keys, url| {
        if let [key] | ["pip", key] = keys {
            option(survey, place, key, url);
        }
    });
}

fn pip_conf(survey: &mut Survey, place: &Location, text: &str) {
    let mut key = String::new();
    for line in lines(text).filter(|line| !line.starts_with(';')) {
        // A line that is only a URL continues the value above it.
        let values = match line.split_once(['=', ':']).filter(|(_, rest)| !rest.starts_with("//")) {
            Some((name, values)) => {
                key = name.trim().to_ascii_lowercase().replace('_', "-");
                values
            }
            None => line,
        };
        values.split_whitespace().for_each(|url| option(survey, place, &key, url));
    }
}

fn variables(survey: &mut Survey, tool: &'static str, prefix: &str) {
    for key in ["index-url", "default-index", "index", "extra-index-url", "find-links"] {
        let name = format!("{prefix}{}", key.to_ascii_uppercase().replace('-', "_"));
        if let Some((place, urls)) = survey.variable(tool, &name) {
            urls.split_whitespace().for_each(|url| option(survey, &place, key, url));
        }
    }
}

fn option(survey: &mut Survey, place: &Location, key: &str, url: &str) {
    match key {
        "i" | "index-url" | "default-index" => survey.registry(place, "index", url),
        "index" | "extra-index-url" => survey.url(place, "extra index", url),
        "f" | "find-links" => survey.url(place, "page of links", url),
        _ => {}
    }
}

/// One word of a requirement, which may be a URL or `name@URL`.
fn direct(survey: &mut Survey, place: &Location, word: &str) {
    let word = word.trim_end_matches(';');
    match word.strip_prefix("git+").or_else(|| Some(word.split_once("@git+")?.1)) {
        Some(url) => survey.repository(place, "git dependency", url),
        None => survey.url(place, "packages", word),
    }
}

pub(super) const PIP: &str = "pip";
const UV: &str = "uv";
const POETRY: &str = "poetry";
const DOCUMENTS: [&str; 6] =
    ["pyproject.toml", "uv.lock", "uv.toml", "poetry.lock", "Pipfile", "Pipfile.lock"];
/// The options of a requirements file that take no value.
const FLAGS: [&str; 4] = ["--no-index", "--pre", "--prefer-binary", "--require-hashes"];
const PIP_CONFIGS: [&str; 6] = [
    "/etc/xdg/pip/pip.conf",
    "/etc/pip.conf",
    "~/.pip/pip.conf",
    "$XDG_CONFIG_HOME/pip/pip.conf",
    "$VIRTUAL_ENV/pip.conf",
    "$PIP_CONFIG_FILE",
];
const UV_CONFIGS: [&str; 4] =
    ["/etc/xdg/uv/uv.toml", "/etc/uv/uv.toml", "$XDG_CONFIG_HOME/uv/uv.toml", "$UV_CONFIG_FILE"];
/// Each costs system calls, and real files have a handful.
const MAX_INCLUDES: usize = 100;
