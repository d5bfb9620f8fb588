//! `outgate serve`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use outgate_common::runtime::block_on;
use outgate_daemon::Options;
use outgate_integrations::e2b::{self, Domain, Limits, Resources};
use outgate_policy::parse_size;
use outgate_runner::{Registry, SandboxSpec, default_disk_size};
use tracing::Level;

use crate::flags::LabelArgs;
use crate::image::PullArgs;
use crate::layers::SandboxLayers;
use crate::output::start_logging;
use crate::sandbox::create::choose_gateway;
use crate::sandbox::flags::{ImageArg, RuntimeArgs, parse_image};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to listen, such as 127.0.0.1:8080
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    listen: SocketAddr,
    /// The API keys: one on each line, and then optionally its name
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
    #[command(flatten)]
    layers: SandboxLayers,
    /// Offer an image or snapshot:TAG as a template [default: `base` is the host's own files]
    #[arg(long, value_name = "NAME=IMAGE", value_parser = parse_template)]
    template: Vec<(String, ImageArg)>,
    /// Also route by name: api.NAME, and PORT-ID.NAME for each sandbox
    #[arg(long, value_name = "NAME")]
    domain: Option<Domain>,
    /// Speak TLS, with the certificates in this PEM file
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The PEM file of their private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Speak plain HTTP beyond loopback; the network can then read every key and token
    #[arg(long, conflicts_with = "cert")]
    allow_plain_http: bool,
    /// The uid and gid of the process that speaks HTTP
    #[arg(long, value_name = "UID", default_value = "60704", value_parser = clap::value_parser!(u32).range(1..i64::from(u32::MAX)))]
    server_uid: u32,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    sizes: Sizes,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sandboxes")]
struct Sizes {
    #[command(flatten)]
    runtime: RuntimeArgs,
    /// The memory of one whose caller asks for none
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    memory: u64,
    /// The most memory that a caller may ask for, unless --memory is more
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = parse_size)]
    max_memory: u64,
    /// The cores of one whose caller asks for none
    #[arg(long, value_name = "N", default_value = "2")]
    cpus: u32,
    /// The most cores that a caller may ask for, unless --cpus is more
    #[arg(long, value_name = "N", default_value = "8")]
    max_cpus: u32,
    /// The disk of each [default: 8GiB, or less if room is short]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// The most sandboxes of one key, running or paused
    #[arg(long, value_name = "N", default_value = "128")]
    key_sandboxes: u64,
    /// The most memory that they may have together
    #[arg(long, value_name = "SIZE", default_value = "128GiB", value_parser = parse_size)]
    key_memory: u64,
    /// The most that their disks and the key's snapshots may have together
    #[arg(long, value_name = "SIZE", default_value = "1TiB", value_parser = parse_size)]
    key_disk: u64,
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let (listen, sizes, gateway) = (args.listen, args.sizes, &options.gateway);
    ensure!(
        listen.ip().to_canonical().is_loopback() || args.cert.is_some() || args.allow_plain_http,
        "plain HTTP on {listen} would show every key to the network; add --cert and --key, listen on \
         127.0.0.1, or pass --allow-plain-http behind a proxy that speaks TLS"
    );
    start_logging(Level::INFO, gateway.json_logs);
    let mut base = SandboxSpec::new(String::new());
    (base.runtime, base.state_dir) = (sizes.runtime.choose()?, gateway.state_dir.clone());
    (base.attachment.policy, base.attachment.labels) =
        (args.layers.for_gateway(options)?, args.labels.into());

    let mut templates = BTreeMap::new();
    for (name, image) in args.template {
        let mut spec = base.clone();
        image
            .apply(&mut spec, PullArgs::default(), gateway)
            .with_context(|| format!("--template {name}"))?;
        ensure!(templates.insert(name.clone(), spec).is_none(), "--template {name} is given twice");
    }
    let usual_disk = || default_disk_size(&gateway.state_dir).map(|size| size.min(8 << 30));
    let disk = sizes.disk.map_or_else(usual_disk, Ok).context("cannot measure the state folder")?;
    let Sizes { memory, cpus, .. } = sizes;
    let limits = Limits {
        usual: Resources { memory, cpus, disk },
        most: Resources {
            memory: sizes.max_memory.max(memory),
            cpus: sizes.max_cpus.max(cpus),
            disk,
        },
        key_sandboxes: sizes.key_sandboxes,
        key_memory: sizes.key_memory,
        key_disk: sizes.key_disk,
    };
    for (flag, most, each) in [
        ("sandboxes", sizes.key_sandboxes, 1),
        ("memory", sizes.key_memory, memory),
        ("disk", sizes.key_disk, disk),
    ] {
        ensure!(each <= most, "--key-{flag} is less than one sandbox takes");
    }
    let served = e2b::Options {
        listen,
        key_file: args.key_file,
        tls: args.cert.zip(args.key),
        domain: args.domain,
        base,
        templates,
        limits,
        server_uid: args.server_uid,
        json_logs: gateway.json_logs,
    };
    let registry = Registry::new(&gateway.runtime_dir);
    block_on(e2b::serve(served, registry, async || choose_gateway(options).await))?;
    Ok(ExitCode::SUCCESS)
}

fn parse_listen(text: &str) -> anyhow::Result<SocketAddr> {
    let address = text.strip_prefix("localhost:").map(|port| format!("127.0.0.1:{port}"));
    address
        .as_deref()
        .unwrap_or(text)
        .parse()
        .ok()
        .context("expected an address and a port, such as 127.0.0.1:8080")
}

fn parse_template(text: &str) -> anyhow::Result<(String, ImageArg)> {
    let (name, image) = text.split_once('=').context("expected NAME=IMAGE")?;
    ensure!(Registry::is_name(name), "NAME has letters, digits, `.`, `_` and `-`");
    Ok((name.into(), parse_image(image)?))
}
