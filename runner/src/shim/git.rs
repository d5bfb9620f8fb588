//! Has git send a secret's placeholder when its host asks for a login.

use std::ffi::OsString;

use outgate_api::secret::Status;

/// The variables that add a credential helper for each secret's host to the settings in `env`.
///
/// Forges take a token as the password of any user. Git asks only after a 401, so a host that is no
/// forge never gets the placeholder this way.
pub(super) fn credential_helpers(
    secrets: &[Status],
    env: &[(OsString, OsString)],
) -> Vec<(OsString, OsString)> {
    let given = env.iter().rfind(|(name, _)| name == COUNT);
    let first =
        given.and_then(|(_, count)| count.to_str()?.parse::<u16>().ok()).map_or(0, usize::from);
    let mut variables = Vec::new();
    for (number, Status { name, host, .. }) in (first..).zip(secrets) {
        let helper =
            format!("!f() {{ echo username=x-access-token; echo \"password=${name}\"; }}; f");
        variables.push((
            format!("GIT_CONFIG_KEY_{number}"),
            format!("credential.https://{host}.helper"),
        ));
        variables.push((format!("GIT_CONFIG_VALUE_{number}"), helper));
    }
    variables.extend(secrets.first().map(|_| (COUNT.into(), (first + secrets.len()).to_string())));
    variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

const COUNT: &str = "GIT_CONFIG_COUNT";
