//! The ports that a container's `-p` flags ask for.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::disk::{HostConfig, PortBinding};

/// A TCP port of the host that leads to one of a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PortMapping {
    pub(super) listen: SocketAddr,
    pub(super) port: u16,
}

pub(super) fn requested(flags: &HostConfig) -> Result<Vec<PortMapping>> {
    ensure!(!flags.publish_all_ports, "-P: {CANNOT_CHOOSE}; name each port with -p HOSTPORT:PORT");
    let mut mappings = Vec::new();
    for (target, bindings) in flags.port_bindings.iter().flatten() {
        for binding in bindings.iter().flatten() {
            mappings.push(mapping(target, binding).with_context(|| format!("-p {target}"))?);
        }
    }
    ensure!(mappings.len() <= MAX_PORTS, "-p: a container can publish at most {MAX_PORTS} ports");
    Ok(mappings)
}

/// `target` is the container's port, such as `80/tcp`.
fn mapping(target: &str, binding: &PortBinding) -> Result<PortMapping> {
    let (port, protocol) = target.split_once('/').unwrap_or((target, "tcp"));
    if !protocol.eq_ignore_ascii_case("tcp") {
        bail!("{} ports cannot be published on a guarded network", protocol.to_uppercase());
    }
    let port = port.parse().ok().filter(|&port| port > 0).context("ports are 1 to 65535")?;
    let Some(host_port) = binding.host_port.parse().ok().filter(|&port| port > 0) else {
        bail!("{CANNOT_CHOOSE}; name one, as in -p 8080:{port}");
    };
    let address: IpAddr = match binding.host_ip.trim_matches(['[', ']']) {
        "" => Ipv4Addr::LOCALHOST.into(),
        text => text.parse().with_context(|| format!("{text:?} is not an address"))?,
    };
    Ok(PortMapping { listen: SocketAddr::new(address, host_port), port })
}

const CANNOT_CHOOSE: &str =
    "the driver does not choose a port of the host, as Docker could not show it";
/// Each takes a descriptor of the daemon's, and a call while Docker waits for the join.
const MAX_PORTS: usize = 256;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_tcp_from_one_named_port_is_taken() {
        let read = |target: &str, ip: &str, port: &str| {
            let flags = json!({"PortBindings": {target: [{"HostIp": ip, "HostPort": port}]}});
            match requested(&serde_json::from_value(flags).unwrap()) {
                Ok(mappings) => format!("{} {}", mappings[0].listen, mappings[0].port),
                Err(error) => format!("{error:#}"),
            }
        };
        assert_eq!(read("80/tcp", "", "8080"), "127.0.0.1:8080 80");
        assert_eq!(read("80", "0.0.0.0", "8080"), "0.0.0.0:8080 80");
        assert_eq!(read("80/tcp", "::1", "8080"), "[::1]:8080 80");
        assert!(read("80/sctp", "", "8080").starts_with("-p 80/sctp: SCTP ports cannot"));
        for unnamed in ["", "0", "8080-8090"] {
            assert!(read("80/tcp", "", unnamed).ends_with("name one, as in -p 8080:80"));
        }
    }
}
