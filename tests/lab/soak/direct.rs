//! One sandbox whose flows go past the proxy: to a service of the host, and from the host to it.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use outgate_lab::{Connection, Namespace, Origin};

use super::guest::BRIEF;
use super::world::publish;
use crate::support::guests::cli;
use crate::support::*;

pub(super) struct Direct {
    guest: Namespace,
    /// Each server, with the reason in the records of its flows.
    pub(super) servers: [(&'static str, Origin); 2],
}

impl Direct {
    pub(super) fn attach(lab: &Lab) -> Result<Self> {
        let guest = lab.guest("direct", 0)?;
        let servers = [
            ("passthrough", lab.serve_in(lab.host(), SERVICE, Connection::echo)?),
            ("ingress", lab.serve_in(&guest, LISTENER, Connection::echo)?),
        ];
        publish(lab, "direct", &format!("ingress: [{{from: host, ports: [{}]}}]", LISTENER.1))?;
        let flags = format!("--policy direct --passthrough {}", SocketAddr::from(SERVICE));
        cli(lab, &format!("attach --name direct --interface direct {flags}"))?;
        Ok(Self { guest, servers })
    }

    /// Tries an echo each way. Only the servers can tell what came of it.
    pub(super) fn exchange(&self, lab: &Lab) {
        for (from, to) in [(&self.guest, SERVICE), (lab.host(), LISTENER)] {
            let echo = || {
                let stream = from.enter(|| TcpStream::connect_timeout(&to.into(), BRIEF))??;
                stream.set_read_timeout(Some(BRIEF))?;
                assert_echoes(&stream, payload(1000))
            };
            let _ = echo();
        }
    }
}

const SERVICE: (Ipv4Addr, u16) = (Lab::HOST, 8080);
const LISTENER: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 200, 0, 2), 9090);
