//! Listens on the host for containers' published ports, and hands each connection to the gateway.
//!
//! An endpoint's ports are saved as `docker-ports/ID.json` in the runtime folder, for the next daemon.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use outgate_api::client::Client;
use outgate_api::control::Sandbox;
use outgate_api::http::accepted;
use outgate_common::file;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tracing::{debug, warn};

use super::container::Id;
use super::ports::PortMapping;

pub(super) struct Publisher {
    gateway: Client,
    folder: PathBuf,
    /// By the endpoint's id.
    open: Mutex<HashMap<Id, OpenPorts>>,
}

/// The ports of one endpoint.
#[derive(Debug, Serialize, Deserialize)]
struct Publication {
    version: u32,
    container: String,
    sandbox: String,
    sandbox_id: String,
    ports: Vec<PortMapping>,
}

struct OpenPorts {
    publication: Publication,
    listeners: JoinSet<()>,
    /// The ports that something else held when this daemon started.
    unbound: Vec<PortMapping>,
}

impl Publisher {
    /// Listens again on the ports that an earlier daemon saved.
    pub(super) fn restore(gateway: Client, runtime_dir: &Path) -> Arc<Self> {
        let (folder, mut open) = (runtime_dir.join("docker-ports"), HashMap::new());
        for path in fs::read_dir(&folder).into_iter().flatten().flatten().map(|it| it.path()) {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            let Ok(endpoint) = Id::try_from(stem.into_owned()) else { continue };
            match fs::read(&path).map_err(Into::into).and_then(|it| Publication::parse(&it)) {
                Ok(publication) => {
                    let unbound = publication.ports.clone();
                    let mut ports = OpenPorts { publication, listeners: JoinSet::new(), unbound };
                    for error in ports.bind_missing(&gateway) {
                        warn!(
                            error = format!("{error:#}"),
                            "a published port waits until it is free"
                        );
                    }
                    open.insert(endpoint, ports);
                }
                Err(error) => warn!(path = %path.display(), %error, "cannot publish ports again"),
            }
        }
        let publisher = Arc::new(Self { gateway, folder, open: Mutex::new(open) });
        tokio::spawn(Arc::clone(&publisher).maintain());
        publisher
    }

    /// Publishes all of `ports` or none. A container's first endpoint to ask gets them.
    pub(super) async fn open(
        &self,
        endpoint: &Id,
        container: &Id,
        sandbox: &Sandbox,
        ports: Vec<PortMapping>,
    ) -> Result<()> {
        let mut open = self.open.lock().await;
        // The new sandbox may have the name, or want the ports, of one that is gone.
        self.close_abandoned(&mut open).await?;
        if ports.is_empty()
            || open.values().any(|it| it.publication.container == container.as_str())
        {
            return Ok(());
        }
        let bound = ports.iter().map(|it| listen(it.listen, false)).collect::<Result<Vec<_>>>()?;
        for PortMapping { listen, port } in &ports {
            let published = self.gateway.publish(&sandbox.name, *listen, *port).await;
            published.with_context(|| format!("-p {listen}:{port}"))?;
        }
        let publication = Publication {
            version: VERSION,
            container: container.as_str().into(),
            sandbox: sandbox.name.clone(),
            sandbox_id: sandbox.id.clone(),
            ports,
        };
        let save = || {
            fs::create_dir_all(&self.folder)?;
            file::replace(&self.path(endpoint), &serde_json::to_vec(&publication)?, 0o600)
        };
        save().context("cannot save the published ports")?;
        let mut listeners = JoinSet::new();
        for (listener, mapping) in bound.into_iter().zip(&publication.ports) {
            listeners.spawn(serve(
                listener,
                self.gateway.clone(),
                [sandbox.name.clone(), sandbox.id.clone()],
                mapping.port,
            ));
        }
        open.insert(endpoint.clone(), OpenPorts { publication, listeners, unbound: Vec::new() });
        Ok(())
    }

    /// Returns once the endpoint's ports are free, if it has any.
    pub(super) async fn close(&self, endpoint: &Id) {
        self.remove(&mut *self.open.lock().await, endpoint).await;
    }

    async fn maintain(self: Arc<Self>) {
        loop {
            let mut open = self.open.lock().await;
            if let Err(error) = self.close_abandoned(&mut open).await {
                debug!(%error, "cannot tell whether published ports are still wanted");
            }
            open.values_mut().for_each(|ports| drop(ports.bind_missing(&self.gateway)));
            drop(open);
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// Closes the ports of sandboxes that are gone. We hear of no leave if Docker is killed, or if
    /// a container stops while no daemon runs.
    async fn close_abandoned(&self, open: &mut HashMap<Id, OpenPorts>) -> Result<()> {
        if open.is_empty() {
            return Ok(());
        }
        let sandboxes = self.gateway.sandboxes().await?;
        let is_gone = |it: &OpenPorts| !sandboxes.iter().any(|s| s.id == it.publication.sandbox_id);
        let gone: Vec<_> =
            open.iter().filter(|(_, it)| is_gone(it)).map(|(id, _)| id.clone()).collect();
        for endpoint in &gone {
            self.remove(open, endpoint).await;
        }
        Ok(())
    }

    async fn remove(&self, open: &mut HashMap<Id, OpenPorts>, endpoint: &Id) {
        let _ = fs::remove_file(self.path(endpoint));
        if let Some(mut ports) = open.remove(endpoint) {
            ports.listeners.shutdown().await;
        }
    }

    fn path(&self, endpoint: &Id) -> PathBuf {
        self.folder.join(format!("{}.json", endpoint.as_str()))
    }
}

impl OpenPorts {
    /// Tries each port that has no listener, and returns why some still have none.
    fn bind_missing(&mut self, gateway: &Client) -> Vec<anyhow::Error> {
        let mut errors = Vec::new();
        for mapping in std::mem::take(&mut self.unbound) {
            match listen(mapping.listen, true) {
                Ok(listener) => {
                    let Publication { sandbox, sandbox_id, .. } = &self.publication;
                    let sandbox = [sandbox.clone(), sandbox_id.clone()];
                    self.listeners.spawn(serve(listener, gateway.clone(), sandbox, mapping.port));
                }
                Err(error) => {
                    self.unbound.push(mapping);
                    errors.push(error);
                }
            }
        }
        errors
    }
}

impl Publication {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let publication: Self = serde_json::from_slice(bytes)?;
        ensure!(publication.version == VERSION, "its version needs a newer Outgate");
        Ok(publication)
    }
}

/// A daemon that takes over listens beside the old one, so that the port is never closed. A new
/// port becomes shareable only once it is bound, so that a port in use is still refused.
fn listen(address: SocketAddr, is_restored: bool) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(is_restored)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        sockopt::set_socket_reuseport(&listener, true)?;
        io::Result::Ok(listener)
    };
    listen().with_context(|| format!("-p: cannot listen on {address}"))
}

/// The gateway judges, records and relays each connection. One that it refuses is reset.
async fn serve(listener: TcpListener, gateway: Client, sandbox: [String; 2], port: u16) {
    let mut pending = JoinSet::new();
    loop {
        while pending.len() >= MAX_PENDING {
            pending.join_next().await;
        }
        let Some((stream, _)) = accepted(listener.accept().await).await else { continue };
        let Ok(stream) = stream.into_std() else { continue };
        let (gateway, [sandbox, id]) = (gateway.clone(), sandbox.clone());
        pending.spawn(async move {
            if let Err(error) = gateway.inbound_direct((&sandbox, &id), port, stream.into()).await {
                debug!(sandbox, port, %error, "a connection to a published port was not taken");
            }
        });
    }
}

const VERSION: u32 = 1;
const BACKLOG: u32 = 1024;
/// The connections of one port that are on their way to the gateway. Others wait in the backlog.
const MAX_PENDING: usize = 16;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_a_later_one_refused() {
        let text = include_str!("../../fixtures/docker-ports-v1.json");
        let ports = Publication::parse(text.as_bytes()).unwrap().ports;
        assert_eq!(ports, [PortMapping { listen: "127.0.0.1:8080".parse().unwrap(), port: 80 }]);
        assert!(Publication::parse(text.replacen(":1,", ":2,", 1).as_bytes()).is_err());
    }
}
