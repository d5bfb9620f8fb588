//! The settings that git needs in a sandbox. They go in variables, which every root's git reads.

use std::ffi::OsString;

use outgate_api::secret::Status;

use crate::spec::SandboxSpec;

/// The variables that add those settings to the ones in the sandbox's environment.
pub(super) fn variables(spec: &SandboxSpec, secrets: &[Status]) -> Vec<(OsString, OsString)> {
    let exact = secrets.iter().filter(|secret| secret.host.exact().is_some());
    let mut settings = Vec::from_iter(exact.map(credential_helper));
    if !spec.mounts.is_empty() {
        // A repository there may show another owner, as a group's shared folder does.
        settings.push(("safe.directory".into(), "*".into()));
    }

    let given = spec.env.iter().rfind(|(name, _)| name == COUNT);
    let first =
        given.and_then(|(_, count)| count.to_str()?.parse::<u16>().ok()).map_or(0, usize::from);
    let count = settings.first().map(|_| (COUNT.to_owned(), (first + settings.len()).to_string()));
    let pairs = (first..).zip(settings).flat_map(|(number, (key, value))| {
        [(format!("GIT_CONFIG_KEY_{number}"), key), (format!("GIT_CONFIG_VALUE_{number}"), value)]
    });
    pairs.chain(count).map(|(name, value)| (name.into(), value.into())).collect()
}

/// Has git send a secret's placeholder when its host asks for a login.
///
/// Forges take a token as the password of any user. Git asks only after a 401, so a host that is no
/// forge never gets the placeholder this way.
fn credential_helper(Status { name, host, .. }: &Status) -> (String, String) {
    let helper = format!("!f() {{ echo username=x-access-token; echo \"password=${name}\"; }}; f");
    (format!("credential.https://{host}.helper"), helper)
}

const COUNT: &str = "GIT_CONFIG_COUNT";
