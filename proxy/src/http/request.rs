//! Validates a request's head, and refuses whatever an origin might read differently.

use hyper::header::{CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, TRANSFER_ENCODING, UPGRADE};
use hyper::{Method, Request};
use outgate_policy::Reason;

use crate::detect::{RequestedHost, host_of_request};
use crate::message::tokens;

/// Reads the destination of a request that arrived on `port`, and readies it for the origin.
pub(crate) fn validate<B>(request: &mut Request<B>, scheme: &str, port: u16) -> RequestedHost {
    let headers = request.headers();
    let hosts = headers.get_all(HOST).iter().map(|host| host.as_bytes());
    let named = host_of_request(request.uri(), hosts, Some(port));
    let refuse = |reason| RequestedHost::Invalid(reason, named.for_record());
    if request.method() == Method::CONNECT {
        return refuse(Reason::Tunnel);
    }
    let two_lengths =
        headers.contains_key(TRANSFER_ENCODING) && headers.contains_key(CONTENT_LENGTH);
    // A proxy behind the origin's address would drop a Host that Connection lists.
    if two_lengths || tokens(headers, CONNECTION).any(|token| token == "host") {
        return refuse(Reason::MalformedRequest);
    }
    if request.uri().scheme_str().is_some_and(|named| named != scheme) {
        return refuse(Reason::WrongProtocol);
    }
    // HTTP/2 has room for a path that HTTP/1 would read as a whole URL.
    let path = request.uri().path();
    if !path.starts_with('/') && path != "*" {
        return refuse(Reason::MalformedRequest);
    }
    decline_opaque_http(request.headers_mut());
    named
}

/// Removes an offer to upgrade to HTTP/2 or TLS, after which requests would pass unjudged. Servers
/// may decline such an offer, so clients cope with that.
fn decline_opaque_http(headers: &mut HeaderMap) {
    if tokens(headers, UPGRADE)
        .any(|token| ["h2", "http", "tls"].iter().any(|p| token.starts_with(p)))
    {
        headers.remove(UPGRADE);
        headers.remove("http2-settings");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validated(target: &str, headers: &[(&str, &str)]) -> Result<String, Reason> {
        let request =
            headers.iter().fold(Request::get(target), |request, &(k, v)| request.header(k, v));
        match validate(&mut request.body(()).unwrap(), "http", 80) {
            RequestedHost::Name(name) => Ok(name.to_string()),
            RequestedHost::Address(address) => Ok(address.to_string()),
            RequestedHost::Missing => Err(Reason::MissingName),
            RequestedHost::Invalid(reason, _) => Err(reason),
        }
    }

    #[test]
    fn a_host_has_one_reading_or_none() {
        for (host, expected) in [
            ("A.Test.", Ok("a.test")),
            ("a.test:80", Ok("a.test")),
            ("a.test:", Ok("a.test")),
            ("203.0.113.1:80", Ok("203.0.113.1")),
            ("[2001:db8::1]", Ok("2001:db8::1")),
            ("[2001:db8::1]:80", Ok("2001:db8::1")),
            ("a.test:81", Err(Reason::NameMismatch)),
            ("a.test:+80", Err(Reason::MalformedName)),
            ("a.test:80:80", Err(Reason::MalformedName)),
            ("a.test:80@b.test", Err(Reason::MalformedName)),
            ("[a.test]", Err(Reason::MalformedName)),
            ("2001:db8::1:80", Err(Reason::MalformedName)),
            ("0xcb007101", Err(Reason::MalformedName)),
            ("a.test, b.test", Err(Reason::MalformedName)),
            ("", Err(Reason::MalformedName)),
        ] {
            assert_eq!(validated("/", &[("host", host)]), expected.map(String::from), "{host}");
        }
    }

    #[test]
    fn a_request_that_says_two_things_is_refused() {
        let host = ("host", "a.test");
        assert_eq!(validated("http://A.test:80/", &[host]), Ok("a.test".into()));
        assert_eq!(validated("http://b.test/", &[host]), Err(Reason::NameMismatch));
        assert_eq!(validated("http://b.test@a.test/", &[host]), Err(Reason::NameMismatch));
        assert_eq!(validated("https://a.test/", &[host]), Err(Reason::WrongProtocol));
        assert_eq!(validated("/", &[host, host]), Err(Reason::MalformedRequest));
        assert_eq!(
            validated("/", &[host, ("connection", "close, Host")]),
            Err(Reason::MalformedRequest)
        );
        assert_eq!(validated("/", &[]), Err(Reason::MissingName));
    }
}
