//! A destination's URL.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ureq::http::Uri;

use super::Error;

/// The protocol that a scheme names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SinkKind {
    Splunk,
    Elastic,
    Otlp,
    Endpoint,
    SyslogStream,
    SyslogUdp,
    Stdout,
}

impl SinkKind {
    pub(super) fn is_http(self) -> bool {
        matches!(self, Self::Splunk | Self::Elastic | Self::Otlp | Self::Endpoint)
    }

    /// The query's keys are a closed list, so that a token cannot be passed as one.
    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Splunk => &["index", "source", "sourcetype"],
            Self::Elastic => &["pipeline"],
            Self::SyslogStream => &["framing", "max-size"],
            Self::SyslogUdp => &["max-size"],
            Self::Otlp | Self::Endpoint | Self::Stdout => &[],
        }
    }
}

pub(super) struct SinkUrl {
    pub(super) kind: SinkKind,
    pub(super) tls: bool,
    /// `https://host:port`: the scheme without the receiver's name, and the authority.
    pub(super) origin: String,
    /// A name, or an address without brackets.
    pub(super) host: String,
    pub(super) port: Option<u16>,
    pub(super) path: String,
    pub(super) options: BTreeMap<String, String>,
}

impl SinkUrl {
    pub(super) fn parse(url: &str) -> Result<Self, Error> {
        if url == "-" {
            let (origin, host, path, options) = Default::default();
            return Ok(Self {
                kind: SinkKind::Stdout,
                tls: false,
                origin,
                host,
                port: None,
                path,
                options,
            });
        }
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (receiver, transport) = scheme.split_once('+').unwrap_or(("", scheme));
        let kind = match (receiver, transport) {
            ("splunk", "http" | "https") => SinkKind::Splunk,
            ("elastic", "http" | "https") => SinkKind::Elastic,
            ("otlp", "http" | "https") => SinkKind::Otlp,
            ("", "http" | "https") => SinkKind::Endpoint,
            ("syslog", "tcp" | "tls") => SinkKind::SyslogStream,
            ("syslog", "udp") => SinkKind::SyslogUdp,
            _ => return Err(wrong(format!("must begin with {SCHEMES}"))),
        };
        if rest.contains('@') {
            return Err(wrong("holds a user or a password; put `USER:PASSWORD` in the token file"));
        }
        if rest.contains('#') {
            return Err(wrong("has a fragment"));
        }
        let uri: Uri = format!("{transport}://{rest}")
            .parse()
            .map_err(|error| wrong(format!("is malformed: {error}")))?;
        let (Some(authority), Some(host)) = (uri.authority(), uri.host().filter(|h| !h.is_empty()))
        else {
            return Err(wrong("has no host"));
        };
        let port = uri.port_u16().filter(|&port| port != 0);
        if port.is_none() && authority.as_str() != host {
            return Err(wrong("has a port that is not between 1 and 65535"));
        }
        if !kind.is_http() && !matches!(uri.path(), "" | "/") {
            return Err(wrong("has a path, which syslog has no use for"));
        }
        Ok(Self {
            kind,
            tls: matches!(transport, "https" | "tls"),
            origin: format!("{transport}://{authority}"),
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            path: uri.path().to_owned(),
            options: options(kind, uri.query().unwrap_or_default())?,
        })
    }

    /// The URL of an API that may sit below a prefix. The path may hold the start of `api`, or all.
    pub(super) fn api(&self, api: &str) -> String {
        let path = self.path.trim_end_matches('/');
        let ends = api.match_indices('/').map(|(at, _)| at).chain([api.len()]);
        let prefix = ends.rev().find_map(|end| path.strip_suffix(&api[..end])).unwrap_or(path);
        format!("{}{prefix}{api}", self.origin)
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

fn options(kind: SinkKind, query: &str) -> Result<BTreeMap<String, String>, Error> {
    let mut options = BTreeMap::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
        if !kind.options().contains(&key.as_str()) {
            let takes = match kind.options() {
                [] => "no query".to_owned(),
                keys => format!("only these query keys: {}", keys.join(", ")),
            };
            return Err(wrong(format!("takes {takes}; a token belongs in the token file")));
        }
        if value.is_empty() || options.contains_key(&key) {
            return Err(wrong(format!("must give `{key}` exactly one value")));
        }
        options.insert(key, value);
    }
    Ok(options)
}

fn wrong(how: impl Into<String>) -> Error {
    Error::Url(how.into())
}

const SCHEMES: &str = "splunk+https://, elastic+https://, otlp+https://, https:// (each also with \
                       http), syslog+tls://, syslog+tcp:// or syslog+udp://, or be - for stdout";
