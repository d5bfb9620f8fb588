//! nginx as a web server and as an HTTP proxy, and h2load as its client.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, ensure};
use outgate_lab::{Command, Lab, Namespace};

use crate::origin::Origin;
use crate::server::{Server, TOOLS, write_certificate};
use crate::usage::cores;

pub(crate) const PAGE_BYTES: usize = 1024;

/// An origin in the lab's internet whose every page has [`PAGE_BYTES`]. It speaks TLS on port 443.
pub(crate) fn origin(lab: &Lab, port: u16) -> Result<(Server, IpAddr)> {
    let address = lab.name(Origin::NAME);
    lab.internet().add_address("lo", &format!("{address}/32"))?;
    write_certificate(lab)?;
    let page = format!("location / {{ return 200 {}; }}", "x".repeat(PAGE_BYTES));
    Ok((serve(lab, lab.internet(), "origin", (address, port).into(), ("", &page))?, address))
}

/// A proxy on the lab's host that logs to `front.log` and keeps its connections to `origin`.
/// `location` is further lines for that block.
pub(crate) fn front(lab: &Lab, origin: SocketAddr, location: &str) -> Result<Server> {
    let scheme = if origin.port() == 443 { "https" } else { "http" };
    let upstream = format!("upstream origin {{ server {origin}; keepalive 64; {ENDLESS} }}");
    let server = format!(
        "access_log front.log combined buffer=64k flush=1s;
         location = /page {{
             proxy_pass {scheme}://origin; proxy_http_version 1.1; proxy_set_header Connection '';
             {location}
         }}"
    );
    serve(lab, lab.host(), "front", (Lab::HOST, origin.port()).into(), (&upstream, &server))
}

/// Makes requests over kept connections, and requires a whole page for each. On port 443
/// `protocol` is asked for by ALPN. With a file of JSON as their `body`, they are POSTs.
pub(crate) fn load(
    guest: &Namespace,
    to: SocketAddr,
    protocol: &str,
    requests: usize,
    body: Option<&Path>,
) -> Result<()> {
    let (scheme, choice) = match to.port() {
        443 => ("https", format!("--npn-list={protocol}")),
        _ => ("http", "--h1".into()),
    };
    let report = guest
        .command("h2load")
        .args([format!("--requests={requests}"), format!("--clients={CONNECTIONS}"), choice])
        .args([format!("--connect-to={to}"), "--connection-inactivity-timeout=30".into()])
        .args(body.iter().flat_map(|it| {
            [format!("--data={}", it.display()), "-Hcontent-type: application/json".into()]
        }))
        .arg(format!("{scheme}://{}/page", Origin::NAME))
        .read()?;
    let proofs = [
        format!("Application protocol: {protocol}"),
        format!("status codes: {requests} 2xx"),
        format!("({}) data", requests * PAGE_BYTES),
    ];
    ensure!(proofs.iter().all(|proof| report.contains(proof)), "the load failed:\n{report}");
    Ok(())
}

/// nginx with this configuration, whose paths start from the lab's folder.
pub(crate) fn command(lab: &Lab, inside: &Namespace, name: &str, config: &str) -> Result<Command> {
    let file = lab.path(format!("{name}.conf"));
    fs::write(&file, config)?;
    let nginx = inside.command(format!("{TOOLS}/nginx"));
    Ok(nginx.args(["-e", "stderr", "-p"]).arg(lab.path("")).arg("-c").arg(file))
}

/// `http` and `server` are further lines for those blocks.
fn serve(
    lab: &Lab,
    inside: &Namespace,
    name: &str,
    address: SocketAddr,
    (http, server): (&str, &str),
) -> Result<Server> {
    let workers = cores();
    let tls = if address.port() == 443 { "ssl http2" } else { "" };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {name}-temp;"))
        .concat();
    let config = format!(
        "daemon off; worker_processes {workers}; pid {name}.pid; events {{}}
         http {{
             access_log off; {temporary} {http}
             server {{
                 listen {address} {tls} reuseport; {ENDLESS}
                 ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                 {server}
             }}
         }}"
    );
    let command = command(lab, inside, name, &config)?;
    Server::start(lab, name, command, workers, (address.port(), workers))
}

const ENDLESS: &str = "keepalive_requests 1000000;";
/// Enough that no core waits for a round trip, and few enough that handshakes count for little.
const CONNECTIONS: usize = 32;
