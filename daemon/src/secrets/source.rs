//! Where a value comes from, and one attempt to get it. No error quotes what was read.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use outgate_api::secret::{Secret, Value};
use outgate_common::file;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Given(Value),
    /// It was given, to an earlier daemon.
    Lost,
    /// The config had it when the sandbox was given it.
    Withdrawn,
    Variable(String),
    File(PathBuf),
    Command {
        program: String,
        arguments: Vec<String>,
        lifetime: Duration,
    },
}

impl Source {
    pub(super) fn of(secret: &Secret, env: Option<&str>) -> Result<Self, String> {
        let Secret { value, file, command, lifetime, .. } = secret;
        if lifetime.is_some() != command.is_some() {
            return Err("`command` and `lifetime` go together".into());
        }
        match (value, env, file, command.as_deref()) {
            (None, None, None, None) => Ok(Self::Lost),
            (Some(value), None, None, None) => Ok(Self::Given(value.clone())),
            (None, Some(name), None, None) if Secret::is_name(name) => {
                Ok(Self::Variable(name.into()))
            }
            (None, Some(_), None, None) => Err("`env` is not the name of a variable".into()),
            (None, None, Some(path), None) if path.is_absolute() => Ok(Self::File(path.clone())),
            (None, None, Some(_), None) => Err("the path in `file` must be absolute".into()),
            (None, None, None, Some([])) => Err("`command` is empty".into()),
            (None, None, None, Some([program, arguments @ ..])) => Ok(Self::Command {
                program: program.clone(),
                arguments: arguments.into(),
                lifetime: lifetime
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                    .filter(|lifetime| LIFETIMES.contains(lifetime))
                    .ok_or("`lifetime` must be from one second to a year")?,
            }),
            _ => Err("it has more than one source".into()),
        }
    }
}

pub(super) fn read_variable(name: &str) -> Result<Value, String> {
    let text = std::env::var_os(name).ok_or(format!("the gateway's environment lacks {name}"))?;
    Value::new(text.as_bytes()).map_err(|error| format!("in {name}, {error}"))
}

pub(super) async fn read_file(path: &Path) -> Result<Value, String> {
    let owned = path.to_owned();
    let read = move || {
        let mut bytes = Vec::new();
        file::open_regular(&owned)?.take(MAX_READ_BYTES).read_to_end(&mut bytes)?;
        Value::new(&bytes).map_err(io::Error::other)
    };
    let read = async { timeout(DEADLINE, spawn_blocking(read)).await?? };
    read.await.map_err(|error: io::Error| format!("cannot read {}: {error}", path.display()))
}

/// The command gets none of our environment but `PATH` and `HOME`, since that may hold other
/// secrets; and its stderr is dropped, since that may hold this one.
pub(super) async fn run(program: &str, arguments: &[String]) -> Result<Value, String> {
    let kept = ["PATH", "HOME"].into_iter().filter_map(|it| Some((it, std::env::var_os(it)?)));
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(kept).current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let output = async {
        let mut group = Group(command.spawn()?);
        let stdout = group.0.stdout.take().ok_or(io::Error::other("it has no output"))?;
        let mut bytes = Vec::new();
        let length = stdout.take(MAX_READ_BYTES).read_to_end(&mut bytes).await?;
        // One that has printed too much may never end.
        if (length as u64) < MAX_READ_BYTES {
            let status = group.0.wait().await?;
            if !status.success() {
                return Err(io::Error::other(status.to_string()));
            }
        }
        Value::new(&bytes).map_err(io::Error::other)
    };
    match timeout(DEADLINE, output).await {
        Ok(outcome) => outcome.map_err(|error| format!("the command {program:?} failed: {error}")),
        Err(_) => Err(format!("the command {program:?} did not end within {DEADLINE:?}")),
    }
}

/// A command that is dropped before it has ended is killed, with all that it started.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Enough for a token service to answer, and less than an API client's patience.
const DEADLINE: Duration = Duration::from_secs(10);
const LIFETIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(366 * 86_400);
/// More than any value with its white space, so that a longer one is refused rather than cut.
const MAX_READ_BYTES: u64 = 2 * Value::MAX_BYTES as u64;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_command_that_fails_or_floods_gives_no_value_and_is_not_quoted() {
        let shell = async |script: &str| run("sh", &["-c".into(), script.into()]).await;
        assert_eq!(shell("echo hunter2$CARGO").await.unwrap().expose(), b"hunter2");
        let failure = shell("echo hunter2; exit 3").await.unwrap_err();
        assert_eq!(failure, r#"the command "sh" failed: exit status: 3"#);
        assert!(shell("yes hunter2").await.unwrap_err().contains("longer than"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_has_a_deadline() {
        assert!(run("sleep", &["999".into()]).await.unwrap_err().contains("did not end within"));
    }
}
