//! Reads the host that a hello or a request names, and refuses any that has two readings.

use std::net::{IpAddr, Ipv6Addr};

use hyper::Uri;
use outgate_policy::{Hostname, Reason, escape};

use crate::message::{MAX_HEADERS, target};

/// The destination that a hello or a request names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RequestedHost {
    Name(Hostname),
    Address(IpAddr),
    Missing,
    /// The host is refused for this reason. The text is what was sent, escaped.
    Invalid(Reason, Option<String>),
}

impl RequestedHost {
    /// The name, or none for a client that is judged by the `address` that it connected to. It is
    /// `None` if the client is refused whatever the rules say.
    pub(crate) fn names(&self, address: IpAddr) -> Option<&[Hostname]> {
        match self {
            Self::Name(name) => Some(std::slice::from_ref(name)),
            Self::Address(named) if *named == address => Some(&[]),
            Self::Missing => Some(&[]),
            Self::Address(_) | Self::Invalid(..) => None,
        }
    }

    /// Reads an SNI, or a Host without its port and brackets.
    pub(crate) fn parse(bytes: &[u8]) -> Self {
        if let Some(address) = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()) {
            return Self::Address(address);
        }
        Hostname::from_wire(bytes).map_or_else(|_| Self::malformed(bytes), Self::Name)
    }

    pub(crate) fn malformed(bytes: &[u8]) -> Self {
        Self::Invalid(Reason::MalformedName, Some(escape(bytes)))
    }

    /// Returns the text for the `host` field of a record.
    pub(crate) fn as_str(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name.as_str()),
            Self::Invalid(_, text) => text.as_deref(),
            Self::Address(_) | Self::Missing => None,
        }
    }

    pub(crate) fn for_record(&self) -> Option<String> {
        self.as_str().map(str::to_owned)
    }
}

/// Reads the destination from a whole head, for a connection that is not parsed beyond it.
pub(super) fn host_of_head(head: &[u8]) -> RequestedHost {
    let start = head.len() - head.trim_ascii_start().len();
    let line_end = head.iter().skip(start).position(|&byte| byte == b'\n');
    let (line, fields) = head.split_at(start + line_end.unwrap_or_default());
    let (method, rest) = line.split_at(memchr::memchr(b' ', line).unwrap_or_default());
    let head = [method, &target::escape(rest), fields].concat();
    let lines = memchr::memchr_iter(b'\n', fields).count();
    let mut headers = vec![httparse::EMPTY_HEADER; lines.min(MAX_HEADERS)];
    let mut request = httparse::Request::new(&mut headers);
    let target = request.parse(&head).ok().filter(httparse::Status::is_complete).and(request.path);
    let Some(target) = target.and_then(|target| target.parse::<Uri>().ok()) else {
        return RequestedHost::Invalid(Reason::MalformedRequest, None);
    };
    let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    host_of_request(&target, hosts.map(|header| header.value), None)
}

/// Reads the host from the target and `Host`, which must agree with each other and with `port`.
pub(crate) fn host_of_request<'a>(
    target: &'a Uri,
    hosts: impl Iterator<Item = &'a [u8]>,
    port: Option<u16>,
) -> RequestedHost {
    let mut hosts = hosts.map(|host| authority(host, port));
    let (host, second) = (hosts.next(), hosts.next());
    let in_target = target.authority().map(|named| authority(named.as_str().as_bytes(), port));
    match (host, in_target) {
        (Some(host), _) if second.is_some() => {
            RequestedHost::Invalid(Reason::MalformedRequest, host.for_record())
        }
        (Some(host), Some(target)) if host != target => {
            RequestedHost::Invalid(Reason::NameMismatch, target.for_record())
        }
        (Some(named), _) | (None, Some(named)) => named,
        (None, None) => RequestedHost::Missing,
    }
}

fn authority(text: &[u8], expected_port: Option<u16>) -> RequestedHost {
    let colon = text.iter().rposition(|&byte| byte == b':').filter(|_| !text.ends_with(b"]"));
    let (host, port) = colon.and_then(|colon| text.split_at_checked(colon)).unwrap_or((text, b":"));
    let named = match host {
        [b'[', inside @ .., b']'] => match str::from_utf8(inside).map(str::parse::<Ipv6Addr>) {
            Ok(Ok(address)) => RequestedHost::Address(address.into()),
            Ok(Err(_)) | Err(_) => RequestedHost::malformed(text),
        },
        _ if host.contains(&b':') => RequestedHost::malformed(text),
        _ => RequestedHost::parse(host),
    };
    let digits = port.get(1..).filter(|digits| digits.iter().all(u8::is_ascii_digit));
    match digits.and_then(|digits| str::from_utf8(digits).ok()) {
        Some("") => named,
        Some(digits) if expected_port.is_none_or(|port| digits.parse() == Ok(port)) => named,
        Some(_) => RequestedHost::Invalid(Reason::NameMismatch, named.for_record()),
        None => RequestedHost::malformed(text),
    }
}
