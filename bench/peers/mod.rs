//! What people would otherwise use, each by the configuration beside this file.
//!
//! None pays for NAT, connection tracking or a firewall rule. A route makes the guests' traffic local
//! for HAProxy, Envoy and Squid; nginx cannot answer from a foreign address, so guests dial it directly.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use outgate_lab::Lab;

use crate::contestant::{Contestant, Log};
use crate::nginx;
use crate::origin::Origin;
use crate::server::{Server, TOOLS, write_certificate};
use crate::usage::cores;

pub(crate) fn haproxy(lab: &Lab, links: &[String]) -> Result<Contestant> {
    intercept(lab, links)?;
    fs::write(lab.path("haproxy.cfg"), include_str!("haproxy.cfg"))?;
    let haproxy = lab.host().command(program("haproxy")).arg("-f").arg(lab.path("haproxy.cfg"));
    let server = Server::start(lab, "haproxy", haproxy, 0, (443, cores()))?;
    Ok(Contestant::peer(server, Log::Lines("haproxy.out", "egress/original")))
}

pub(crate) fn nginx(lab: &Lab, _: &[String]) -> Result<Contestant> {
    let command = nginx::command(lab, lab.host(), "front", &fill(lab, include_str!("nginx.conf")))?;
    let server = Server::start(lab, "front", command, cores(), (443, cores()))?;
    Ok(Contestant::peer(server, Log::Lines("access.log", ":443 200 ")).at(Lab::HOST.into()))
}

pub(crate) fn envoy(lab: &Lab, links: &[String]) -> Result<Contestant> {
    intercept(lab, links)?;
    fs::write(lab.path("envoy.yaml"), fill(lab, include_str!("envoy.yaml")))?;
    let envoy = lab.host().command(format!("{TOOLS}/envoy/bin/envoy"));
    let envoy = envoy
        .args(["--disable-hot-restart", "--log-level", "error"])
        .args(["--concurrency", &cores().to_string(), "--config-path"])
        .arg(lab.path("envoy.yaml"));
    let server = Server::start(lab, "envoy", envoy, 0, (443, cores()))?;
    Ok(Contestant::peer(server, Log::Lines("access.log", Origin::NAME)))
}

pub(crate) fn squid(lab: &Lab, links: &[String]) -> Result<Contestant> {
    intercept(lab, links)?;
    if !lab.path("cert.pem").exists() {
        write_certificate(lab)?;
    }
    fs::write(lab.path("access.log"), "")?;
    fs::set_permissions(lab.path("access.log"), Permissions::from_mode(0o666))?;
    // Its workers meet in fixed folders, and read its files as a user who may not enter the checkout.
    let config = include_str!("squid.conf").replace("@PEERS@", "/run/peers");
    fs::write(lab.path("squid.conf"), fill(lab, &config))?;
    let script = r#"mount -t tmpfs none /dev/shm && mount -t tmpfs none /run &&
        mkdir -m 777 /run/squid /run/peers && mount --bind "$0" /run/peers &&
        exec /run/peers/usr/sbin/squid --foreground -f "$1""#;
    let squid = lab.host().command("unshare").args(["--mount", "sh", "-c", script]);
    let squid = squid.arg(format!("{TOOLS}/peers")).arg(lab.path("squid.conf"));
    // One more child coordinates the workers.
    let children = cores() + usize::from(cores() > 1);
    let server = Server::start(lab, "squid", squid, children, (443, cores()))?;
    Ok(Contestant::peer(server, Log::Lines("access.log", "TCP_TUNNEL")))
}

/// A caching resolver on the lab's host that knows only the origin's name, and logs each query.
pub(crate) fn dnsmasq(lab: &Lab) -> Result<Server> {
    let dnsmasq = lab.host().command(program("dnsmasq"));
    let dnsmasq = dnsmasq
        .args(["--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--user=root"])
        .args(["--no-resolv", "--no-hosts", "--log-queries", "--log-facility=-"])
        .args(["--bind-interfaces", &format!("--listen-address={}", Lab::HOST)])
        .arg(format!("--server=/{}/{}", Origin::NAME, Lab::RESOLVER));
    Server::start(lab, "dnsmasq", dnsmasq, 0, (53, 1))
}

fn intercept(lab: &Lab, links: &[String]) -> Result<()> {
    let rules = links.iter().map(|link| format!("rule add iif {link} table 100"));
    for line in rules.chain(["route add local default dev lo table 100".into()]) {
        lab.host().command("ip").args(line.split(' ')).read()?;
    }
    Ok(())
}

fn program(name: &str) -> String {
    format!("{TOOLS}/peers/usr/sbin/{name}")
}

fn fill(lab: &Lab, config: &str) -> String {
    config
        .replace("@PEERS@", &format!("{TOOLS}/peers"))
        .replace("@LOGS@", &lab.path("").to_string_lossy())
        .replace("@CORES@", &cores().to_string())
}
