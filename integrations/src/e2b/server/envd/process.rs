//! Commands and terminals. Each is a job of the shim, and so outlives its stream and this process.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream::{self, StreamExt, unfold};
use outgate_guest::protocol::{STDOUT, Size};
use outgate_runner::requests::{ProcessSpec, Reply, Request, Selector, Steering};
use outgate_runner::{Call, Exit};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::stream::{Messages, kept_alive};
use super::{MAX_MESSAGE_BYTES, Rpc, unknown};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::sandbox::{Sandbox, hear, unexpected};

/// How the tag of each of the code interpreter's processes starts.
pub(in crate::e2b::server) const KERNEL_TAG: &str = "outgate-interpreter-";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Terminal {
    size: TerminalSize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TerminalSize {
    cols: u16,
    rows: u16,
}

/// Any request about one process.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct About {
    process: Selector,
    input: Option<Input>,
    signal: Option<String>,
    pty: Option<Terminal>,
}

/// In Base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive(IgnoredAny),
}

pub(super) async fn start(rpc: &mut Rpc<'_>) -> Result<Messages, Problem> {
    let Start { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } = rpc.first().await?;
    let spec = ProcessSpec {
        command: [cmd].into_iter().chain(args).collect(),
        env: envs,
        workdir: cwd.filter(|it| !it.is_empty()),
        user: rpc.user()?,
        terminal: pty.as_ref().map(Terminal::size),
        stdin: stdin.unwrap_or(true),
        tag,
        timeout: rpc.number("connect-timeout-ms").map(Duration::from_millis),
    };
    let call = rpc.sandbox.call(&Request::Start(spec)).await?;
    Ok(events(rpc, call))
}

pub(super) async fn connect(rpc: &mut Rpc<'_>) -> Result<Messages, Problem> {
    let About { process, .. } = rpc.first().await?;
    let call = rpc.sandbox.call(&Request::Steer(process, Steering::Attach)).await?;
    Ok(events(rpc, call))
}

pub(super) async fn stream_input(rpc: &mut Rpc<'_>) -> Result<Messages, Problem> {
    let mut selector = None;
    while let Some(event) = rpc.body.message(MAX_MESSAGE_BYTES).await? {
        match (event, &selector) {
            (InputEvent::Start { process }, _) => {
                send(rpc.sandbox, &process, Input::Stdin(String::new())).await?;
                selector = Some(process);
            }
            (InputEvent::Data { input }, Some(process)) => {
                send(rpc.sandbox, process, input).await?
            }
            (InputEvent::Data { .. }, None) => {
                return Err(Kind::Invalid.because("`start` must come first"));
            }
            (InputEvent::Keepalive(_), _) => {}
        }
    }
    Ok(stream::iter([Ok(json!({}))]).boxed())
}

/// The calls that have one message each way.
pub(super) async fn answer(rpc: &mut Rpc<'_>, method: &str) -> Result<Value, Problem> {
    if method == "List" {
        let mut all = processes(rpc.sandbox).await?;
        all.retain(|(_, spec)| !spec.tag.as_ref().is_some_and(|tag| tag.starts_with(KERNEL_TAG)));
        return Ok(json!({ "processes": Vec::from_iter(all.iter().map(describe)) }));
    }
    let About { process, input, signal, pty } = rpc.body.json(MAX_MESSAGE_BYTES).await?;
    let steering = match (method, input, signal.as_deref(), pty) {
        ("SendInput", Some(input), ..) => {
            return send(rpc.sandbox, &process, input).await.map(|()| json!({}));
        }
        ("CloseStdin", ..) => Steering::CloseStdin,
        ("SendSignal", _, Some("SIGNAL_SIGKILL"), _) => Steering::Signal(None),
        ("SendSignal", _, Some("SIGNAL_SIGTERM"), _) => Steering::Signal(Some(15)),
        ("Update", _, _, Some(terminal)) => Steering::Resize(terminal.size()),
        ("SendInput" | "SendSignal" | "Update", ..) => {
            return Err(
                Kind::Invalid.because("it needs its `input`, its `pty`, or SIGKILL or SIGTERM")
            );
        }
        _ => return Err(unknown(method)),
    };
    rpc.sandbox.ask(&Request::Steer(process, steering)).await.map(|_| json!({}))
}

/// Those that are running, each with its pid.
pub(in crate::e2b::server) async fn processes(
    sandbox: &Sandbox,
) -> Result<Vec<(u32, ProcessSpec)>, Problem> {
    match sandbox.ask(&Request::Processes).await? {
        Reply::Processes(all) => Ok(all),
        _ => Err(unexpected()),
    }
}

async fn send(
    sandbox: &Sandbox,
    process: &Selector,
    (Input::Stdin(text) | Input::Pty(text)): Input,
) -> Result<(), Problem> {
    let bytes = BASE64_STANDARD
        .decode(text)
        .map_err(|_| Kind::Invalid.because("the input is not Base64"))?;
    // Even no input shows whether the process takes any.
    for piece in bytes.chunks(PIECE_BYTES).chain(bytes.is_empty().then_some(&[][..])) {
        sandbox
            .ask(&Request::Steer(process.clone(), Steering::Write(BASE64_STANDARD.encode(piece))))
            .await?;
    }
    Ok(())
}

fn events(rpc: &Rpc, call: Call) -> Messages {
    let events = unfold(Some((call, false)), async |state| {
        let (mut call, mut has_terminal) = state?;
        let data = |stream, has_terminal, text| match (has_terminal, stream) {
            (true, _) => json!({ "data": { "pty": text } }),
            (false, STDOUT) => json!({ "data": { "stdout": text } }),
            (false, _) => json!({ "data": { "stderr": text } }),
        };
        let event = match hear(&mut call).await.map(|(reply, _)| reply) {
            Ok(Reply::Started { pid, terminal }) => {
                has_terminal = terminal;
                json!({ "start": { "pid": pid } })
            }
            Ok(Reply::Data(stream, text)) => data(stream, has_terminal, text),
            Ok(Reply::Skipped) => data(0, has_terminal, BASE64_STANDARD.encode(SKIPPED)),
            Ok(Reply::Ended(exit)) => return Some((end(exit), None)),
            Ok(_) => return Some((Err(unexpected()), None)),
            Err(problem) => return Some((Err(problem), None)),
        };
        Some((Ok(event), Some((call, has_terminal))))
    });
    let events = events.map(|event| event.map(|event| json!({ "event": event })));
    kept_alive(rpc, json!({ "event": { "keepalive": {} } }), events)
}

fn end(exit: Exit) -> Result<Value, Problem> {
    let (code, status) = match exit {
        Exit::Code(code) => (code.into(), format!("exit status {code}")),
        Exit::Signal(9) => (-1, "signal: killed".into()),
        Exit::Signal(signal) => (-1, format!("signal: {signal}")),
        Exit::OutOfMemory => (-1, "signal: killed, at the sandbox's memory limit".into()),
        Exit::TimedOut => {
            return Err(Kind::TimedOut.because("the command ran past its timeout, and was ended"));
        }
        Exit::TtlExpired | Exit::Removed => return Err(Problem::gone()),
    };
    let mut end = json!({ "exitCode": code, "exited": code >= 0, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    Ok(json!({ "end": end }))
}

fn describe((pid, spec): &(u32, ProcessSpec)) -> Value {
    let ProcessSpec { command, env, workdir, tag, .. } = spec;
    let config =
        json!({ "cmd": command.first(), "args": command.get(1..), "envs": env, "cwd": workdir });
    json!({ "pid": pid, "tag": tag, "config": config })
}

impl Terminal {
    fn size(&self) -> Size {
        [self.size.rows, self.size.cols]
    }
}

/// In Base64 it fits one request to a shim.
const PIECE_BYTES: usize = 1 << 20;
const SKIPPED: &str =
    "outgate: some output is left out; a command that nobody reads keeps its last MiB\n";
