//! The operator's HTTP proxy, through which outbound TCP is chained.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use outgate_policy::Hostname;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// A proxy that takes `CONNECT`. It parses from its URL, and displays as that without credentials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpstreamProxy {
    /// Where it is.
    pub host: ProxyHost,
    /// The port that it listens on.
    pub port: u16,
    /// What it is told with each request.
    pub credentials: Option<Credentials>,
    /// It is asked for the allowed name, and not for the address that was checked.
    pub by_name: bool,
    /// Addresses that are dialled directly.
    pub bypass: Vec<IpNet>,
}

/// The host in a proxy's URL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProxyHost {
    /// Dialled as it is.
    Address(IpAddr),
    /// Looked up for each connection, through the cache.
    Name(Hostname),
}

/// A user and a password. `Debug` shows neither.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Credentials(String);

/// Why some text is no proxy's URL, or no credentials. It never quotes the text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidProxy(&'static str);

impl FromStr for UpstreamProxy {
    type Err = InvalidProxy;

    fn from_str(url: &str) -> Result<Self, InvalidProxy> {
        let rest = url.strip_prefix("http://").ok_or(InvalidProxy(
            "it must begin with http://, as in http://proxy.example.com:3128; \
             TLS to the proxy and SOCKS are not supported",
        ))?;
        let (user, place) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        let place = place.strip_suffix('/').unwrap_or(place).rsplit_once(':');
        let place = place.and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = place
            .filter(|&(_, port)| port != 0)
            .ok_or(InvalidProxy("it must end with a port, as in http://proxy.example.com:3128"))?;
        let address = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(v6) => v6.parse().map(IpAddr::V6),
            None => host.parse().map(IpAddr::V4),
        };
        let host = address.map(ProxyHost::Address).or_else(|_| host.parse().map(ProxyHost::Name));
        let credentials = |user| Credentials::new(&percent_decode_str(user).collect::<Vec<_>>());
        Ok(Self {
            host: host.map_err(|_| InvalidProxy("its host is neither a name nor an address"))?,
            port,
            credentials: user.map(credentials).transpose()?,
            by_name: false,
            bypass: Vec::new(),
        })
    }
}

impl fmt::Display for UpstreamProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            ProxyHost::Address(IpAddr::V6(address)) => write!(f, "http://[{address}]"),
            ProxyHost::Address(address) => write!(f, "http://{address}"),
            ProxyHost::Name(name) => write!(f, "http://{name}"),
        }?;
        write!(f, ":{}", self.port)
    }
}

impl Credentials {
    /// From `USER:PASSWORD`.
    pub fn new(pair: &[u8]) -> Result<Self, InvalidProxy> {
        if !pair.contains(&b':') || pair.iter().any(u8::is_ascii_control) {
            return Err(InvalidProxy("the credentials must be USER:PASSWORD, on one line"));
        }
        Ok(Self(format!("Basic {}", BASE64_STANDARD.encode(pair))))
    }

    /// The value of `Proxy-Authorization`.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let proxy: UpstreamProxy =
            "http://Aladdin:open%20sesame@[2001:db8::1]:80/".parse().unwrap();
        assert_eq!(proxy.to_string(), "http://[2001:db8::1]:80");
        assert!(!format!("{proxy:?}").contains("QWxh"));
        // The example of RFC 7617.
        assert_eq!(proxy.credentials.unwrap().expose(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
    }

    #[test]
    fn a_bad_url_is_refused_with_its_cause() {
        for (url, cause) in [
            ("https://proxy.test:3128", "http://"),
            ("http://proxy.test", "port"),
            ("http://proxy.test:3128/path", "port"),
            ("http://a b:3128", "host"),
            ("http://user@proxy.test:3128", "USER:PASSWORD"),
        ] {
            assert!(url.parse::<UpstreamProxy>().unwrap_err().to_string().contains(cause), "{url}");
        }
    }
}
