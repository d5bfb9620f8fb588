//! Conda: environments, their lock files and `.condarc`.

use super::formats::{DataFormat, lines, strings, unquote};
use super::python::{PIP, requirement};
use super::survey::{Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    let is_yaml = |name: &str| name.ends_with(".yml") || name.ends_with(".yaml");
    for path in survey.matching(|name, _| name.starts_with("environment") && is_yaml(name)) {
        let Some((place, text)) = survey.open(CONDA, &path) else { continue };
        let document = survey.parse(&place, DataFormat::Yaml, &text);
        // Other tools have files of this name too.
        if !document["dependencies"].is_array() {
            continue;
        }
        let (mut channels, mut by_name, mut pip) = (0, false, Vec::new());
        strings(&document, |keys, text| match keys {
            ["channels"] if text != "nodefaults" => {
                channels += 1;
                by_name |= !text.contains("://");
                survey.url(&place, "channel", text);
            }
            ["dependencies"] => {
                survey.url(&place, "channel", text.split("::").next().unwrap_or(text))
            }
            ["dependencies", "pip"] => pip.push(text),
            _ => {}
        });
        survey.need(CONDA, &path);
        if channels > 0 && !by_name {
            survey.settle(&place);
        }
        if !pip.is_empty() {
            survey.need(PIP, &path);
            let place = place.for_tool(PIP);
            for line in pip {
                requirement(survey, &place, line);
            }
        }
    }
    let is_lock = |name: &str| {
        matches!(name, "pixi.lock" | "spec-file.txt")
            || name.ends_with("conda-lock.yml")
            || name.starts_with("conda-") && name.ends_with(".lock")
    };
    for path in survey.matching(|name, _| is_lock(name)) {
        survey.need(CONDA, &path);
        if let Some((place, text)) = survey.open(CONDA, &path) {
            lock(survey, &place, &text);
        }
    }
    let own = survey.named(&[".condarc", ".mambarc"]);
    let mut configs: Vec<_> = own.iter().filter_map(|path| survey.open(CONDA, path)).collect();
    if survey.uses(CONDA) {
        configs.extend(survey.configs(CONDA, &CONFIGS));
        for key in ["channel_alias", "default_channels", "channels"] {
            if let Some((place, urls)) =
                survey.variable(CONDA, &format!("CONDA_{}", key.to_uppercase()))
            {
                urls.split(',').for_each(|url| setting(survey, &place, &[key], url));
            }
        }
    }
    for (place, text) in configs {
        let document = survey.parse(&place, DataFormat::Yaml, &text);
        strings(&document, |keys, url| setting(survey, &place, keys, url));
    }
}

/// Every format has one package's URL on a line, alone or after a key.
fn lock(survey: &mut Survey, place: &Location, text: &str) {
    for line in lines(text).map(|line| line.trim_start_matches("- ")) {
        match line.split_once(": ").unwrap_or(("url", line)) {
            ("url" | "conda", url) => survey.registry(place, "packages", unquote(url)),
            ("pypi", url) => survey.url(place, "packages", unquote(url)),
            _ => {}
        }
    }
}

fn setting(survey: &mut Survey, place: &Location, keys: &[&str], url: &str) {
    match keys {
        ["channel_alias"] => survey.registry(place, "channel alias", url),
        ["channels" | "default_channels"]
        | ["custom_channels" | "custom_multichannels" | "mirrored_channels", _] => {
            survey.url(place, "channel", url);
        }
        _ => {}
    }
}

const CONDA: &str = "conda";
const CONFIGS: [&str; 11] = [
    "/etc/conda/.condarc",
    "/etc/conda/condarc",
    "$CONDA_ROOT/.condarc",
    "$XDG_CONFIG_HOME/conda/.condarc",
    "$XDG_CONFIG_HOME/conda/condarc",
    "~/.conda/.condarc",
    "~/.conda/condarc",
    "~/.condarc",
    "~/.mambarc",
    "$CONDA_PREFIX/.condarc",
    "$CONDARC",
];
