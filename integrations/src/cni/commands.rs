//! The commands of the CNI specification, version 1.1.0.

use std::path::PathBuf;

use outgate_api::client;
use outgate_api::control::{Attachment, Layer};
use outgate_api::kubernetes::{Offer, Pod};
use outgate_api::record::Labels;
use outgate_ebpf::{ContainerNetwork, HostEnd};
use serde_json::Value;

use super::failure::{CniError, Code};
use super::request::{Arguments, CniEndpoint, Mapping, NETWORK_LABEL, PluginConfig, required};
use super::sandboxes;

/// Guards the container's interface, and gives the result of the plugins before us.
pub(super) async fn add(entry: PluginConfig) -> Result<Value, CniError> {
    entry.check("ADD", "0.3.0")?;
    let (endpoint, netns) = (CniEndpoint::from_env()?, PathBuf::from(required("CNI_NETNS")?));
    let (arguments, mut result) = (Arguments::from_env()?, entry.previous()?);
    result.entry("cniVersion").or_insert_with(|| entry.0["cniVersion"].clone());

    let (offer, namespace) = offer(&entry, &arguments).await?;
    let policy = offer.choose(entry.asked())?;
    if offer.exempt {
        return Ok(result.into());
    }
    let mut labels = endpoint.labels(&entry.network()?);
    let known_as =
        arguments.name().unwrap_or(endpoint.container.get(..12).unwrap_or(&endpoint.container));
    let known_as = Vec::from_iter(namespace.into_iter().chain([known_as])).join(".");
    let name = sandboxes::name(&known_as, &labels);
    let described = match namespace {
        Some(_) => {
            vec![("namespace", namespace), ("pod", arguments.name()), ("uid", arguments.uid())]
        }
        None => vec![("container", arguments.name())],
    };
    labels.extend(described.into_iter().filter_map(|(key, it)| Some((key.into(), it?.into()))));
    let attachment = Attachment {
        interface: host_end(&ContainerNetwork::open(&netns)?, &endpoint.ifname)?.name,
        policy: policy.iter().cloned().map(Layer::Name).collect(),
        labels,
        pod: namespace.map(|namespace| Pod {
            namespace: namespace.into(),
            asked: entry.asked().map(Into::into),
            given: policy,
        }),
        ..Attachment::default()
    };
    sandboxes::attach(&entry.client()?, &netns, &name, &attachment).await?;
    Ok(result.into())
}

pub(super) async fn delete(entry: PluginConfig, endpoint: CniEndpoint) -> Result<(), CniError> {
    sandboxes::detach(&entry.client()?, &endpoint.labels(&entry.network()?)).await
}

/// Fails unless the container is exempt, or guarded on every way out.
pub(super) async fn check(entry: PluginConfig) -> Result<(), CniError> {
    entry.check("CHECK", "0.4.0")?;
    let (endpoint, netns) = (CniEndpoint::from_env()?, PathBuf::from(required("CNI_NETNS")?));
    entry.previous()?;
    if offer(&entry, &Arguments::from_env()?).await?.0.exempt {
        return Ok(());
    }
    let end = host_end(&ContainerNetwork::open(&netns)?, &endpoint.ifname)?;
    let found = sandboxes::find(&entry.client()?, &endpoint.labels(&entry.network()?)).await?;
    if end.has_entry_program && found.iter().any(|sandbox| sandbox.interface == end.name) {
        return Ok(());
    }
    let state = if end.has_entry_program { "closed" } else { "open" };
    Err(Code::NotGuarded.because(format!("{} is not attached, and is {state}", end.name)))
}

/// Detaches this network's sandboxes that the runtime no longer knows.
pub(super) async fn collect_garbage(entry: PluginConfig) -> Result<(), CniError> {
    entry.check("GC", "1.1.0")?;
    // Without a list, any of them may be running.
    let Some(valid) = entry.valid_endpoints()? else { return Ok(()) };
    let (client, network) = (entry.client()?, entry.network()?);
    let valid: Vec<_> = valid.iter().map(|endpoint| endpoint.labels(&network)).collect();
    let mut outcome = Ok(());
    for sandbox in
        sandboxes::find(&client, &Labels::from([(NETWORK_LABEL.into(), network)])).await?
    {
        if !valid.iter().any(|labels| sandboxes::has_labels(&sandbox, labels)) {
            outcome = outcome.and(client.detach(&sandbox.name, false).await.map(drop));
        }
    }
    Ok(outcome?)
}

/// Fails if an ADD would, for want of a daemon that is ready.
pub(super) async fn status(entry: PluginConfig) -> Result<(), CniError> {
    entry.check("STATUS", "1.1.0")?;
    entry.client()?.ready().await.map_err(|error| {
        let is_ours = matches!(error, client::Error::Connect(..));
        CniError { code: if is_ours { Code::Unavailable } else { Code::Down }, ..error.into() }
    })
}

/// What the container may have, and its Kubernetes namespace if that decided it.
async fn offer<'a>(
    entry: &PluginConfig,
    arguments: &'a Arguments,
) -> Result<(Offer, Option<&'a str>), CniError> {
    Ok(match (entry.mapping()?, arguments.namespace()) {
        (Mapping::Fixed(policy), _) => (Offer { exempt: false, policies: vec![policy] }, None),
        (Mapping::Kubernetes { .. }, None) => (Offer::default(), None),
        (Mapping::Kubernetes { exempt }, Some(namespace)) => {
            let offer = if exempt.iter().any(|it| it == namespace) {
                Offer { exempt: true, policies: Vec::new() }
            } else {
                entry.client()?.offer(namespace).await?
            };
            (offer, Some(namespace))
        }
    })
}

/// The host's end of `ifname`, provided that every other way out is guarded already.
fn host_end(container: &ContainerNetwork, ifname: &str) -> Result<HostEnd, CniError> {
    let (mut own, others): (Vec<_>, _) =
        container.exits()?.into_iter().partition(|exit| exit.name == ifname);
    let Some(own) = own.pop() else {
        let message = format!("the container has no interface {ifname:?} that leads out of it");
        return Err(Code::Unguardable.because(message));
    };
    let own = own.host_end?;
    match others.iter().find(|exit| !exit.host_end.as_ref().is_ok_and(|end| end.has_entry_program)) {
        Some(open) => Err(Code::Unguardable.because(format!(
            "the container also has {}, which is not guarded; chain this plugin in each of its networks",
            open.name
        ))),
        None => Ok(own),
    }
}
