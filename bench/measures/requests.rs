//! Requests a second on kept connections, plain and inspected, beside nginx as a proxy.

use std::fs;
use std::net::SocketAddr;

use anyhow::Result;
use outgate_lab::{Lab, wait_until};
use serde_json::json;

use crate::contestant::OUTGATE;
use crate::load::look_up;
use crate::nginx;
use crate::origin::Origin;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::server::count_lines;
use crate::table::Row;

pub(super) fn plain(setup: &Setup) -> Result<Vec<Row>> {
    race(setup, 80, Origin::NAME, "", &[("Plain HTTP requests", "http/1.1")])
}

pub(super) fn inspected(setup: &Setup) -> Result<Vec<Row>> {
    let rule = format!("{{host: {}, http: [{{methods: [GET], path: /page}}]}}", Origin::NAME);
    let verify = format!(
        "proxy_ssl_name {}; proxy_ssl_protocols TLSv1.3; proxy_ssl_server_name on;
         proxy_ssl_verify on; proxy_ssl_trusted_certificate cert.pem;",
        Origin::NAME
    );
    let protocols =
        [("Inspected requests, HTTP/1.1", "http/1.1"), ("Inspected requests, HTTP/2", "h2")];
    race(setup, 443, &rule, &verify, &protocols)
}

/// `rule` is Outgate's, and `location` is for nginx.
fn race(
    setup: &Setup,
    port: u16,
    rule: &str,
    location: &str,
    protocols: &[(&str, &str)],
) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (_origin, address) = nginx::origin(&lab, port)?;
    fs::write(lab.path("config.yaml"), "upstream_ca: cert.pem")?;
    let guests = [setup.guest(&lab, "guarded", 0)?, setup.guest(&lab, "plain", 1)?];
    let front = nginx::front(&lab, (address, port).into(), location)?;
    let gateway = Gateway::start(&lab)?;
    gateway.attach_with("guarded", &format!("allow: [{rule}]"))?;
    look_up(&guests[0], address)?;

    let lanes = [(&gateway.processes, address), (&front.processes, Lab::HOST.into())];
    let mut rows = Vec::new();
    for &(measure, protocol) in protocols {
        let work = Work {
            measure: measure.into(),
            amount: REQUESTS as f64,
            figure: Figure::Rate("a second"),
            cpu: ("µs each", 1e6),
        };
        rows.extend(work.compare(setup.rounds, &[OUTGATE, "nginx"], |index| {
            let (processes, to) = lanes[index];
            let to = SocketAddr::new(to, port);
            Turn::take(processes, || nginx::load(&guests[index], to, protocol, REQUESTS, None))
        })?);
    }

    let made = REQUESTS * protocols.len() * (setup.rounds + 1);
    let recorded = json!({ "event": "request", "verdict": "allow", "status": 200 });
    wait_until("the journal have each request", || lab.journal().count(&recorded) == made as u64)?;
    wait_until("nginx log each request", || count_lines(&lab, "front.log", "/page") == made)?;
    Ok(rows)
}

const REQUESTS: usize = 20_000;
