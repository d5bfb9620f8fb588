//! Translates a request's head into the version of HTTP that its origin speaks. hyper handles the
//! framing, and drops the headers that HTTP/2 forbids.

use hyper::header::{COOKIE, HOST, HeaderValue};
use hyper::http::Error;
use hyper::{Request, Uri, Version};

pub(super) fn to_http1<B>(request: &mut Request<B>) -> Result<(), Error> {
    if request.version() != Version::HTTP_2 {
        return Ok(());
    }
    *request.version_mut() = Version::HTTP_11;
    let target = std::mem::take(request.uri_mut());
    *request.uri_mut() = target.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let headers = request.headers_mut();
    if let Some(authority) = target.authority() {
        headers.insert(HOST, HeaderValue::from_str(authority.as_str())?);
    }
    // HTTP/2 lets a client split this one header, and HTTP/1 does not.
    let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1 {
        let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))?;
        headers.insert(COOKIE, joined);
    }
    Ok(())
}

pub(super) fn to_http2<B>(request: &mut Request<B>) -> Result<(), Error> {
    *request.version_mut() = Version::HTTP_2;
    if let Some(host) = request.headers_mut().remove(HOST) {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let target = Uri::builder().scheme("https").authority(host.as_bytes()).path_and_query(path);
        *request.uri_mut() = target.build()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_survives_the_way_there_and_back() {
        let request = Request::get("https://a.test:8443/x%2f?y").version(Version::HTTP_2);
        let mut request = request.header(COOKIE, "a=1").header(COOKIE, "b=2").body(()).unwrap();

        to_http1(&mut request).unwrap();
        assert_eq!(request.uri(), "/x%2f?y");
        assert_eq!(request.headers()[HOST], "a.test:8443");
        assert_eq!(request.headers()[COOKIE], "a=1; b=2");

        to_http2(&mut request).unwrap();
        assert_eq!(request.uri(), "https://a.test:8443/x%2f?y");
        assert!(!request.headers().contains_key(HOST));
    }
}
