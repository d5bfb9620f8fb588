//! Checks that a sandbox's AWS keys are put together so that their options hold, and the key stays unsent.

use outgate_api::secret::{AwsRole, SecretConfig};

/// What is wrong with `secret` among `all` of a sandbox's or of the config's.
pub(super) fn misuse(
    secret: &SecretConfig,
    all: &[SecretConfig],
    is_configured: bool,
) -> Option<String> {
    let SecretConfig { name, host, usage, .. } = secret;
    let has_same_options = |key: &SecretConfig| {
        key.aws_role(all) == Some(AwsRole::Key)
            && (&key.host, &key.usage.services, &key.usage.regions)
                == (host, &usage.services, &usage.regions)
            && (key.usage.credential_calls || !usage.credential_calls)
    };
    Some(match secret.aws_role(all) {
        None if host.exact().is_none() => format!(
            "{name} is for {host}, but only AWS keys may have a wildcard: variables whose names end in \
             ACCESS_KEY_ID, SECRET_ACCESS_KEY and SESSION_TOKEN"
        ),
        // A caller could leave this one out.
        Some(AwsRole::KeyId | AwsRole::Token)
            if usage.is_about_aws() && !all.iter().any(has_same_options) =>
        {
            format!("the options of {name} belong on the secret access key")
        }
        Some(AwsRole::Key) if usage.is_in_url() || secret.header.is_some() => {
            format!("{name} is a signing key, which is never sent")
        }
        // A caller could leave the id out, and so have it sent.
        _ if is_configured && is_key_by_inference(secret, all) => format!(
            "{name} is beside an AWS key id in the config; give it `in: signature` if it is the secret key, \
             or else put TOKEN in its name"
        ),
        _ => return None,
    })
}

/// Whether it is taken for a secret access key only because a key id is beside it.
pub(super) fn is_key_by_inference(secret: &SecretConfig, all: &[SecretConfig]) -> bool {
    secret.aws_role(all) == Some(AwsRole::Key) && secret.aws_role(&[]).is_none()
}
