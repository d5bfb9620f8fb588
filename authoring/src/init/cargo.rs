//! Cargo: sources in `Cargo.lock` and manifests, and what its configuration puts in their place.

use std::collections::BTreeSet;

use serde_json::Value;

use super::formats::{DataFormat, members, strings};
use super::survey::{Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    let paths = survey.named(&["Cargo.lock", "Cargo.toml"]);
    if paths.is_empty() {
        return;
    }
    let configs = configs(survey);
    let sources = || configs.iter().flat_map(|(_, config)| members(&config["source"]));
    let replaced: BTreeSet<_> = sources()
        .filter(|source| source["replace-with"].is_string())
        .filter_map(|source| source["registry"].as_str().or(source["git"].as_str()))
        .map(bare)
        .collect();
    // The registries and sources that are asked for by name.
    let mut wanted: BTreeSet<_> =
        sources().filter_map(|source| source["replace-with"].as_str()).map(str::to_owned).collect();

    for path in paths {
        survey.need(CARGO, &path);
        let Some((place, text)) = survey.open(CARGO, &path) else { continue };
        strings(&survey.parse(&place, DataFormat::Toml, &text), |keys, text| match keys {
            _ if replaced.contains(bare(text)) => {}
            ["package", "source"] => locked(survey, &place, text),
            ["package" | "workspace", "metadata", ..] => {}
            [_, _, .., "git"] => survey.repository(&place, "git dependency", text),
            [_, _, .., "registry"] => drop(wanted.insert(text.to_owned())),
            _ => {}
        });
    }
    for (place, config) in &configs {
        strings(config, |keys, url| match keys {
            ["source", "crates-io", "replace-with"] => survey.settle(place),
            _ if replaced.contains(bare(url)) => {}
            ["source", name, "registry"] | ["registries", name, "index"]
                if wanted.contains(*name) =>
            {
                survey.url(place, "registry", url);
            }
            ["source", name, "git"] if wanted.contains(*name) => {
                survey.repository(place, "mirror", url)
            }
            _ => {}
        });
    }
    for name in wanted {
        let variable = format!("CARGO_REGISTRIES_{}_INDEX", name.to_uppercase().replace('-', "_"));
        if let Some((place, url)) = survey.variable(CARGO, &variable) {
            survey.url(&place, "registry", &url);
        }
    }
}

fn configs(survey: &mut Survey) -> Vec<(Location, Value)> {
    let mut texts = survey.configs(CARGO, &["$CARGO_HOME/config.toml", "$CARGO_HOME/config"]);
    let root = survey.root.clone();
    for folder in survey.machine.above(&root) {
        let paths = NAMES.map(|name| folder.join(".cargo").join(name));
        texts.extend(paths.iter().filter_map(|path| survey.open_global(CARGO, path)));
    }
    for path in survey.matching(|name, folder| folder == ".cargo" && NAMES.contains(&name)) {
        texts.extend(survey.open(CARGO, &path).map(|(place, text)| (place.for_parent(), text)));
    }
    let parse = |(place, text): (Location, String)| {
        let config = survey.parse(&place, DataFormat::Toml, &text);
        (place, config)
    };
    texts.into_iter().map(parse).collect()
}

fn locked(survey: &mut Survey, place: &Location, source: &str) {
    match source.split_once('+') {
        Some(("git", url)) => survey.repository(place, "git dependency", url),
        // The default registry is recorded by its old git index, which Cargo no longer contacts.
        Some(("registry", url)) if url.contains("/rust-lang/") => {}
        _ => survey.url(place, "registry", source),
    }
}

/// A source's URL as both the lock file and the configuration would spell it.
fn bare(source: &str) -> &str {
    let url = source.trim_start_matches("registry+").trim_start_matches("git+");
    url.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/')
}

const CARGO: &str = "cargo";
const NAMES: [&str; 2] = ["config.toml", "config"];
