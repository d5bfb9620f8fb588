//! What is wrong with a request to attach, as far as the request alone shows.

use std::net::SocketAddr;

use jiff::Timestamp;
use outgate_api::control::{Attachment, Network};
use outgate_api::record::Labels;
use outgate_ebpf::Settings;
use outgate_policy::{Guard, Judge, Policy, Protocol, Reason};

use crate::error::Refusal;

pub(super) fn check(name: &str, attachment: &Attachment) -> Result<(), Refusal> {
    check_name("name", name)?;
    attachment.network.iter().try_for_each(check_network)?;
    if attachment.netns.as_ref().is_some_and(|path| path.is_relative()) {
        return Err(Refusal::invalid("netns", "the path must be absolute"));
    }
    if attachment.addresses.len() > Settings::MAX_ADDRESSES {
        return Err(Refusal::invalid(
            "addresses",
            format!("at most {} can be given", Settings::MAX_ADDRESSES),
        ));
    }
    if let Some(odd) = attachment.addresses.iter().find(|a| a.is_unspecified() || a.is_multicast())
    {
        return Err(Refusal::invalid("addresses", format!("{odd} cannot be a sandbox's address")));
    }
    check_labels(&attachment.labels)?;
    attachment.passthrough.iter().try_for_each(|&service| check_passthrough(service))
}

pub(crate) fn check_labels(labels: &Labels) -> Result<(), Refusal> {
    if labels.keys().any(String::is_empty) {
        return Err(Refusal::invalid("labels", "a key is empty"));
    }
    if labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_LABEL_BYTES {
        return Err(Refusal::invalid(
            "labels",
            format!("they take more than {MAX_LABEL_BYTES} bytes, in every record"),
        ));
    }
    Ok(())
}

fn check_name(field: &str, name: &str) -> Result<(), Refusal> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || name.len() > MAX_NAME_BYTES
        || !name.chars().all(is_plain)
    {
        let rule = format!(
            "{name:?} is not 1 to {MAX_NAME_BYTES} letters, digits, `.`, `_` and `-`, starting with a letter or digit"
        );
        return Err(Refusal::invalid(field, rule));
    }
    Ok(())
}

/// An alias that is no hostname is taken, since a runtime makes some up. No rule can name it.
fn check_network(Network { name, aliases }: &Network) -> Result<(), Refusal> {
    check_name("network", name)?;
    if aliases.len() > MAX_ALIASES || aliases.iter().any(|it| it.len() > MAX_ALIAS_BYTES) {
        let rule = format!("it can have {MAX_ALIASES} aliases of up to {MAX_ALIAS_BYTES} bytes");
        return Err(Refusal::invalid("network", rule));
    }
    Ok(())
}

fn check_passthrough(service: SocketAddr) -> Result<(), Refusal> {
    let judge = Judge {
        policy: &Policy::default(),
        ceiling: None,
        guard: &Guard::default(),
        now: Timestamp::now(),
    };
    let problem =
        match judge.address(service, Protocol::Tcp, None).map_err(|decision| decision.reason) {
            _ if service.port() == 0 => "it has no port",
            Err(
                reason @ (Reason::Metadata
                | Reason::Loopback
                | Reason::Multicast
                | Reason::ReservedAddress),
            ) => reason.message(),
            Ok(_) | Err(_) => return Ok(()),
        };
    Err(Refusal::invalid("passthrough", format!("{service} cannot be passed through: {problem}")))
}

const MAX_NAME_BYTES: usize = 128;
const MAX_ALIASES: usize = 64;
/// The longest that a hostname can be.
const MAX_ALIAS_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 4096;
