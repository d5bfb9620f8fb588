//! Which containers may join, and what their records say of them.

use anyhow::{Result, bail};
use outgate_api::control::{DOCKER_LABEL, DOCKER_LABELS_OMITTED};
use outgate_api::record::Labels;

use super::container::JoiningContainer;
use super::dns::{self, Dns};

pub(super) fn admit(joining: &JoiningContainer) -> Result<Dns> {
    if let Some((name, _)) = joining.networks.iter().find(|(_, is_guarded)| !is_guarded) {
        bail!("--network: {name:?} is a second, unguarded way out");
    }
    let flags = super::disk::host_config(&joining.engine, &joining.id)?;
    if flags.publish_all_ports || flags.port_bindings.iter().any(|ports| !ports.is_empty()) {
        bail!("-p: ports cannot be published on a guarded network");
    }
    dns::arrange(joining, &flags)
}

/// An image's author chooses labels too, so they get a prefix and never displace the operator's.
pub(super) fn labels(container: &JoiningContainer, mut labels: Labels) -> Labels {
    let clip = |text: &str| text[..text.floor_char_boundary(MAX_VALUE_BYTES)].to_owned();
    labels.insert("container".into(), clip(&container.name));
    labels.insert("image".into(), clip(&container.image));
    labels.insert(CONTAINER_ID.into(), container.id.as_str().into());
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
// Labels are copied into every record.
const MAX_VALUE_BYTES: usize = 256;
const MAX_LABEL_BYTES: usize = 2048;
