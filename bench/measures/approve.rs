//! The time from an approval to the first reply on the connection that waited for it.

use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use outgate_lab::wait_for;
use serde_json::{Value, json};

use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    [10, 10_000].into_iter().map(|rules| under_policy(setup, rules)).collect()
}

/// A grant compiles the policy again, so its size counts.
fn under_policy(setup: &Setup, rules: usize) -> Result<Row> {
    let lab = setup.lab()?;
    let (guest, gateway) = (setup.guest(&lab, "guest", 0)?, Gateway::start(&lab)?);
    let allow = Vec::from_iter((0..rules).map(|it| format!("h{it}.test")));
    gateway
        .attach_with("guest", &json!({ "allow": allow, "ask": ["*.example.test"] }).to_string())?;

    let round = |serial| {
        // Each name is new, so the time includes its lookup.
        let name = format!("n{serial}.example.test");
        let origin = lab.site(&name)?;
        let mut stream = guest.connect((origin.address(), 80))?;
        stream.write_all(format!("GET / HTTP/1.1\r\nHost: {name}\r\n\r\n").as_bytes())?;
        let pending =
            || serde_json::from_slice(&lab.call("GET", "/v1/approvals", "").ok()?.body).ok();
        let question: Value =
            wait_for("the question", || pending().and_then(|mut all: Vec<_>| all.pop()))?;
        let route = format!("/v1/approvals/{}/approve", question["id"].as_str().context("no id")?);

        let approved = Instant::now();
        gateway.call("POST", &route, None)?;
        let mut status = [0; OK.len()];
        stream.read_exact(&mut status)?;
        ensure!(status == OK, "the request was refused");
        Ok(approved.elapsed().as_secs_f64() * 1e3)
    };
    let samples = (0..4 * setup.rounds).map(round).collect::<Result<Vec<_>>>()?;
    Ok(Row::alone(
        format!("An approval, to the first reply, with {rules} rules"),
        Spread::of(samples),
        "ms",
    ))
}

const OK: &[u8] = b"HTTP/1.1 200";
