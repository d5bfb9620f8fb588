//! A wire that is attached to a gateway. Only this gives a sandbox its network.

use std::path::PathBuf;

use outgate_api::client::Client;
use outgate_api::control::Attachment;
use outgate_ebpf::Wire;
use outgate_runner::{Network, Sandbox};
use tokio::task::spawn_blocking;

use super::{Denials, Gateway};

pub(crate) struct Guarded<'a> {
    gateway: Gateway,
    wire: Wire,
    name: &'a str,
}

impl<'a> Guarded<'a> {
    pub(crate) async fn attach(
        gateway: Gateway,
        wire: Wire,
        name: &'a str,
        attachment: Attachment,
    ) -> anyhow::Result<Self> {
        let attachment = Attachment { netns: Some(wire.outside()), ..attachment };
        if let Err(error) = gateway.client().attach(name, &attachment).await {
            gateway.stop().await;
            return Err(error.into());
        }
        Ok(Self { gateway, wire, name })
    }

    /// Has `sandbox` trust the gateway's CA, if any of its TLS is inspected.
    pub(crate) async fn acquaint(
        &self,
        sandbox: Sandbox,
        runtime_dir: PathBuf,
    ) -> anyhow::Result<Sandbox> {
        let Some(bundle) = self.client().ca_for(self.name).await? else { return Ok(sandbox) };
        Ok(spawn_blocking(move || sandbox.trusting(bundle.pem, &runtime_dir)).await??)
    }

    pub(crate) fn network(&self) -> Network {
        Network { namespace: self.wire.inside(), resolver: Wire::RESOLVER }
    }

    pub(crate) fn client(&self) -> Client {
        self.gateway.client()
    }

    /// Returns when the last of `denials` is printed and a private gateway has stopped.
    pub(crate) async fn detach(self, denials: Option<Denials>) {
        // Should this fail, the daemon sees the wire vanish with us.
        if self.client().detach(self.name, false).await.is_ok()
            && let Some(denials) = denials
        {
            denials.finish().await;
        }
        self.gateway.stop().await;
    }
}
