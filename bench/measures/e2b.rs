//! `outgate serve` on containers, as E2B's newest Python SDK sees it. `bench/e2b_client.py` does the timing.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use outgate_lab::{Process, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let _gateway = Gateway::start(&lab)?;
    fs::write(lab.path("keys"), KEY)?;
    let serve =
        lab.outgate().args(["serve", "--listen", "127.0.0.1:8080", "--allow", "example.test"]);
    let mut server = serve
        .arg("--key-file")
        .arg(lab.path("keys"))
        .with(|it| it.stderr(Stdio::null()))
        .spawn()?;

    let time = || {
        let listens =
            || lab.host().enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, 8080)).is_ok());
        wait_until("the server listen", || listens().unwrap_or_default())?;
        let client = lab.host().command(format!("{REPOSITORY}/target/tools/e2b-newest/bin/python"));
        let client = client.with(|it| it.env_clear()).env("E2B_API_KEY", KEY);
        let client = client.env("E2B_API_URL", URL).env("E2B_SANDBOX_URL", URL);
        client.args([format!("{REPOSITORY}/bench/e2b_client.py"), setup.rounds.to_string()]).read()
    };
    let said = time();
    Process(server.id()).signal(Signal::TERM)?;
    server.wait()?;
    let mut samples: HashMap<String, Vec<f64>> = serde_json::from_str(&said?)?;

    let commands = lab.journal().count(&json!({ "command": "/bin/bash", "exit_status": 0 }));
    ensure!(commands == 1 + 244 * setup.rounds as u64, "the journal has {commands} commands");
    let row = |(key, measure, unit): (&str, &str, _)| {
        Ok(Row::alone(
            measure,
            Spread::of(samples.remove(key).context("a measure is missing")?),
            unit,
        ))
    };
    ROWS.into_iter().map(row).collect()
}

const ROWS: [(&str, &str, &str); 4] = [
    ("first_output", "E2B: from `create` to a command's output", "ms"),
    ("round_trip", "E2B: a command's round trip", "ms"),
    ("at_once", "E2B: 100 sandboxes at once, until each has answered", "s"),
    ("rate", "E2B: starts, 8 at a time", "a second"),
];
const KEY: &str = "e2b_0123456789abcdef0123456789abcdef";
const URL: &str = "http://127.0.0.1:8080";
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
