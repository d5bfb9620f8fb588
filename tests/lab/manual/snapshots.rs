//! The reference pages say what the binary does. `make snapshots` writes them anew.
//!
//! What stands above a page's marker is written by hand, and what follows it is generated here.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::net::UdpSocket;
use std::path::Path;

use outgate_policy::Reason;

use super::REPOSITORY;
use super::help::{Help, Parameter};
use crate::snapshots::compare;
use crate::support::*;

#[test]
fn the_page_of_commands_is_current() -> Result<()> {
    let mut text = String::new();
    // For each flag and its description, the first command that has it.
    let mut described = HashMap::new();
    for help in Help::tree(&lab()?, "")? {
        let is_own =
            |it: &&Parameter| !it.is_global && !matches!(it.name(), "--help" | "--version");
        let parameters = Vec::from_iter(help.parameters.iter().filter(is_own));
        if parameters.is_empty() && !help.subcommands.is_empty() {
            continue;
        }
        let about = Vec::from_iter(help.about.iter().map(|it| it.trim_end_matches('.'))).join(". ");
        let usage = help.usage.replace(" [OPTIONS]", "");
        text +=
            &format!("\n## `{}`\n\n{}.\n", usage.trim_start_matches("outgate "), escape(&about));

        let (mut items, mut repeated) = (String::new(), BTreeMap::<_, Vec<_>>::new());
        for parameter in parameters.iter().filter(|it| !it.lines.is_empty()) {
            let item =
                format!("- `{}`: {}\n", parameter.signature, escape(&parameter.description()));
            let first = described.entry(item.clone()).or_insert_with(|| help.command.clone());
            if *first == help.command || parameter.name() == "--json" {
                items += &item;
            } else if parameter.name().starts_with("--") {
                repeated.entry(first.clone()).or_default().push(format!("`{}`", parameter.name()));
            }
        }
        for (first, flags) in repeated {
            items += &format!("- As for `{first}`: {}\n", flags.join(", "));
        }
        if !items.is_empty() {
            text += &format!("\n{items}");
        }
    }
    assert_contains(&text, "`--resolves-to <ADDR>`");
    compare_page("commands.md", &text)
}

#[test]
fn the_page_of_config_keys_is_current() -> Result<()> {
    let lab = lab()?;
    let mut text = String::from("\n| Key | Meaning |\n|---|---|\n");
    let options = Help::of(&lab, "daemon")?.parameters;
    let mut config = String::new();
    for option in options.iter().filter(|it| it.is_global && it.name() != "--config") {
        let key = option.name().trim_start_matches('-').replace('-', "_");
        assert_contains(&option.lines.concat(), &format!("[env: OUTGATE_{}", key.to_uppercase()));
        let value =
            option.signature.split_once(' ').context("no value")?.1.trim_matches(['<', '>']);
        text += &format!("| `{key}: {value}` | {} |\n", escape(&option.description()));
        config += &format!("{key}:\n");
    }
    // An unknown key is an error, so this shows that the file takes each of them.
    live::write_policy(&lab, lab.path("keys.yaml"), config)?;
    lab.outgate().args(["policy", "schema", "--config"]).arg(lab.path("keys.yaml")).read()?;
    compare_page("config.md", &text)
}

#[test]
fn the_page_of_metrics_is_current() -> Result<()> {
    let scrape = scrape_every_metric()?;
    let mut rows = Vec::new();
    for family in scrape.split("# HELP ").skip(1) {
        let mut lines = family.lines();
        let (name, help) = lines.next().and_then(|it| it.split_once(' ')).context("no help")?;
        let kind = lines.next().and_then(|it| it.rsplit(' ').next()).context("no type")?;
        let pairs = lines.next().and_then(|it| it.split_once('{')).map_or("", |it| it.1).split(',');
        let labels = pairs.filter_map(|pair| Some(pair.split_once('=')?.0));
        let labels = match Vec::from_iter(labels.filter(|label| *label != "le")).join(",") {
            labels if labels.is_empty() => labels,
            labels => format!("{{{labels}}}"),
        };
        rows.push(format!("| `{name}{labels}` | {kind} | {help} |\n"));
    }
    rows.sort();
    compare_page(
        "metrics.md",
        &format!("\n| Metric | Type | Meaning |\n|---|---|---|\n{}", rows.concat()),
    )
}

#[test]
fn the_page_of_reasons_is_current() -> Result<()> {
    let rows = Reason::ALL.iter().map(|reason| format!("| `{reason}` | {} |\n", reason.message()));
    compare_page(
        "reasons.md",
        &format!("\n| Reason | Message |\n|---|---|\n{}", String::from_iter(rows)),
    )
}

/// Some metrics are served only once there is an exporter, a webhook, a verdict and a dropped packet.
fn scrape_every_metric() -> Result<String> {
    let lab = lab()?;
    let config = lab.path("config.yaml");
    let text = "export: [{name: siem, to: 'syslog+udp://127.0.0.1:5514'}]\n\
        approvals: {webhook: {url: 'http://127.0.0.1:8098/', secret_file: webhook.key}}";
    live::write_policy(&lab, &config, text)?;
    live::write_policy(&lab, lab.path("webhook.key"), "a secret that is long enough")?;
    let _receiver = lab.host().enter(|| UdpSocket::bind("127.0.0.1:5514"))??;
    let daemon = lab.daemon(&[&format!("--config={}", config.display())])?;
    let guest = live::guarded(&lab, "box", 0, "allow: []")?;
    guest.udp((Lab::RESOLVER, 9))?.send(b"x")?;
    guest.udp((Lab::RESOLVER, 53))?.send(QUERY)?;

    let scrape = || daemon.call("GET", "/metrics", "").map(|it| it.text()).unwrap_or_default();
    let mut text = String::new();
    wait_until("every metric appear", || {
        text = scrape();
        ["verdicts_total{", "kernel_drops_total{", "webhook_waiting"]
            .iter()
            .all(|name| text.contains(name))
    })?;
    Ok(text)
}

fn compare_page(name: &str, generated: &str) -> Result<()> {
    let path = format!("docs/reference/{name}");
    let page = fs::read_to_string(Path::new(REPOSITORY).join(&path))?;
    let (introduction, _) =
        page.split_once(MARKER).with_context(|| format!("{path} lacks {MARKER}"))?;
    compare(&path, &format!("{introduction}{MARKER}\n{generated}"))
}

/// Keeps Markdown from reading the star of a wildcard as emphasis.
fn escape(text: &str) -> String {
    let parts = text.split('`').enumerate();
    let parts =
        parts.map(|(n, part)| if n % 2 == 0 { part.replace('*', "\\*") } else { part.into() });
    Vec::from_iter(parts).join("`")
}

const MARKER: &str = "<!-- `make snapshots` generates the rest. -->";

/// A DNS query for the address of `a.test`.
const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
