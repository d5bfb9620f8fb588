//! `--secret`, for `run`, `create` and `attach`. No message quotes what may be a value.

use std::env;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, bail, ensure};
use outgate_api::secret::{Secret, Value};
use outgate_runner::{Exec, SandboxSpec};

use crate::output::warn;

#[derive(clap::Args)]
pub(crate) struct SecretArgs {
    /// Keep VAR of this environment from the sandbox, and put it in its requests to HOST where they
    /// carry its placeholder; a name alone is a secret of the config. The options are in=query, in=query:NAME,
    /// in=path and, for AWS keys, in=signature, service=CODE, region=CODE and credential_calls
    #[arg(long, value_name = "VAR@HOST[,OPTION]...")]
    secret: Vec<String>,
    /// Refuse requests to a secret's host that carry some other credential [default: true]
    #[arg(long, value_name = "BOOL", requires = "secret")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    exclusive_secrets: Option<bool>,
}

impl SecretArgs {
    /// The secrets, with their values.
    pub(crate) fn read(&self) -> anyhow::Result<Vec<Secret>> {
        self.secret.iter().map(|text| read(text, self.exclusive_secrets)).collect()
    }

    /// Reads the values, and takes them out of our environment so that no child inherits them.
    /// Call it before this process has a second thread.
    pub(crate) fn take(self) -> anyhow::Result<Vec<Secret>> {
        let secrets = self.read()?;
        for secret in secrets.iter().filter(|secret| secret.value.is_some()) {
            erase_variable(&secret.name)?;
        }
        Ok(secrets)
    }

    /// Refuses an `--env` for a variable that is a secret.
    pub(crate) fn check_against(&self, env: &[OsString]) -> anyhow::Result<()> {
        for text in env.iter().map(|text| text.to_string_lossy()) {
            let name = text.split('=').next();
            ensure!(
                self.secret.iter().all(|secret| secret.split('@').next() != name),
                "--env and --secret both name {}; --secret alone sets it, to a placeholder",
                name.unwrap_or_default()
            );
        }
        Ok(())
    }
}

/// Gives a sandbox its secrets, with a placeholder for each whose value we have. Those of the config
/// get theirs from the gateway.
pub(crate) fn add(mut secrets: Vec<Secret>, spec: &mut SandboxSpec, exec: &Exec) {
    let placeholders: Vec<_> = secrets.iter().map(|it| placeholder(&it.name, &secrets)).collect();
    for (secret, placeholder) in secrets.iter_mut().zip(placeholders) {
        spec.env.retain(|(name, _)| *name != *secret.name);
        let mut texts = exec.command.iter().chain(spec.env.iter().map(|(_, text)| text));
        let holds = |text: &OsString, value: &[u8]| {
            text.as_bytes().windows(value.len()).any(|window| window == value)
        };
        if secret.value.as_ref().is_some_and(|value| texts.any(|it| holds(it, value.expose()))) {
            warn(&format!(
                "the command or an --env gives the sandbox the value of {0}; \
                 quote '${0}' so that your shell leaves it alone",
                secret.name
            ));
        }
        secret.placeholder = placeholder;
    }
    spec.attachment.secrets = secrets;
}

fn placeholder(name: &str, secrets: &[Secret]) -> Option<String> {
    let value = secrets.iter().filter(|it| it.name == name).find_map(|it| it.value.as_ref());
    Some(Secret::padded_placeholder(name, value?))
}

fn read(text: &str, exclusive: Option<bool>) -> anyhow::Result<Secret> {
    let (name, host) = text.split_once('@').map_or((text, None), |(name, host)| (name, Some(host)));
    ensure!(!name.contains(','), "--secret takes options only after VAR@HOST");
    let is_a_value = env::var_os(name).is_none() && env::vars_os().any(|(_, value)| value == name);
    ensure!(
        Secret::is_name(name) && !is_a_value,
        "--secret takes VAR@HOST, with the name of a variable and never its value"
    );
    let secret = Secret { name: name.into(), exclusive, ..Secret::default() };
    let Some(host) = host else { return Ok(secret) };
    let mut options = host.split(',');
    let host =
        options.next().unwrap_or_default().parse().with_context(|| {
            format!("--secret {name}: HOST is one name, with no scheme or port")
        })?;
    let secret =
        options.try_fold(secret, with_option).with_context(|| format!("--secret {name}"))?;
    let value = env::var_os(name).with_context(|| {
        format!("--secret {name}: it is not set here (sudo drops most variables)")
    })?;
    let value = Value::new(value.as_bytes()).with_context(|| format!("--secret {name}"))?;
    Ok(Secret { host: Some(host), value: Some(value), ..secret })
}

fn with_option(mut secret: Secret, option: &str) -> anyhow::Result<Secret> {
    match option.split_once('=').unwrap_or((option, "true")) {
        ("in", place) => secret.places.push(place.parse().map_err(anyhow::Error::msg)?),
        ("service", code) if option.contains('=') => secret.services.push(code.into()),
        ("region", code) if option.contains('=') => secret.regions.push(code.into()),
        ("credential_calls", on @ ("true" | "false")) => secret.credential_calls = on == "true",
        _ => bail!(
            "an option is in=…, service=…, region=… or credential_calls; repeat one for a list"
        ),
    }
    secret.usage().check().map_err(anyhow::Error::msg)?;
    Ok(secret)
}

/// To unset a variable would leave its text where `/proc/PID/environ` and `ps e` find it.
#[allow(unsafe_code)]
fn erase_variable(name: &str) -> anyhow::Result<()> {
    let c_name = CString::new(name)?;
    // SAFETY: no other thread exists to use the environment. `getenv` gives null, or a string that
    // ends in a zero, on the writable stack where the kernel put it.
    unsafe {
        let text = libc::getenv(c_name.as_ptr());
        env::remove_var(name);
        if !text.is_null() {
            text.write_bytes(0, libc::strlen(text));
        }
    }
    Ok(())
}
