//! What `docker login` has stored for the person behind this process.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{During, Result, invalid};
use super::reference::{Remote, canonical};
use crate::User;

pub(super) enum RegistryLogin {
    /// An `Authorization` header with a name and a password.
    Basic(String),
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

/// An entry of `auths`, or a helper's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

/// The credentials for a registry: from its own helper, the general one, or the file.
pub(super) fn find(remote: &Remote) -> Result<Option<RegistryLogin>> {
    let person = User::invoking();
    let home = home(person);
    let folder = env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let Some(folder) = folder.or_else(|| Some(home.as_ref()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = folder.join("config.json");
    let step = format_args!("read {}", path.display());
    let config: DockerConfig = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => parse(&text.during(step)?).during(step)?,
    };

    let helper = entry(config.cred_helpers, remote).unwrap_or(config.creds_store);
    let helped = if helper.is_empty() { None } else { ask(&helper, remote, person, home)? };
    Ok(helped.or(entry(config.auths, remote)).and_then(Login::credentials))
}

impl Login {
    fn credentials(self) -> Option<RegistryLogin> {
        let Self { auth, username, password, identitytoken } = self;
        if !identitytoken.is_empty() {
            Some(RegistryLogin::Identity(identitytoken))
        } else if username == "<token>" {
            Some(RegistryLogin::Identity(password))
        } else if !auth.is_empty() {
            Some(RegistryLogin::Basic(format!("Basic {auth}")))
        } else if !password.is_empty() {
            let pair = STANDARD.encode(format!("{username}:{password}"));
            Some(RegistryLogin::Basic(format!("Basic {pair}")))
        } else {
            None
        }
    }
}

fn entry<T>(table: BTreeMap<String, T>, remote: &Remote) -> Option<T> {
    table.into_iter().find(|(key, _)| canonical(key) == remote.registry).map(|(_, value)| value)
}

fn home(person: User) -> Option<PathBuf> {
    let own = env::var_os("HOME").filter(|_| !is_behind_sudo(person)).map(PathBuf::from);
    own.or_else(|| Some(nix::unistd::User::from_uid(person.uid.into()).ok()??.dir))
}

fn is_behind_sudo(person: User) -> bool {
    person.uid != rustix::process::geteuid().as_raw()
}

/// Runs a credential helper. The person chose it, so it gets their rights and not root's.
fn ask(name: &str, remote: &Remote, person: User, home: Option<PathBuf>) -> Result<Option<Login>> {
    if name.contains('/') {
        return Err(invalid(format_args!("{name:?} cannot be the name of a credential helper")));
    }
    let program = format!("docker-credential-{name}");
    let step = format_args!("get credentials from {program}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    if is_behind_sudo(person) {
        command.uid(person.uid).gid(person.gid).envs(home.map(|home| ("HOME", home)));
        // sudo drops the variable by which a helper finds the desktop's keyring.
        let runtime_dir = format!("/run/user/{}", person.uid);
        if Path::new(&runtime_dir).is_dir() {
            command.env("XDG_RUNTIME_DIR", runtime_dir);
        }
    }
    let unusable = |error| format!("{error}; it must be on PATH, which sudo resets");
    let mut helper = command.spawn().map_err(unusable).during(step)?;
    if let Some(mut stdin) = helper.stdin.take() {
        // A helper that does not read has failed or did not need to, and its status tells which.
        let _ = stdin.write_all(remote.login().as_bytes());
    }
    let output = helper.wait_with_output().during(step)?;
    if output.status.success() {
        return parse(&output.stdout).map(Some).during(step);
    }
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if said.contains("credentials not found") { Ok(None) } else { Err(said.trim()).during(step) }
}

/// Its error gives a place only, since the parser's own may quote a secret.
fn parse<T: DeserializeOwned>(text: &[u8]) -> std::result::Result<T, String> {
    serde_json::from_slice(text).map_err(|error| {
        format!("unexpected JSON at line {}, column {}", error.line(), error.column())
    })
}
