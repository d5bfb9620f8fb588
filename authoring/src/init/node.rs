//! npm, Yarn and pnpm, which share their registries and `.npmrc`.

use super::files::name;
use super::formats::{DataFormat, lines, strings, unquote};
use super::survey::{Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    for (file, read) in FILES {
        for path in survey.named(&[file]) {
            if !name(&path).starts_with('.') {
                survey.need(NPM, &path);
            }
            if let Some((place, text)) = survey.open(NPM, &path) {
                read(survey, &place, &text);
            }
        }
    }
    if !survey.uses(NPM) {
        return;
    }
    machine(survey, &NPMRC, npmrc, "npm_config_");
    if !survey.named(&["yarn.lock", ".yarnrc", ".yarnrc.yml"]).is_empty() {
        machine(survey, &["/etc/yarnrc", "~/.yarnrc"], yarnrc, "yarn_");
        machine(survey, &["~/.yarnrc.yml"], yaml_settings, "yarn_npm_");
    }
    if !survey.named(&["pnpm-lock.yaml", "pnpm-workspace.yaml"]).is_empty() {
        machine(survey, &["$XDG_CONFIG_HOME/pnpm/rc"], npmrc, "pnpm_config_");
        machine(survey, &["$XDG_CONFIG_HOME/pnpm/config.yaml"], yaml_settings, "pnpm_config_");
    }
}

type ConfigParser = fn(&mut Survey, &Location, &str);

/// Reads files, and the variables that start with `prefix` in either case.
fn machine(survey: &mut Survey, places: &[&str], read: ConfigParser, prefix: &str) {
    for (place, text) in survey.configs(NPM, places) {
        read(survey, &place, &text);
    }
    for variable in survey.machine.variables.clone().into_keys() {
        if let Some(key) = variable.to_ascii_lowercase().strip_prefix(prefix)
            && let Some((place, value)) = survey.variable(NPM, &variable)
        {
            setting(survey, &place, key, &value);
        }
    }
}

fn setting(survey: &mut Survey, place: &Location, key: &str, value: &str) {
    let (key, url) = (unquote(key), unquote(value));
    if matches!(key, "registry" | "registry_server") {
        survey.registry(place, "registry", url);
    } else if key.starts_with('@') && key.ends_with(":registry") {
        survey.url(place, "registry of a scope", url);
    }
}

fn npmrc(survey: &mut Survey, place: &Location, text: &str) {
    for (key, value) in lines(text).filter_map(|line| line.split_once('=')) {
        setting(survey, place, key, value.split(" ;").next().unwrap_or_default());
    }
}

fn yarnrc(survey: &mut Survey, place: &Location, text: &str) {
    for (key, value) in lines(text).filter_map(|line| line.split_once(' ')) {
        setting(survey, place, key, value);
    }
}

fn yaml_settings(survey: &mut Survey, place: &Location, text: &str) {
    strings(&survey.parse(place, DataFormat::Yaml, text), |keys, url| match keys {
        ["npmRegistryServer" | "registry"] | ["registries", "default"] => {
            survey.registry(place, "registry", url);
        }
        ["npmScopes", _, "npmRegistryServer"] | ["registries", _] => {
            survey.url(place, "registry of a scope", url);
        }
        _ => {}
    });
}

fn manifest(survey: &mut Survey, place: &Location, text: &str) {
    strings(&survey.parse(place, DataFormat::Json, text), |keys, spec| {
        if matches!(keys, ["dependencies" | "devDependencies" | "optionalDependencies", _]) {
            fetched(survey, place, spec);
        }
    });
}

fn npm_lock(survey: &mut Survey, place: &Location, text: &str) {
    strings(&survey.parse(place, DataFormat::Json, text), |keys, url| {
        // The first format gives a git dependency's URL as its version.
        if matches!(keys, [.., "resolved"] | ["dependencies", .., "version"]) {
            fetched(survey, place, url);
        }
    });
}

/// Classic Yarn's format is not YAML. Berry's is, and both put one field on a line.
fn yarn_lock(survey: &mut Survey, place: &Location, text: &str) {
    for (key, value) in lines(text).filter_map(|line| line.split_once(' ')) {
        let value = unquote(value);
        if key == "resolved" {
            fetched(survey, place, value);
        } else if key == "resolution:" {
            if let Some((_, encoded)) = value.split_once("__archiveUrl=") {
                let url = form_urlencoded::parse(encoded.as_bytes()).next().unwrap_or_default().0;
                fetched(survey, place, &url);
            } else if let Some((_, url)) = value.trim_start_matches('@').split_once('@') {
                fetched(survey, place, url);
            }
        }
    }
}

/// Read by line: a large lock file has more values than the YAML reader takes.
fn pnpm_lock(survey: &mut Survey, place: &Location, text: &str) {
    let fields = lines(text).flat_map(|line| line.split(['{', ',', '}']));
    for (key, url) in fields.filter_map(|field| field.split_once(": ")) {
        match key.trim() {
            "tarball" => fetched(survey, place, unquote(url)),
            "repo" => survey.repository(place, "git dependency", unquote(url)),
            _ => {}
        }
    }
}

fn fetched(survey: &mut Survey, place: &Location, url: &str) {
    if url.starts_with("git+") || url.starts_with("git@") || url.contains("#commit=") {
        survey.repository(place, "git dependency", url);
    } else if ["github:", "gitlab:", "bitbucket:"].iter().any(|short| url.starts_with(short)) {
        survey.skip(place, "a dependency names a forge by a shorthand, not by its host");
    } else if url.contains("/-/") && !url.contains("/@") {
        // A registry's layout, and no scope that could have a registry of its own.
        survey.registry(place, "packages", url);
    } else {
        survey.url(place, "packages", url);
    }
}

const NPM: &str = "npm";
const FILES: [(&str, ConfigParser); 9] = [
    ("package.json", manifest),
    ("package-lock.json", npm_lock),
    ("npm-shrinkwrap.json", npm_lock),
    ("yarn.lock", yarn_lock),
    ("pnpm-lock.yaml", pnpm_lock),
    ("pnpm-workspace.yaml", yaml_settings),
    (".npmrc", npmrc),
    (".yarnrc", yarnrc),
    (".yarnrc.yml", yaml_settings),
];
const NPMRC: [&str; 8] = [
    "/etc/npmrc",
    "/usr/etc/npmrc",
    "/usr/local/etc/npmrc",
    "~/.npmrc",
    "$NPM_CONFIG_GLOBALCONFIG",
    "$NPM_CONFIG_USERCONFIG",
    "$npm_config_globalconfig",
    "$npm_config_userconfig",
];
