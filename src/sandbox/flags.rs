//! The flags of `run` and `create` that describe the sandbox.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use outgate_api::control::Network;
use outgate_common::duration::parse_duration;
use outgate_daemon::Config;
use outgate_runner::image::Reference;
use outgate_runner::{
    Exec, Given, GvisorNetwork, Mount, Publish, Registry, Runtime, SandboxSpec, Snapshot,
};

use crate::image::PullArgs;

/// What to run, and in what.
#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SandboxArgs {
    #[command(flatten)]
    runtime: RuntimeArgs,
    /// Run this image: [HOST/]NAME[:TAG][@DIGEST], oci:PATH[:TAG], docker-archive:PATH[:NAME] or snapshot:TAG
    #[arg(long, value_name = "REF", conflicts_with = "rootfs", value_parser = parse_image)]
    image: Option<ImageArg>,
    /// Start this in place of the image's entrypoint and arguments; '' for the command alone
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    entrypoint: Option<OsString>,
    #[command(flatten)]
    pull: PullArgs,
    /// Use this folder as the root, in place of the host's /usr; it is never changed
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Show a file or folder of the host, read-only unless :rw follows
    #[arg(long, value_name = "SRC:DST[:rw]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| parse_mount(&text, false)))]
    mount: Vec<Mount>,
    /// Like --mount, but writable unless :ro follows, as in Docker
    #[arg(short, long, value_name = "SRC:DST[:ro]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| parse_mount(&text, true)))]
    volume: Vec<Mount>,
    /// Let commands change only /tmp, the home and :rw mounts, and gain no privilege
    #[arg(long)]
    read_only: bool,
    /// Reach PORT in the sandbox from the host; ADDR defaults to 127.0.0.1, and HOSTPORT 0 is any
    #[arg(short, long, value_name = "[ADDR:]HOSTPORT:PORT", value_parser = parse_publish)]
    publish: Vec<Publish>,
    /// Join this network, whose sandboxes reach each other by name where a `peer` rule allows it
    #[arg(long, value_name = "NAME", value_parser = parse_network)]
    network: Option<String>,
    /// Where the command starts [default: the image's working directory, or the home]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Who the command runs as, such as root or 1000:1000 [default: the image's user, or 65532]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Set a variable; with a name alone, copy it from this environment
    #[arg(short, long, value_name = "K[=V]")]
    pub(super) env: Vec<OsString>,
    /// The most memory, such as 512m or 4GiB [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = outgate_policy::parse_size)]
    memory: Option<u64>,
    /// The most processor time, in cores, such as 0.5 [default: 2]
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// The most processes and threads [default: 1024]
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// The most that the sandbox can write to its root [default: 16GiB, or less if room is short]
    #[arg(long, value_name = "SIZE", value_parser = outgate_policy::parse_size)]
    disk: Option<u64>,
    /// A microVM's kernel [default: the one from `make setup`]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Give up on a microVM that has not booted after this long [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    boot_timeout: Option<Duration>,
    /// End the command after this long, such as 30s or 1h30m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    _habits: DockerHabits,
    /// The program and its arguments; with --image, what follows its entrypoint
    #[arg(required_unless_present = "image", trailing_var_arg = true, help_heading = None)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct RuntimeArgs {
    /// How to isolate the sandbox
    #[arg(long, default_value = "container", value_parser = one_of(RUNTIMES))]
    runtime: Runtime,
    /// Whose TCP/IP code serves gVisor: `sandbox`, its own, or the weaker `host` [default: sandbox]
    #[arg(long, value_name = "STACK", value_parser = one_of(STACKS))]
    gvisor_network: Option<GvisorNetwork>,
}

/// Flags that ask for what is so anyway.
#[derive(clap::Args)]
pub(super) struct DockerHabits {
    /// Changes nothing, since stdin is always passed on
    #[arg(short, long)]
    interactive: bool,
}

#[derive(Clone)]
pub(crate) enum ImageArg {
    Image(Reference),
    Snapshot(String),
}

impl RuntimeArgs {
    pub(crate) fn choose(&self) -> anyhow::Result<Runtime> {
        Ok(match (self.runtime, self.gvisor_network) {
            (runtime, None) => runtime,
            (Runtime::Gvisor(_), Some(stack)) => Runtime::Gvisor(stack),
            (_, Some(_)) => bail!("--gvisor-network needs --runtime gvisor"),
        })
    }
}

impl ImageArg {
    /// Makes it the root. An image is pulled if it is not cached.
    pub(crate) fn apply(
        self,
        spec: &mut SandboxSpec,
        pull: PullArgs,
        gateway: &Config,
    ) -> anyhow::Result<()> {
        match self {
            Self::Image(reference) => {
                spec.image_name = Some(reference.to_string());
                spec.use_image(&pull.obtain(&reference, gateway)?);
            }
            Self::Snapshot(tag) => spec.use_snapshot(&tag)?,
        }
        Ok(())
    }
}

impl SandboxArgs {
    /// Whether any flag is given that makes sense only for one command.
    pub(crate) fn describes_a_command(&self) -> bool {
        !self.command.is_empty() || self.tty || self.entrypoint.is_some()
    }

    /// The sandbox and the command that these flags describe. Its image is pulled if it is not cached.
    pub(crate) fn into_spec(
        self,
        name: String,
        gateway: &Config,
    ) -> anyhow::Result<(SandboxSpec, Exec)> {
        let mut spec = SandboxSpec::new(name);
        let mut exec =
            Exec { command: self.command, timeout: self.timeout, tty: self.tty, ..Exec::default() };
        spec.runtime = self.runtime.choose()?;
        spec.rootfs = self.rootfs;
        spec.mounts = [self.mount, self.volume].concat();
        (spec.read_only, spec.publish) = (self.read_only, self.publish);
        spec.attachment.network = self.network.map(|name| Network { name, aliases: Vec::new() });
        spec.env = self.env.iter().map(|text| variable(text)).collect::<Result<_, _>>()?;
        spec.memory = self.memory.unwrap_or(spec.memory);
        spec.cpus = self.cpus.unwrap_or(spec.cpus);
        spec.pids = self.pids.unwrap_or(spec.pids);
        spec.state_dir.clone_from(&gateway.state_dir);
        spec.disk = self.disk;
        spec.kernel = self.kernel;
        spec.boot_timeout = self.boot_timeout;
        if let Some(image) = self.image {
            image.apply(&mut spec, self.pull, gateway)?;
        }
        match &spec.image {
            Some(image) => exec.command = image.command(self.entrypoint, exec.command),
            None => drop(exec.command.splice(..0, self.entrypoint.filter(|it| !it.is_empty()))),
        }
        // An image's accounts are in a cache that only root can read.
        if spec.image.is_none() || Registry::is_privileged() {
            spec.choose_user(self.user.as_deref())?;
        }
        spec.workdir = self.workdir.clone().unwrap_or(spec.workdir);
        let Self { user, workdir, memory, cpus, pids, .. } = self;
        spec.given = Given { user, workdir, memory, cpus, pids, plain_user: false };
        Ok((spec, exec))
    }
}

/// A value by its name, which the help and the completions list.
fn one_of<T>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.iter().map(|(name, _)| name)).try_map(|given| {
        let choice = choices.iter().find(|(name, _)| *name == given);
        choice.map(|&(_, value)| value).ok_or("it is none of the choices")
    })
}

const RUNTIMES: &[(&str, Runtime)] = &[
    ("container", Runtime::Container),
    ("gvisor", Runtime::Gvisor(GvisorNetwork::Sandbox)),
    ("qemu", Runtime::Qemu),
    ("firecracker", Runtime::Firecracker),
];

const STACKS: &[(&str, GvisorNetwork)] =
    &[("sandbox", GvisorNetwork::Sandbox), ("host", GvisorNetwork::Host)];

fn parse_mount(text: &OsStr, is_writable: bool) -> anyhow::Result<Mount> {
    let parts: Vec<_> = text.as_bytes().split(|byte| *byte == b':').collect();
    let (source, destination, writable) = match parts[..] {
        [source, destination] => (source, destination, is_writable),
        [source, destination, b"ro"] => (source, destination, false),
        [source, destination, b"rw"] => (source, destination, true),
        _ => bail!("expected SRC:DST, SRC:DST:ro, or SRC:DST:rw to let the sandbox write"),
    };
    let [source, destination] = [source, destination].map(|it| Path::new(OsStr::from_bytes(it)));
    ensure!(!source.as_os_str().is_empty(), "SRC is empty; the current folder is `.`");
    ensure!(destination.is_absolute(), "DST must be an absolute path, as in .:/work:rw");
    Ok(Mount { source: source.into(), destination: destination.into(), writable })
}

pub(crate) fn parse_image(text: &str) -> anyhow::Result<ImageArg> {
    Ok(match text.strip_prefix(Snapshot::PREFIX) {
        Some(tag) => ImageArg::Snapshot(tag.into()),
        None => ImageArg::Image(text.parse()?),
    })
}

pub(super) fn parse_publish(text: &str) -> anyhow::Result<Publish> {
    let (route, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    ensure!(protocol == "tcp", "only TCP ports can be published");
    let parse = || {
        let (listen, port) = route.rsplit_once(':')?;
        let on_loopback = || Some(SocketAddr::from((Ipv4Addr::LOCALHOST, listen.parse().ok()?)));
        let listen = listen.parse().ok().or_else(on_loopback)?;
        Some(Publish { listen, port: port.parse().ok().filter(|port| *port != 0)? })
    };
    parse().context("expected [ADDR:]HOSTPORT:PORT, such as 8080:3000 or 0.0.0.0:8080:3000")
}

/// To a user of Docker, these two would seem to do what they do there.
fn parse_network(name: &str) -> anyhow::Result<String> {
    ensure!(
        !["host", "none"].contains(&name),
        "a sandbox's network is always guarded, and reaches nothing without a policy; choose another name"
    );
    Ok(name.into())
}

/// A variable from `K=V`, or from `K` and our own environment.
pub(crate) fn variable(text: &OsStr) -> anyhow::Result<(OsString, OsString)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    let value = parts.next().map(OsStr::to_owned).or_else(|| std::env::var_os(name));
    let unset =
        || format!("--env {}: it is not set here (sudo drops most variables)", name.display());
    Ok((name.to_owned(), value.with_context(unset)?))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn spec(line: &str) -> anyhow::Result<(SandboxSpec, Exec)> {
        #[derive(Parser)]
        struct Run {
            #[command(flatten)]
            sandbox: SandboxArgs,
            #[command(flatten)]
            settings: outgate_daemon::Settings,
        }
        let run = Run::try_parse_from(format!("run --config /dev/null {line}").split(' '))?;
        run.sandbox
            .into_spec("box".into(), &outgate_daemon::Options::resolve(run.settings)?.gateway)
    }

    #[test]
    fn every_flag_reaches_the_spec() {
        let (spec, exec) = spec(
            "--rootfs r --mount .:/work:rw --mount a:/b --workdir /work --user 7:8 --env A=b=c \
             --memory 64m --cpus 0.5 --pids 9 --timeout 2m -t -- ls -t --pids",
        )
        .unwrap();
        let mount = |source: &str, destination: &str, writable| Mount {
            source: source.into(),
            destination: destination.into(),
            writable,
        };
        assert_eq!(spec.mounts, [mount(".", "/work", true), mount("a", "/b", false)]);
        assert_eq!((spec.rootfs, spec.workdir), (Some("r".into()), "/work".into()));
        assert_eq!(spec.user.to_string(), "7:8");
        assert_eq!(spec.env, [("A".into(), "b=c".into())]);
        assert_eq!((spec.memory, spec.cpus, spec.pids), (64 << 20, 0.5, 9));
        assert_eq!((exec.timeout, exec.tty), (Some(Duration::from_secs(120)), true));
        assert_eq!(exec.command, ["ls", "-t", "--pids"]);
        assert_eq!(spec.name, "box");
    }

    #[test]
    fn dockers_short_flags_mean_what_they_do_there() {
        let line =
            "-it -e A=b -w /work -u root -v .:/work -v a:/b:ro -p 1:2 -p [::1]:3:4/tcp -- ls";
        let (spec, exec) = spec(line).unwrap();
        assert_eq!(Vec::from_iter(spec.mounts.iter().map(|it| it.writable)), [true, false]);
        let ports = spec.publish.iter().map(|it| format!("{} {}", it.listen, it.port));
        assert_eq!(Vec::from_iter(ports), ["127.0.0.1:1 2", "[::1]:3 4"]);
        assert_eq!(
            (spec.user.uid, spec.workdir, spec.env.len(), exec.tty),
            (0, "/work".into(), 1, true)
        );
    }

    #[test]
    fn bad_flags_say_what_is_wrong() {
        for (flags, complaint) in [
            ("--runtime lxc", "container, gvisor, qemu, firecracker"),
            ("--gvisor-network host", "needs --runtime gvisor"),
            ("--runtime gvisor --gvisor-network none", "sandbox, host"),
            ("--mount /work", "expected SRC:DST"),
            ("--mount .:/work:wr", "expected SRC:DST"),
            ("--mount .:rw", "absolute path"),
            ("--image a --rootfs b", "cannot be used with"),
            ("--plain-http", "--image"),
            ("--user alice", "not in the sandbox's /etc/passwd"),
            ("-p 80", "HOSTPORT:PORT"),
            ("-p 53:53/udp", "only TCP"),
            ("-p 80:0", "HOSTPORT:PORT"),
            ("--network host", "always guarded"),
            ("--image snapshot:../a", "the tag"),
            ("--memory lots", "a number and a unit"),
            ("--timeout soon", "expected a duration"),
            ("--env OUTGATE_NEVER_SET", "not set here"),
        ] {
            let error = spec(&format!("{flags} -- true")).unwrap_err().to_string();
            assert!(error.contains(complaint), "{flags}: {error}");
        }
    }
}
