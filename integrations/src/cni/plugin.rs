//! The binary as a CNI plugin: a command in the environment, JSON in and JSON out.

use std::env;
use std::io::{ErrorKind, Write, stdin, stdout};
use std::process::ExitCode;

use outgate_common::text::escaped;
use serde_json::{Map, Value, json};

use super::commands;
use super::failure::{CniError, Code};
use super::request::{CniEndpoint, PluginConfig, VERSIONS};
use super::sandboxes::{DELETION_PATIENCE, PATIENCE, within};

/// Runs as the plugin, if a runtime started this process as one.
pub fn run_as_plugin() -> Option<anyhow::Result<ExitCode>> {
    // Runtimes give no arguments, and another plugin's script may call `outgate ps`.
    let command = env::var_os("CNI_COMMAND").filter(|_| env::args_os().len() <= 1)?;
    let input = read_object();
    let version = input.as_ref().ok().and_then(|input| input.get("cniVersion")?.as_str());
    let version = version.or(VERSIONS.last().copied()).map(str::to_owned);
    let outcome = match &*command.to_string_lossy() {
        "VERSION" => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        command => input.and_then(|input| perform(command, PluginConfig(input))),
    };
    let (output, status) = match outcome {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(CniError { code, message }) => {
            // A policy's errors go on to quote the file.
            let (first, rest) = message.split_once('\n').unwrap_or((&message, ""));
            let mut error =
                json!({"cniVersion": version, "code": code as u32, "msg": escaped(first)});
            if !rest.is_empty() {
                error["details"] = rest.into();
            }
            (Some(error), ExitCode::FAILURE)
        }
    };
    let written = output.map_or(Ok(()), |output| writeln!(stdout(), "{output}"));
    Some(written.map(|()| status).map_err(Into::into))
}

fn perform(command: &str, entry: PluginConfig) -> Result<Option<Value>, CniError> {
    match command {
        "ADD" => return within(PATIENCE, async move || commands::add(entry).await).map(Some),
        "DEL" => {
            let endpoint = CniEndpoint::from_env()?;
            let delete = async move || commands::delete(entry, endpoint).await;
            // An error would keep the pod terminating for as long as its cause lasts.
            if let Err(failure) = within(DELETION_PATIENCE, delete) {
                let cause = escaped(&failure.message);
                eprintln!("outgate: {cause}; any sandbox will go with its interface");
            }
        }
        "CHECK" => within(PATIENCE, async move || commands::check(entry).await)?,
        "GC" => within(PATIENCE, async move || commands::collect_garbage(entry).await)?,
        "STATUS" => {
            within(PATIENCE, async move || commands::status(entry).await).map_err(|failure| {
                match failure.code {
                    Code::TryLater => CniError { code: Code::Unavailable, ..failure },
                    _ => failure,
                }
            })?
        }
        _ => {
            return Err(Code::Environment.because(format!(
                "CNI_COMMAND is {command:?}, not ADD, DEL, CHECK, GC, STATUS or VERSION"
            )));
        }
    }
    Ok(None)
}

/// The JSON object on stdin.
pub(crate) fn read_object() -> Result<Map<String, Value>, CniError> {
    let bytes = outgate_common::file::read_all(stdin(), MAX_INPUT_BYTES).map_err(|error| {
        let code = if error.kind() == ErrorKind::FileTooLarge { Code::Decoding } else { Code::Io };
        code.because(format!("cannot read stdin: {error}"))
    })?;
    serde_json::from_slice(&bytes)
        .map_err(|error| Code::Decoding.because(format!("stdin is not a JSON object: {error}")))
}

/// A pod's annotations take up to 256 KiB, and several times that once escaped.
const MAX_INPUT_BYTES: usize = 4 << 20;
