//! The names of images, as Docker and skopeo spell them.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use ureq::http::uri::Authority;

use super::digest::Digest;
use super::error::{Error, Result, invalid};

/// Where an image comes from: `[HOST/]NAME[:TAG][@DIGEST]`, or a path after `oci:`, `oci-archive:`
/// or `docker-archive:`.
#[derive(Clone, Debug)]
pub struct Reference(pub(super) ImageLocation);

#[derive(Clone, Debug)]
pub(super) enum ImageLocation {
    Remote(Remote),
    Local { transport: &'static str, path: PathBuf, name: Option<String> },
}

/// An image in a registry. Every part is safe in a URL.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Remote {
    /// A host and perhaps a port.
    pub(super) registry: String,
    pub(super) repository: String,
    pub(super) version: TagOrDigest,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum TagOrDigest {
    Tag(String),
    Digest(Digest),
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        for transport in ["oci", "oci-archive", "docker-archive"] {
            let Some(rest) = text.strip_prefix(transport).and_then(|it| it.strip_prefix(':'))
            else {
                continue;
            };
            let (path, name) = split(rest, ':');
            let path = std::path::absolute(path)
                .map_err(|_| invalid(format_args!("expected a path after `{transport}:`")))?;
            return Ok(Self(ImageLocation::Local {
                transport,
                path,
                name: name.map(str::to_owned),
            }));
        }
        if text.starts_with(['/', '.']) || text.ends_with(".tar") {
            return Err(invalid(
                "write oci:PATH for a layout, or docker-archive:PATH for what `docker save` wrote",
            ));
        }
        text.parse().map(|remote| Self(ImageLocation::Remote(remote)))
    }
}

impl FromStr for Remote {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, digest) = split(text, '@');
        let (registry, rest) = match name.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (HUB, name),
        };
        let (repository, tag) = split(rest, ':');
        let tag = tag.unwrap_or("latest");
        let is_lowercase = !repository.contains(|c: char| c.is_ascii_uppercase());
        if !(is_host(registry)
            && is_lowercase
            && repository.split('/').all(is_word)
            && is_word(tag))
        {
            return Err(invalid(
                "expected [HOST/]NAME[:TAG][@DIGEST] with a lowercase NAME, such as \
                 registry.example.com/team/agent:1.2",
            ));
        }
        let registry = canonical(registry);
        let library = if registry == HUB && !repository.contains('/') { "library/" } else { "" };
        let version = match digest {
            Some(digest) => TagOrDigest::Digest(digest.to_owned().try_into()?),
            None => TagOrDigest::Tag(tag.to_owned()),
        };
        Ok(Self { registry, repository: format!("{library}{repository}"), version })
    }
}

impl Remote {
    /// The host that serves the registry's API.
    pub(super) fn endpoint(&self) -> &str {
        if self.registry == HUB { HUB_ENDPOINT } else { &self.registry }
    }

    /// The name under which `docker login` files the registry's credentials.
    pub(super) fn login(&self) -> &str {
        if self.registry == HUB { HUB_LOGIN } else { &self.registry }
    }
}

/// One spelling for a registry, given its host or its URL.
pub(super) fn canonical(registry: &str) -> String {
    let bare = registry.split_once("://").map_or(registry, |(_, rest)| rest);
    match split(bare, '/').0.to_ascii_lowercase().as_str() {
        HUB_INDEX | HUB_ENDPOINT => HUB.to_owned(),
        host => host.to_owned(),
    }
}

/// Whether a host, with or without a port, is this machine by its very name.
pub(super) fn is_loopback(authority: &str) -> bool {
    authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            ImageLocation::Remote(remote) => remote.fmt(f),
            ImageLocation::Local { transport, path, name } => {
                write!(f, "{transport}:{}", path.display())?;
                name.iter().try_for_each(|name| write!(f, ":{name}"))
            }
        }
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        match &self.version {
            TagOrDigest::Tag(tag) => write!(f, ":{tag}"),
            TagOrDigest::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn is_host(text: &str) -> bool {
    text.parse::<Authority>().is_ok_and(|it| it.host() == text || it.port().is_some())
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// The registry of a name without a host, which goes by several names itself.
const HUB: &str = "docker.io";
const HUB_ENDPOINT: &str = "registry-1.docker.io";
const HUB_INDEX: &str = "index.docker.io";
const HUB_LOGIN: &str = "https://index.docker.io/v1/";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed() {
        let digest = Digest::of(b"");
        for (short, full) in [
            ("agent".into(), format!("{HUB}/library/agent:latest")),
            ("team/agent:1.2".into(), format!("{HUB}/team/agent:1.2")),
            ("Example.com:5000/a".into(), "example.com:5000/a:latest".into()),
            ("[::1]:5000/a/b:V1".into(), "[::1]:5000/a/b:V1".into()),
            (format!("localhost/a:1@{digest}"), format!("localhost/a@{digest}")),
            ("docker-archive:/a.tar:b:1".into(), "docker-archive:/a.tar:b:1".into()),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
        assert_eq!(canonical(HUB_LOGIN), HUB);
    }

    #[test]
    fn what_is_no_name_is_refused() {
        let malformed =
            ["", "A", "a:", "a/../b", "a?b", "https://example.com/a", "example.com:port/a"];
        for (texts, why) in [
            (&malformed[..], "expected [HOST/]NAME"),
            (&["a@sha256:1"], "64 hex digits"),
            (&["oci:"], "expected a path after `oci:`"),
            (&["./a", "a.tar"], "write oci:PATH"),
        ] {
            for text in texts {
                let error = text.parse::<Reference>().unwrap_err().to_string();
                assert!(error.contains(why), "{text}: {error}");
            }
        }
    }
}
