//! Maven: the repositories of POMs and settings, or the mirrors that stand in for them.

use std::collections::BTreeMap;
use std::rc::Rc;

use xmlparser::{ElementEnd, Token, Tokenizer};

use super::files::{name, parent};
use super::formats::lines;
use super::survey::{Location, Survey};

/// An element's name, and the text of each child.
type XmlElement<'a> = (&'a str, BTreeMap<&'a str, &'a str>);

/// A repository or a mirror.
struct Repository {
    place: Rc<Location>,
    id: String,
    url: String,
    mirror_of: Option<String>,
}

pub(super) fn read(survey: &mut Survey) {
    let poms = survey.named(&["pom.xml"]);
    if poms.is_empty() {
        return;
    }
    poms.iter().for_each(|path| survey.need(MAVEN, path));
    let mut texts = Vec::new();
    for path in survey.named(&["settings.xml"]) {
        let hidden = matches!(name(parent(&path)), ".mvn" | ".m2");
        let opened = survey.open(MAVEN, &path);
        texts.extend(
            opened.map(|(place, text)| (if hidden { place.for_parent() } else { place }, text)),
        );
    }
    texts.extend(survey.configs(MAVEN, &SETTINGS));
    texts.extend(poms.iter().filter_map(|path| survey.open(MAVEN, path)));

    let (mirrors, repositories): (Vec<_>, Vec<_>) =
        servers(survey, texts).into_iter().partition(|server| server.mirror_of.is_some());
    if let Some(mirror) = mirror_for(&mirrors, CENTRAL, "") {
        survey.registry(&mirror.place, "mirror", &mirror.url);
    }
    for Repository { place, id, url, .. } in &repositories {
        match mirror_for(&mirrors, id, url) {
            Some(mirror) => survey.url(&mirror.place, "mirror", &mirror.url),
            None if id == CENTRAL => survey.registry(place, "repository", url),
            None => survey.url(place, "repository", url),
        }
    }
    for path in survey.named(&["maven-wrapper.properties"]) {
        let Some((place, text)) = survey.open(MAVEN, &path) else { continue };
        for (key, url) in lines(&text).filter_map(|line| line.split_once('=')) {
            if matches!(key.trim(), "distributionUrl" | "wrapperUrl") {
                survey.url(&place, "wrapper", &url.replace('\\', ""));
            }
        }
    }
}

fn servers(survey: &mut Survey, texts: Vec<(Location, String)>) -> Vec<Repository> {
    let (mut servers, mut properties) = (Vec::new(), BTreeMap::new());
    for (place, text) in texts {
        let Some(records) = records(&text) else {
            survey.skip(&place, "it is not valid XML, or is nested too deeply");
            continue;
        };
        // Parents come before their modules, which inherit these.
        for (_, fields) in records.iter().filter(|(name, _)| *name == "properties") {
            let short = fields.iter().filter(|(_, value)| value.len() <= MAX_VALUE);
            properties.extend(short.map(|(key, value)| ((*key).to_owned(), (*value).to_owned())));
        }
        let place = Rc::new(place);
        for (_, fields) in records.iter().filter(|(name, _)| *name != "properties") {
            let field = |key| fields.get(key).filter(|value| value.len() <= MAX_VALUE).copied();
            if servers.len() == MAX_SERVERS {
                survey.skip(&place, &format!("it has repositories beyond the first {MAX_SERVERS}"));
            } else if let Some(url) = field("url").filter(|_| field("blocked") != Some("true")) {
                servers.push(Repository {
                    place: Rc::clone(&place),
                    id: field("id").unwrap_or_default().to_owned(),
                    url: expand(url, &properties),
                    mirror_of: field("mirrorOf").map(str::to_owned),
                });
            }
        }
    }
    servers
}

/// A mirror that names the repository wins over the first whose pattern covers it.
fn mirror_for<'a>(mirrors: &'a [Repository], id: &str, url: &str) -> Option<&'a Repository> {
    let covers = |mirror: &&Repository| {
        let mut parts = mirror.mirror_of.iter().flat_map(|of| of.split(',')).map(str::trim);
        !parts.clone().any(|part| part.strip_prefix('!') == Some(id))
            && parts.any(|part| match part {
                "*" | "external:*" => true,
                "external:http:*" => url.starts_with("http:"),
                _ => part == id,
            })
    };
    let exact = mirrors.iter().find(|mirror| mirror.mirror_of.as_deref() == Some(id));
    exact.or_else(|| mirrors.iter().find(covers))
}

/// Only the files' own properties: with `${env.X}` a project could have a secret printed.
fn expand(url: &str, properties: &BTreeMap<String, String>) -> String {
    let mut url = url.to_owned();
    for _ in 0..MAX_EXPANSIONS {
        let Some((before, rest)) = url.split_once("${") else { break };
        let Some((key, after)) = rest.split_once('}') else { break };
        let Some(value) = properties.get(key) else { break };
        url = format!("{before}{value}{after}");
    }
    // So that a URL which is one unknown property is reported, not taken for a path.
    if url.starts_with("${") { format!("https://{url}") } else { url }
}

/// The properties, and the repositories and mirrors that are downloaded from.
fn records(text: &str) -> Option<Vec<XmlElement<'_>>> {
    let (mut open, mut records) = (Vec::<XmlElement>::new(), Vec::new());
    for token in Tokenizer::from(text) {
        match token.ok()? {
            Token::ElementStart { .. } if open.len() == MAX_DEPTH => return None,
            Token::ElementStart { local, .. } => open.push((local.as_str(), BTreeMap::new())),
            Token::Text { text } | Token::Cdata { text, .. } if !text.trim().is_empty() => {
                if let [.., (_, fields), (name, _)] = &mut *open {
                    fields.insert(name, text.as_str().trim());
                }
            }
            Token::ElementEnd { end: ElementEnd::Close(..) | ElementEnd::Empty, .. } => {
                let closed = open.pop()?;
                let within = open.last().map_or("", |(name, _)| name);
                if closed.0 == "properties" || LISTS.contains(&within) {
                    records.push(closed);
                }
            }
            _ => {}
        }
    }
    open.is_empty().then_some(records)
}

const MAVEN: &str = "maven";
const CENTRAL: &str = "central";
const LISTS: [&str; 3] = ["repositories", "pluginRepositories", "mirrors"];
const SETTINGS: [&str; 4] = [
    "~/.m2/settings.xml",
    "$MAVEN_HOME/conf/settings.xml",
    "$M2_HOME/conf/settings.xml",
    "/etc/maven/settings.xml",
];
/// Each repository is compared with each mirror.
const MAX_SERVERS: usize = 1000;
const MAX_VALUE: usize = 1024;
/// Properties may refer to each other in a circle.
const MAX_EXPANSIONS: usize = 8;
const MAX_DEPTH: usize = 64;
