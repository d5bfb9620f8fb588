//! Which containers may join, the names that they answer to, and what their records say of them.

use anyhow::{Result, bail};
use outgate_api::control::{DOCKER_LABEL, DOCKER_LABELS_OMITTED, Network};
use outgate_api::record::Labels;

use super::container::{Id, JoiningContainer, NetworkKind};
use super::dns::{self, Dns};
use super::networks::GuardedNetwork;
use super::ports::{self, PortMapping};

/// The terms on which a container joins one network.
pub(super) struct Admission {
    pub(super) dns: Dns,
    /// Those to publish through this network.
    pub(super) ports: Vec<PortMapping>,
}

pub(super) fn admit(joining: &JoiningContainer, network: &GuardedNetwork) -> Result<Admission> {
    // Another driver's internal network is refused too: it leads to the host and to its containers.
    if let Some(other) = joining.networks.iter().find(|it| it.kind == NetworkKind::Unguarded) {
        bail!(
            "--network: {:?} is a second, unguarded way out; create it with `-d outgate --internal \
             -o policy=NAME` (in Compose, `driver: outgate` and `internal: true`), and allow \
             its containers with `peer` rules",
            other.name
        );
    }
    let flags = super::disk::host_config(&joining.engine, &joining.id)?;
    let ports = ports::requested(&flags)?;
    if !ports.is_empty() && joining.count(NetworkKind::Ordinary) == 0 {
        bail!("-p: an internal network publishes no ports; add a guarded one that is not internal");
    }
    let dns = dns::arrange(joining, &flags, network.internal)?;
    Ok(Admission { dns, ports: if network.internal { Vec::new() } else { ports } })
}

/// The container answers to its name and to Docker's `aliases`, where Compose puts the service's
/// name. No label counts, since an image's author can set those.
pub(super) fn membership(
    container: &JoiningContainer,
    network: &Id,
    aliases: &[String],
) -> Network {
    let mut aliases: Vec<_> = aliases.iter().chain([&container.name]).cloned().collect();
    // Docker adds the short id by itself, at a time that depends on its version.
    aliases.retain(|alias| alias != container.id.short());
    aliases.sort_unstable();
    aliases.dedup();
    Network { name: format!("docker-{}", network.short()), aliases }
}

/// An image's author chooses labels too, so they get a prefix and never displace the operator's.
pub(super) fn labels(container: &JoiningContainer, network: &Id, mut labels: Labels) -> Labels {
    let clip = |text: &str| text[..text.floor_char_boundary(MAX_VALUE_BYTES)].to_owned();
    labels.insert("container".into(), clip(&container.name));
    labels.insert("image".into(), clip(&container.image));
    labels.insert(CONTAINER_ID.into(), container.id.as_str().into());
    labels.insert(NETWORK_ID.into(), network.short().into());
    let (mut room, mut omitted) = (MAX_LABEL_BYTES, 0_usize);
    for (key, value) in &container.labels {
        let (key, value) = (format!("{DOCKER_LABEL}{key}"), clip(value));
        if let Some(left) = room.checked_sub(key.len() + value.len()) {
            room = left;
            labels.entry(key).or_insert(value);
        } else {
            omitted += 1;
        }
    }
    if omitted > 0 {
        labels.insert(DOCKER_LABELS_OMITTED.into(), omitted.to_string());
    }
    labels
}

/// The label by which a container's sandboxes are found.
pub(super) const CONTAINER_ID: &str = "docker.id";
/// The label that tells a container's sandboxes apart.
const NETWORK_ID: &str = "docker.network";
// Labels are copied into every record.
const MAX_VALUE_BYTES: usize = 256;
const MAX_LABEL_BYTES: usize = 2048;
