//! The entry points of a gateway's processes.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::{env, io};

use anyhow::Context;
use outgate_api::exporter::Spec;
use outgate_api::on_demand;
use outgate_api::server::Server;
use outgate_audit::ExportTarget;
use outgate_common::runtime::block_on;
use outgate_daemon::{DockerOptions, Error, Options, Outcome, Plugins, Role, confine};
use outgate_integrations::{docker, e2b};
use rustix::process::{Resource, getrlimit};
use tokio::net::UnixListener;
use tracing::Level;

use crate::output::{conclude, print_whole, start_logging};

#[derive(clap::Args)]
pub(crate) struct DaemonArgs {
    /// Replace the running daemon with this binary, and keep every connection
    #[arg(long)]
    take_over: bool,
}

pub(crate) fn run_daemon(args: &DaemonArgs, options: &Options) -> anyhow::Result<ExitCode> {
    start_logging(Level::INFO, options.gateway.json_logs);
    let plugins = Plugins { check_exporter, serve_docker };
    let run = outgate_daemon::run_daemon(options.clone(), args.take_over, plugins);
    match block_on(async { io::Result::Ok(run.await) })? {
        Ok(Outcome::Ended) => Ok(ExitCode::SUCCESS),
        Ok(Outcome::Delegated) => {
            print_whole("this binary has taken over, in the systemd unit and with its options\n")
        }
        Err(error @ Error::NoHandover(_)) => Ok(conclude(Err(error.into()), NEEDS_RESTART)),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn check_exporter(spec: &Spec) -> anyhow::Result<()> {
    Ok(ExportTarget::of(spec).map(drop)?)
}

fn serve_docker(options: &Options, listener: UnixListener, server: Server) {
    if let Some(DockerOptions { socket, .. }) = options.listen.docker.clone() {
        let folders = [&options.gateway.state_dir, &options.gateway.runtime_dir].map(Clone::clone);
        tokio::spawn(docker::serve(listener, server, options.client(), socket, folders));
    }
}

/// Runs as an on-demand gateway or as a gateway's child, if this process was started as one.
pub(crate) fn run_as_child() -> Option<anyhow::Result<ExitCode>> {
    let outcome = match env::args_os().nth(1)?.to_str()? {
        on_demand::ROLE => on_demand_gateway(),
        "__worker" => child(worker),
        "__recorder" => child(recorder),
        "__exporter" => child(exporter),
        "__reader" => child(reader),
        e2b::SERVER => server(),
        _ => return None,
    };
    Some(outcome.map(|()| ExitCode::SUCCESS))
}

fn on_demand_gateway() -> anyhow::Result<()> {
    let lease = io::stdin().as_fd().try_clone_to_owned()?;
    let serve = outgate_daemon::serve_on_demand(lease, |config| {
        start_logging(Level::WARN, config.json_logs)
    });
    block_on(async { Ok(serve.await?) })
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
    let ports = outgate_proxy::PortRange::of_host();
    Ok(outgate_proxy::serve(confine(Role::Worker, uid)?, descriptors.unwrap_or(usize::MAX), ports)?)
}

fn recorder(uid: u32) -> anyhow::Result<()> {
    Ok(outgate_audit::record(Path::new("."), confine(Role::Recorder, uid)?)?)
}

fn reader(uid: u32) -> anyhow::Result<()> {
    Ok(outgate_audit::relay(&confine(Role::Reader, uid)?.into())?)
}

fn server() -> anyhow::Result<()> {
    let mut arguments = env::args().skip(2);
    let uid = arguments.next().and_then(|uid| uid.parse().ok());
    let uid = uid.context("only `outgate serve` starts this process")?;
    start_logging(Level::INFO, arguments.next().is_some_and(|json| json == "true"));
    // Once confined, we could not ask.
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    e2b::run_server(confine(Role::Server, uid)?, threads)
}

/// The supervisor names the exporter on standard input.
fn exporter(uid: u32) -> anyhow::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line).context("cannot hear the supervisor")?;
    let spec: Spec = serde_json::from_str(&line).context("cannot hear the supervisor")?;
    // Only root may be able to read the token and the key.
    let target = ExportTarget::of(&spec)?;
    Ok(outgate_audit::export_supervised(
        &spec.name,
        target,
        confine(Role::Exporter(&spec.name), uid)?,
    )?)
}

/// The exit status of a take-over from a daemon that cannot hand over.
const NEEDS_RESTART: u8 = 3;
