//! The entry points of a gateway's processes, and their log.

use std::env;
use std::io::stderr;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use outgate_daemon::{Role, confine};
use rustix::process::{Resource, getrlimit};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::log::export;
use crate::options::Options;

pub(crate) fn run_daemon(options: &Options) -> anyhow::Result<ExitCode> {
    start_logging(Level::INFO, options.gateway.json_logs);
    for spec in &options.gateway.exporters {
        export::outlet(spec).with_context(|| format!("cannot use the exporter {}", spec.name))?;
    }
    let (config, listen) = (options.gateway.clone(), options.listen.clone());
    crate::block_on(async { Ok(outgate_daemon::serve(config, listen).await?) })?;
    Ok(ExitCode::SUCCESS)
}

/// Is the worker, the recorder or an exporter, if a supervisor started this process as one.
pub(crate) fn run_as_child() -> Option<anyhow::Result<ExitCode>> {
    let serve = match env::args_os().nth(1)?.to_str()? {
        "__worker" => worker,
        "__recorder" => recorder,
        "__exporter" => export::serve,
        _ => return None,
    };
    Some(child(serve).map(|()| ExitCode::SUCCESS))
}

/// Sends our own messages to stderr. Libraries' are left out: they may quote a sandbox.
pub(crate) fn start_logging(level: Level, json: bool) {
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let lines = if json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    let ours = Targets::new().with_target("outgate", level);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

fn child(serve: fn(u32) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let uid = env::var("OUTGATE_CHILD_UID").ok().and_then(|uid| uid.parse().ok());
    let uid = uid.context("only the supervisor starts this process")?;
    start_logging(Level::WARN, env::var("OUTGATE_CHILD_JSON").is_ok_and(|json| json == "true"));
    serve(uid)
}

fn worker(uid: u32) -> anyhow::Result<()> {
    // Once confined, we could not ask.
    let descriptors = getrlimit(Resource::Nofile).maximum.and_then(|most| most.try_into().ok());
    Ok(outgate_proxy::serve(confine(Role::Worker, uid)?, descriptors.unwrap_or(usize::MAX))?)
}

fn recorder(uid: u32) -> anyhow::Result<()> {
    Ok(outgate_audit::record(Path::new("."), confine(Role::Recorder, uid)?)?)
}
