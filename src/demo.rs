//! `outgate demo`: real curl in a real sandbox, against a sealed lab.

use std::net::IpAddr;
use std::process::{ExitCode, Stdio};

use anstream::println;
use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result, ensure};
use outgate_lab::{Lab, Origin};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> Result<ExitCode> {
    let outgate = std::env::current_exe().context("cannot find this program")?;
    let lab = Lab::builder(outgate).build()?;
    let sites = [
        (API, lab.site(API)?),
        (PASTE, lab.site(PASTE)?),
        (INTRANET, lab.site_at(INTRANET, [10, 0, 0, 7])?),
    ];
    let [(_, api), (_, paste), _] = &sites;

    println!("{BOLD}Outgate demo{BOLD:#}");
    println!("Each step runs curl in a new sandbox, in a sealed network with three servers:\n");
    println!("   {COMMAND}$ outgate run {} -- curl …{COMMAND:#}", POLICY.join(" "));
    for (number, step) in (1..).zip(steps(api.address(), paste.address())) {
        println!("\n{BOLD}{number}. {}{BOLD:#}", step.title);
        step.perform(&lab).with_context(|| format!("step {number} went wrong"))?;
    }
    show_far_side(&lab, &sites)?;

    println!("\n{BOLD}What was recorded{BOLD:#}\n   {COMMAND}$ outgate log{COMMAND:#}");
    lab.outgate().arg("log").with(|log| log.stdout(Stdio::inherit())).read()?;
    println!(
        "\nNow try your own:  {COMMAND}outgate run --allow example.com -- curl https://example.com/{COMMAND:#}"
    );
    Ok(ExitCode::SUCCESS)
}

/// One run of curl, and what must come of it.
struct Step {
    title: &'static str,
    /// The sandbox's name, by which the log tells the steps apart.
    sandbox: &'static str,
    host: &'static str,
    /// Where curl connects, if it is not to ask DNS.
    address: Option<IpAddr>,
    /// curl's exit status.
    status: i32,
    /// Fields of a record that the step must leave.
    record: Value,
    moral: &'static str,
}

fn steps(api: IpAddr, paste: IpAddr) -> [Step; 5] {
    [
        Step {
            title: "An allowed name",
            sandbox: "allowed",
            host: API,
            address: None,
            status: 0,
            record: json!({"event": "connect", "verdict": "allow", "address": api}),
            moral: "It just works: no proxy settings, and TLS from end to end.",
        },
        Step {
            title: "A name that no rule allows",
            sandbox: "unlisted",
            host: PASTE,
            address: None,
            status: CURL_CANNOT_RESOLVE,
            record: json!({"event": "dns", "verdict": "deny", "reason": "no-rule"}),
            moral: "Refused at once, with the flag that would allow it.",
        },
        Step {
            title: "The same name, skipping DNS",
            sandbox: "no-dns",
            host: PASTE,
            address: Some(paste),
            status: CURL_HANDSHAKE_FAILED,
            record: json!({"event": "connect", "verdict": "deny", "reason": "no-rule"}),
            moral: "Knowing the address is no help.",
        },
        Step {
            title: "A false SNI: the allowed name, sent to the other server's address",
            sandbox: "false-sni",
            host: API,
            address: Some(paste),
            status: 0,
            record: json!({"event": "connect", "address": api, "original_address": paste}),
            moral: "The connection went to the name's true owner instead.",
        },
        Step {
            title: "An allowed name that resolves to a private address",
            sandbox: "private",
            host: INTRANET,
            address: None,
            status: CURL_CANNOT_RESOLVE,
            record: json!({"event": "dns", "verdict": "deny", "reason": "private-address"}),
            moral: "The address was neither dialled nor shown to the sandbox.",
        },
    ]
}

impl Step {
    fn perform(mut self, lab: &Lab) -> Result<()> {
        let pin = self.address.map(|address| format!("--resolve {}:443:{address} ", self.host));
        let curl = format!("curl -sS {}https://{}/", pin.unwrap_or_default(), self.host);
        println!("   {COMMAND}$ {curl}{COMMAND:#}");

        let run = lab.run().args(["--name", self.sandbox]).args(POLICY);
        let output = run.arg("--").args(curl.split(' ')).output()?;
        for line in String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).lines() {
            let style = if line.starts_with("outgate:") { DENIAL } else { Style::new() };
            println!("   {style}{line}{style:#}");
        }

        let (status, expected) = (output.status, self.status);
        ensure!(status.code() == Some(expected), "curl ended with {status}, not {expected}");
        self.record["sandbox"] = self.sandbox.into();
        ensure!(lab.journal().count(&self.record) > 0, "no record is like {}", self.record);
        println!("   {GOOD}✓ {}{GOOD:#}", self.moral);
        Ok(())
    }
}

fn show_far_side(lab: &Lab, sites: &[(&str, Origin)]) -> Result<()> {
    println!("\n{BOLD}What the far side saw{BOLD:#}");
    let asked = lab.resolver().names_asked();
    println!(
        "   {:<23}{:<15}lookups of {}",
        "the DNS resolver",
        Lab::RESOLVER,
        asked.join(" and ")
    );
    ensure!(asked == [API, INTRANET], "the resolver should have heard the allowed names only");

    for (name, site) in sites {
        let (seen, expected) = (site.visits().len(), if *name == API { 2 } else { 0 });
        println!("   {name:<23}{:<15}{seen} connections", site.address());
        ensure!(seen == expected, "{name} should have seen {expected} connections");
    }
    println!("   {GOOD}✓ Nothing that was denied got out, not even as a DNS query.{GOOD:#}");
    Ok(())
}

const API: &str = "api.example.test";
const PASTE: &str = "paste.example.test";
const INTRANET: &str = "intranet.example.test";
const POLICY: [&str; 4] = ["--allow", API, "--allow", INTRANET];

const CURL_CANNOT_RESOLVE: i32 = 6;
const CURL_HANDSHAKE_FAILED: i32 = 35;

const BOLD: Style = Style::new().bold();
const COMMAND: Style = AnsiColor::Cyan.on_default();
const DENIAL: Style = AnsiColor::Yellow.on_default();
const GOOD: Style = AnsiColor::Green.on_default();
