//! apt: the sources of the project and, if it installs packages, of the machine.

use super::files;
use super::formats::lines;
use super::survey::{APT, Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    for path in survey.matching(may_install) {
        let listed = matches!(files::name(&path), "Aptfile" | "apt.txt" | "control");
        if listed || survey.open(APT, &path).is_some_and(|(_, text)| lines(&text).any(installs)) {
            survey.need(APT, &path);
        }
    }
    let own = survey.matching(|name, folder| {
        name == "sources.list" || folder == "sources.list.d" && is_list(name)
    });
    let mut texts: Vec<_> = own.iter().filter_map(|path| survey.open(APT, path)).collect();
    if survey.uses(APT) {
        texts.extend(survey.configs(APT, &["/etc/apt/sources.list"]));
        for folder in survey.machine.paths(&["/etc/apt/sources.list.d"]) {
            let paths = files::list(&folder, |_, _| {});
            let lists = paths.iter().filter(|path| is_list(files::name(path)));
            texts.extend(lists.filter_map(|path| survey.open_global(APT, path)));
        }
    }
    for (place, text) in texts {
        sources(survey, &place, &text);
    }
}

fn may_install(name: &str, folder: &str) -> bool {
    ["Dockerfile", "Containerfile", "Makefile", "Aptfile", "apt.txt"]
        .iter()
        .any(|known| name.contains(known))
        || name.ends_with(".sh")
        || (folder, name) == ("debian", "control")
}

fn installs(line: &str) -> bool {
    let mut words = line.split_whitespace();
    words.any(|word| matches!(word, "apt" | "apt-get"))
        && words.any(|word| matches!(word, "install" | "update" | "build-dep"))
}

fn is_list(name: &str) -> bool {
    name.ends_with(".list") || name.ends_with(".sources")
}

/// Both formats: a source on each line, or in each paragraph.
fn sources(survey: &mut Survey, place: &Location, text: &str) {
    for paragraph in text.replace('\r', "").split("\n\n") {
        let disabled = |line: &str| line.replace(' ', "").eq_ignore_ascii_case("enabled:no");
        if lines(paragraph).any(disabled) {
            continue;
        }
        for line in lines(paragraph) {
            let first = line.split_whitespace().next().unwrap_or_default().to_ascii_lowercase();
            if matches!(&*first, "deb" | "deb-src" | "uris:") || first.contains("://") {
                line.split_whitespace().for_each(|uri| source(survey, place, uri));
            }
        }
    }
}

fn source(survey: &mut Survey, place: &Location, uri: &str) {
    match uri.strip_prefix("mirror+file:").map(|path| path.trim_start_matches('/')) {
        Some(path) if path.starts_with("etc/apt/") && !path.contains("..") => {
            for (place, text) in survey.configs(APT, &[&format!("/{path}")]) {
                for url in lines(&text).filter_map(|line| line.split_whitespace().next()) {
                    survey.registry(&place, "mirror", url);
                }
            }
        }
        Some(_) => survey.skip(place, "it names a list of mirrors outside /etc/apt"),
        None => survey.registry(place, "source", uri),
    }
}
