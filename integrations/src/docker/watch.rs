//! Finds guarded containers that have gained an unguarded network. Docker does not ask us before it
//! connects a running container to one.

use std::time::Duration;

use anyhow::Result;
use outgate_api::client::Client;
use outgate_api::control::Tampering;
use tracing::{debug, error};

use super::admission::CONTAINER_ID;
use super::engine::DockerApi;
use super::networks::Networks;

pub(super) async fn for_other_networks(gateway: Client, engine: DockerApi, networks: Networks) {
    loop {
        if !networks.is_empty()
            && let Err(refusal) = disconnect_unguarded(&gateway, &engine).await
        {
            debug!(%refusal, "cannot look for unguarded networks");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn disconnect_unguarded(gateway: &Client, engine: &DockerApi) -> Result<()> {
    let (containers, all) = (engine.running().await?, engine.networks().await?);
    for container in &containers {
        let networks = container.networks(&all).filter_map(|(_, network)| network);
        let (ours, others): (Vec<_>, Vec<_>) = networks.partition(|it| it.is_guarded());
        for other in others.iter().filter(|_| !ours.is_empty()) {
            let outcome = match engine.disconnect(&other.id, &container.id).await {
                Ok(()) => "disconnected".into(),
                Err(error) => format!("{error:#}"),
            };
            let detail = format!("it was on the unguarded network {:?}; {outcome}", other.name);
            error!(container = container.name(), detail, "a container had a second way out");
            let labels = [(CONTAINER_ID.into(), container.id.as_str().into())].into();
            gateway.report_tampering(&Tampering { labels, detail }).await?;
        }
    }
    Ok(())
}

const INTERVAL: Duration = Duration::from_secs(1);
