//! Go: the module proxies, and the hosts of the modules that bypass them.

use super::formats::{lines, unquote};
use super::survey::{Location, Survey};

pub(super) fn read(survey: &mut Survey) {
    let paths = survey.named(&["go.mod"]);
    if paths.is_empty() {
        return;
    }
    let mut all_direct = false;
    if let Some((place, proxies)) = setting(survey, "GOPROXY") {
        all_direct = proxies.starts_with("direct");
        let is_proxy = |entry: &&str| !matches!(*entry, "direct" | "off");
        for proxy in proxies.split([',', '|']).map(str::trim).take_while(is_proxy) {
            survey.url(&place, "module proxy", &with_scheme(proxy));
        }
        survey.settle(&place);
    }
    // Without a URL of its own, the checksum database is asked through the proxy if that offers it.
    if let Some((place, database)) = setting(survey, "GOSUMDB")
        && let Some((_, url)) = database.split_once(' ')
    {
        survey.url(&place, "checksum database", &with_scheme(url));
    }
    let private = setting(survey, "GONOPROXY").or_else(|| setting(survey, "GOPRIVATE"));
    let private = private.map(|(_, patterns)| patterns).unwrap_or_default();
    for path in paths {
        survey.need(GO, &path);
        let Some((place, text)) = survey.open(GO, &path) else { continue };
        for module in modules(&text) {
            if all_direct || private.split(',').any(|pattern| covers(pattern, module)) {
                survey.repository(&place, "module fetched directly", &with_scheme(module));
            }
        }
    }
}

/// The environment wins over what `go env -w` wrote, and that over the toolchain's defaults.
fn setting(survey: &mut Survey, name: &str) -> Option<(Location, String)> {
    survey.variable(GO, name).or_else(|| {
        survey.configs(GO, &CONFIGS).into_iter().find_map(|(place, text)| {
            let value = lines(&text).find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
            Some((place, value.to_owned()))
        })
    })
}

/// The paths that a version follows, which leaves out the module's own and local replacements.
fn modules(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let code = line.split("//").next()?.rsplit("=>").next()?;
        let mut words = code.split_whitespace().rev();
        let (version, path) = (words.next()?, unquote(words.next()?));
        let host = path.split('/').next()?;
        (version.starts_with('v') && host.contains('.') && !host.starts_with('.')).then_some(path)
    })
}

/// Whether a pattern matches the first elements of a module's path.
fn covers(pattern: &str, module: &str) -> bool {
    let mut elements = module.split('/');
    let mut globs = pattern.trim().trim_end_matches('/').split('/');
    globs.all(|glob| elements.next().is_some_and(|element| matches(glob, element)))
}

fn matches(glob: &str, text: &str) -> bool {
    let Some((first, rest)) = glob.split_once('*') else { return glob == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| {
            middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

fn with_scheme(url: &str) -> String {
    if url.contains("://") { url.to_owned() } else { format!("https://{url}") }
}

const GO: &str = "go";
const CONFIGS: [&str; 4] =
    ["$GOENV", "$XDG_CONFIG_HOME/go/env", "$GOROOT/go.env", "/usr/local/go/go.env"];
