//! The gateway's options as written. One list serves the flags, the environment and the file.

use std::net::SocketAddr;
use std::num::{NonZeroU8, NonZeroU32};
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use outgate_api::control::Service;
use serde::Deserialize;

use super::chain::ProxyBy;
use super::export::Export;
use super::values::{LogFormat, Resolver, Size, Span, Version, list, number};

/// The help's heading for the options that matter only where a gateway starts.
pub(crate) const HEADING: &str = "Gateway";

#[derive(Clone, Default, clap::Args, Deserialize)]
#[command(next_help_heading = "Places")]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    #[arg(skip)]
    pub(super) version: Option<Version>,
    /// The config file [default: /etc/outgate/config.yaml]
    #[arg(long, global = true, env = "OUTGATE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,
    /// Where the journal and the saved state live [default: /var/lib/outgate]
    #[arg(long, global = true, env = "OUTGATE_STATE_DIR", value_name = "DIR")]
    #[serde(alias = "state-dir")]
    pub(super) state_dir: Option<PathBuf>,
    /// Where the daemon's socket lives [default: /run/outgate]
    #[arg(long, global = true, env = "OUTGATE_RUNTIME_DIR", value_name = "DIR")]
    #[serde(alias = "runtime-dir")]
    pub(super) runtime_dir: Option<PathBuf>,
    /// Where named policies are [default: /etc/outgate/policies]
    #[arg(long, global = true, env = "OUTGATE_POLICY_DIR", value_name = "DIR", help_heading = HEADING)]
    #[serde(alias = "policy-dir")]
    pub(super) policy_dir: Option<PathBuf>,
    /// Where the operator's own presets are [default: /etc/outgate/presets]
    #[arg(long, global = true, env = "OUTGATE_PRESET_DIR", value_name = "DIR", help_heading = HEADING)]
    #[serde(alias = "preset-dir")]
    pub(super) preset_dir: Option<PathBuf>,
    /// The operator's policy, which no sandbox exceeds
    #[arg(long, global = true, env = "OUTGATE_CEILING", value_name = "FILE", help_heading = HEADING)]
    pub(super) ceiling: Option<PathBuf>,
    /// An upstream DNS server [default: those in /etc/resolv.conf]
    #[arg(long, global = true, env = "OUTGATE_RESOLVER", value_name = "ADDR[:PORT]", help_heading = HEADING)]
    #[arg(value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) resolver: Vec<Resolver>,
    /// Chain outbound TCP through this HTTP proxy: http://[USER:PASSWORD@]HOST:PORT
    #[arg(long, global = true, env = "OUTGATE_UPSTREAM_PROXY", value_name = "URL", help_heading = HEADING)]
    #[arg(hide_env_values = true)]
    #[serde(alias = "upstream-proxy")]
    pub(super) upstream_proxy: Option<String>,
    /// A file with the upstream proxy's USER:PASSWORD
    #[arg(long, global = true, env = "OUTGATE_UPSTREAM_PROXY_CREDENTIALS", value_name = "FILE", help_heading = HEADING)]
    #[serde(alias = "upstream-proxy-credentials")]
    pub(super) upstream_proxy_credentials: Option<PathBuf>,
    /// What the upstream proxy is asked for [default: address]
    #[arg(long, global = true, env = "OUTGATE_UPSTREAM_PROXY_BY", value_name = "WHAT", help_heading = HEADING)]
    #[serde(alias = "upstream-proxy-by")]
    pub(super) upstream_proxy_by: Option<ProxyBy>,
    /// Dial this range directly, not through the upstream proxy
    #[arg(long, global = true, env = "OUTGATE_UPSTREAM_PROXY_BYPASS", value_name = "CIDR", help_heading = HEADING)]
    #[arg(value_delimiter = ',')]
    #[serde(alias = "upstream-proxy-bypass", deserialize_with = "list")]
    pub(super) upstream_proxy_bypass: Vec<IpNet>,
    /// Treat this range as public
    #[arg(long, global = true, env = "OUTGATE_PUBLIC_RANGE", value_name = "CIDR", help_heading = HEADING)]
    #[arg(value_delimiter = ',')]
    #[serde(alias = "public-range", deserialize_with = "list")]
    pub(super) public_range: Vec<IpNet>,
    /// Offer a service of the host under a name that a policy may allow
    #[arg(long, global = true, env = "OUTGATE_SERVICE", value_name = "NAME:PORT=ADDR:PORT", help_heading = HEADING)]
    #[arg(value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) service: Vec<Service>,
    /// Authorities that may vouch for inspected origins, beside the system's
    #[arg(long, global = true, env = "OUTGATE_UPSTREAM_CA", value_name = "FILE", help_heading = HEADING)]
    #[serde(alias = "upstream-ca")]
    pub(super) upstream_ca: Option<PathBuf>,
    /// The certificates that inspected sandboxes trust [default: a generated one]
    #[arg(long, global = true, env = "OUTGATE_CA_CERT", value_name = "FILE", help_heading = HEADING)]
    #[serde(alias = "ca-cert")]
    pub(super) ca_cert: Option<PathBuf>,
    /// The key of the one in --ca-cert that signs
    #[arg(long, global = true, env = "OUTGATE_CA_KEY", value_name = "FILE", help_heading = HEADING)]
    #[serde(alias = "ca-key")]
    pub(super) ca_key: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz here (daemon only)
    #[arg(long, global = true, env = "OUTGATE_METRICS", value_name = "ADDR:PORT", help_heading = HEADING)]
    pub(super) metrics: Option<SocketAddr>,
    /// A group that may use the control API (daemon only)
    #[arg(long, global = true, env = "OUTGATE_GROUP", help_heading = HEADING)]
    pub(super) group: Option<String>,
    /// How long open connections may go on after SIGTERM (daemon only) [default: 10s]
    #[arg(long, global = true, env = "OUTGATE_DRAIN", value_name = "DURATION", help_heading = HEADING)]
    pub(super) drain: Option<Span>,
    /// Whether to serve Docker's network driver (daemon only) [default: auto]
    #[arg(long, global = true, env = "OUTGATE_DOCKER", value_name = "WHEN", help_heading = HEADING)]
    pub(super) docker: Option<DockerMode>,
    /// Where Docker looks for plugins [default: /run/docker/plugins]
    #[arg(long, global = true, env = "OUTGATE_DOCKER_PLUGIN_DIR", value_name = "DIR", help_heading = HEADING)]
    #[serde(alias = "docker-plugin-dir")]
    pub(super) docker_plugin_dir: Option<PathBuf>,
    /// Docker's API [default: /run/docker.sock]
    #[arg(long, global = true, env = "OUTGATE_DOCKER_SOCKET", value_name = "FILE", help_heading = HEADING)]
    #[serde(alias = "docker-socket")]
    pub(super) docker_socket: Option<PathBuf>,
    /// This machine's name in records [default: its hostname]
    #[arg(long, global = true, env = "OUTGATE_NODE", value_name = "NAME", help_heading = HEADING)]
    pub(super) node: Option<String>,
    /// The journal's size limit [default: 2GB]
    #[arg(long, global = true, env = "OUTGATE_JOURNAL_SIZE", value_name = "SIZE", help_heading = HEADING)]
    #[serde(alias = "journal-size")]
    pub(super) journal_size: Option<Size>,
    /// How many sandboxes may be attached at once [default: 4096]
    #[arg(long, global = true, env = "OUTGATE_MAX_SANDBOXES", value_name = "N", help_heading = HEADING)]
    #[serde(alias = "max-sandboxes", deserialize_with = "number")]
    pub(super) max_sandboxes: Option<NonZeroU32>,
    /// How many threads the proxy uses [default: one for each core]
    #[arg(long, global = true, env = "OUTGATE_THREADS", value_name = "N", help_heading = HEADING)]
    #[serde(deserialize_with = "number")]
    pub(super) threads: Option<NonZeroU8>,
    /// The proxy's uid and gid [default: 60701]
    #[arg(long, global = true, env = "OUTGATE_WORKER_UID", value_name = "UID", help_heading = HEADING)]
    #[serde(alias = "worker-uid", deserialize_with = "number")]
    pub(super) worker_uid: Option<u32>,
    /// The uid and gid of the journal's writer [default: 60702]
    #[arg(long, global = true, env = "OUTGATE_RECORDER_UID", value_name = "UID", help_heading = HEADING)]
    #[serde(alias = "recorder-uid", deserialize_with = "number")]
    pub(super) recorder_uid: Option<u32>,
    /// The exporters' uid and gid (daemon only) [default: 60703]
    #[arg(long, global = true, env = "OUTGATE_EXPORTER_UID", value_name = "UID", help_heading = HEADING)]
    #[serde(alias = "exporter-uid", deserialize_with = "number")]
    pub(super) exporter_uid: Option<u32>,
    #[arg(skip)]
    pub(super) export: Option<Vec<Export>>,
    #[arg(skip)]
    pub(super) secrets: Option<Vec<super::secrets::Item>>,
    #[arg(skip)]
    pub(super) kubernetes: Option<super::kubernetes::Section>,
    /// How the gateway's own messages are written [default: text]
    #[arg(long, global = true, env = "OUTGATE_LOG_FORMAT", value_name = "FORMAT", help_heading = HEADING)]
    #[serde(alias = "log-format")]
    pub(super) log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum DockerMode {
    /// Warn if its socket cannot be made
    Auto,
    /// Fail if its socket cannot be made
    Required,
    /// Leave Docker alone
    Off,
}

impl Settings {
    /// Takes from `file` whatever is not set here. A list replaces the file's; it does not add to it.
    pub(super) fn or(self, file: Self) -> Self {
        fn either<T>(given: Vec<T>, file: Vec<T>) -> Vec<T> {
            if given.is_empty() { file } else { given }
        }
        Self {
            version: file.version,
            config: self.config,
            state_dir: self.state_dir.or(file.state_dir),
            runtime_dir: self.runtime_dir.or(file.runtime_dir),
            policy_dir: self.policy_dir.or(file.policy_dir),
            preset_dir: self.preset_dir.or(file.preset_dir),
            ceiling: self.ceiling.or(file.ceiling),
            resolver: either(self.resolver, file.resolver),
            upstream_proxy: self.upstream_proxy.or(file.upstream_proxy),
            upstream_proxy_credentials: self
                .upstream_proxy_credentials
                .or(file.upstream_proxy_credentials),
            upstream_proxy_by: self.upstream_proxy_by.or(file.upstream_proxy_by),
            upstream_proxy_bypass: either(self.upstream_proxy_bypass, file.upstream_proxy_bypass),
            public_range: either(self.public_range, file.public_range),
            service: either(self.service, file.service),
            upstream_ca: self.upstream_ca.or(file.upstream_ca),
            ca_cert: self.ca_cert.or(file.ca_cert),
            ca_key: self.ca_key.or(file.ca_key),
            metrics: self.metrics.or(file.metrics),
            group: self.group.or(file.group),
            drain: self.drain.or(file.drain),
            docker: self.docker.or(file.docker),
            docker_plugin_dir: self.docker_plugin_dir.or(file.docker_plugin_dir),
            docker_socket: self.docker_socket.or(file.docker_socket),
            node: self.node.or(file.node),
            journal_size: self.journal_size.or(file.journal_size),
            max_sandboxes: self.max_sandboxes.or(file.max_sandboxes),
            threads: self.threads.or(file.threads),
            worker_uid: self.worker_uid.or(file.worker_uid),
            recorder_uid: self.recorder_uid.or(file.recorder_uid),
            exporter_uid: self.exporter_uid.or(file.exporter_uid),
            export: file.export,
            secrets: file.secrets,
            kubernetes: file.kubernetes,
            log_format: self.log_format.or(file.log_format),
        }
    }

    /// Paths in a file start from the file's own folder.
    pub(super) fn relative_to(mut self, folder: &Path) -> Self {
        let paths = [
            &mut self.state_dir,
            &mut self.runtime_dir,
            &mut self.upstream_proxy_credentials,
            &mut self.policy_dir,
            &mut self.preset_dir,
            &mut self.ceiling,
            &mut self.upstream_ca,
            &mut self.ca_cert,
            &mut self.ca_key,
            &mut self.docker_plugin_dir,
            &mut self.docker_socket,
        ];
        paths.into_iter().flatten().for_each(|path| *path = folder.join(&path));
        self.export.iter_mut().flatten().for_each(|export| export.relative_to(folder));
        self.secrets.iter_mut().flatten().for_each(|secret| secret.relative_to(folder));
        self
    }
}
