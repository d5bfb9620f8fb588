//! The pulling half of the OCI distribution protocol.

mod download;
mod login;

use std::collections::HashMap;
use std::io::{self, Cursor, ErrorKind, Read};

use jiff::Timestamp;
use outgate_api::tls::{self, Flaw, Rejection};
use outgate_api::{backoff, https};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Response, StatusCode};
use url::{Origin, Url};

use self::download::Download;
use super::digest::Digest;
use super::error::{During, Result, invalid};
use super::manifest::{BlobSource, Document, MAX_DOCUMENT, Manifest, parse, slurp};
use super::options::Pull;
use super::reference::{Remote, TagOrDigest, is_loopback};
use super::retry::{AttemptError, Retries, Retryable};
use super::transport::{HttpClients, authority};

/// One repository of a registry.
pub(super) struct RegistryClient {
    remote: Remote,
    transport: HttpClients,
    plain: bool,
    /// Until it has, a refused connection or a silence means a wrong name rather than a restart.
    has_answered: bool,
    authorizations: HashMap<Origin, String>,
    retries: Retries,
}

impl RegistryClient {
    pub(super) fn new(remote: &Remote, how: &Pull) -> Result<Self> {
        Ok(Self {
            remote: remote.clone(),
            transport: HttpClients::new(&remote.registry, how)?,
            plain: how.plain_http,
            has_answered: false,
            authorizations: HashMap::new(),
            retries: Retries::new(how.on_retry),
        })
    }

    /// What the reference stands for at this moment.
    pub(super) fn resolve(&mut self) -> Result<Manifest> {
        let (version, pinned) = match &self.remote.version {
            TagOrDigest::Tag(tag) => (tag.clone(), None),
            TagOrDigest::Digest(digest) => (digest.to_string(), Some(digest.clone())),
        };
        let (text, stated) = self.fetch_manifest(&version)?;
        if let Some(digest) = pinned.or(stated) {
            digest.check(&Digest::of(&text), "the manifest")?;
        }
        parse::<Document>(&text, "manifest")?.resolve(self)
    }

    /// A fresh count of attempts.
    fn retries(&self) -> Retries {
        self.retries
    }

    /// One attempt to get `path` from `offset` on, through any redirects and logins. The response is
    /// a success, or says that the offset cannot be served.
    fn get(&mut self, path: &str, offset: u64) -> Retryable<Response<Body>> {
        let (mut url, mut response) = self.begin(path, offset)?;
        let mut authorized = Vec::new();
        for _ in 0..MAX_HOPS {
            let status = response.status();
            if status.is_success() || (status == StatusCode::RANGE_NOT_SATISFIABLE && offset > 0) {
                return Ok(response);
            } else if let Some(target) = self.redirect(&url, &response)? {
                url = target;
            } else if status == StatusCode::UNAUTHORIZED && !authorized.contains(&url.origin()) {
                // Any request may be the one that finds the token expired.
                let authorization = self.authorize(&url, &response)?;
                self.authorizations.insert(url.origin(), authorization);
                authorized.push(url.origin());
            } else {
                return Err(self.refusal(&url, response));
            }
            response = self.send(&url, offset)?.map_err(|error| self.unreachable(&url, &error))?;
        }
        Err(invalid(TOO_MANY_HOPS).into())
    }

    /// A manifest, and the digest that the registry states for it. A tag can move, so a manifest
    /// that is cut short is fetched anew and not resumed.
    fn fetch_manifest(&mut self, version: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        self.retries().run(|| {
            let response = self.get(&format!("manifests/{version}"), 0)?;
            let stated = header(&response, "docker-content-digest").next();
            let stated = stated.and_then(|it| it.to_owned().try_into().ok());
            Ok((read_document(response, "the manifest")?, stated))
        })
    }

    /// The request to the registry itself. One on loopback is tried over HTTP if HTTPS fails.
    fn begin(&mut self, path: &str, offset: u64) -> Retryable<(Url, Response<Body>)> {
        let mut url = self.url(self.plain, path)?;
        let mut outcome = self.send(&url, offset)?;
        let may_fall_back = !self.plain && !self.has_answered && is_loopback(authority(&url));
        if may_fall_back && outcome.as_ref().is_err_and(|error| !has_bad_certificate(error)) {
            url = self.url(true, path)?;
            outcome = self.send(&url, offset)?;
            self.plain = outcome.is_ok();
        }
        let response = outcome.map_err(|error| self.unreachable(&url, &error))?;
        self.has_answered = true;
        Ok((url, response))
    }

    fn send(&mut self, url: &Url, offset: u64) -> Result<SendOutcome> {
        let mut request = self.transport.agent(url)?.get(url.as_str()).header("accept", ACCEPT);
        if let Some(authorization) = self.authorizations.get(&url.origin()) {
            request = request.header("authorization", authorization);
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        Ok(request.call())
    }

    fn url(&self, plain: bool, path: &str) -> Result<Url> {
        let scheme = if plain { "http" } else { "https" };
        let (host, repository) = (self.remote.endpoint(), &self.remote.repository);
        format!("{scheme}://{host}/v2/{repository}/{path}").parse().during("make the image's URL")
    }

    /// Where the response sends us, if it is a redirect.
    fn redirect(&self, from: &Url, response: &Response<Body>) -> Result<Option<Url>> {
        let location = header(response, "location").next();
        let Some(location) = location.filter(|_| response.status().is_redirection()) else {
            return Ok(None);
        };
        let target = from.join(location).during("follow the registry's redirect")?;
        require_tls(&target, self.plain).map(|()| Some(target))
    }

    fn refusal(&self, url: &Url, response: Response<Body>) -> AttemptError {
        let status = response.status();
        let asked = backoff::retry_after(response.headers(), Timestamp::now());
        let advice = match status.as_u16() {
            401 | 403 => format!("; check the name, and {}", self.how_to_log_in(url)),
            404 => "; check the name and the tag, or push the image".to_owned(),
            429 => format!("; for a higher limit {}", self.how_to_log_in(url)),
            _ => String::new(),
        };
        let body = read_document(response, "the error").unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let said = body.pointer("/errors/0/message").and_then(Value::as_str);
        let said = said.map(|said| format!(" ({said:.200})")).unwrap_or_default();
        let who = if self.is_named(url) { "the registry" } else { authority(url) };
        let error = invalid(format_args!("{who} answered {status}{said}{advice}"));
        match status.as_u16() {
            408 | 429 | 500.. => AttemptError::Transient(error, asked),
            _ => AttemptError::Permanent(error),
        }
    }

    fn unreachable(&self, url: &Url, error: &ureq::Error) -> AttemptError {
        let (tls, proxy) = (https::tls_cause(error), https::proxy_status(error));
        let is_transient = match error {
            ureq::Error::Io(error) if is_cut(error) => true,
            ureq::Error::Io(_) | ureq::Error::Timeout(_) => tls.is_none() && self.has_answered,
            ureq::Error::ConnectProxyFailed(_) => proxy.is_none_or(|status| status >= 500),
            _ => false,
        };
        let advice = match tls.and_then(Rejection::behind).map(|it| &it.flaw) {
            Some(Flaw::Untrusted | Flaw::CommonNameOnly) => {
                "; --registry-ca FILE trusts a private authority"
            }
            Some(_) => "",
            None if self.has_answered || proxy.is_some() => "",
            None => "; check the name and the network; a registry without TLS needs --plain-http",
        };
        let route = self.transport.proxy_of(url);
        let way = route.map(|it| format!(" through the proxy {it}")).unwrap_or_default();
        let (host, words) = (authority(url), https::describe(error));
        let error = invalid(format_args!("cannot reach {host}{way}: {words}{advice}"));
        if is_transient {
            AttemptError::Transient(error, None)
        } else {
            AttemptError::Permanent(error)
        }
    }
}

impl BlobSource for RegistryClient {
    fn manifest(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Cursor::new(self.fetch_manifest(&digest.to_string())?.0)))
    }

    fn blob(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::start(self, format!("blobs/{digest}"))?))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    response.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

/// The failure to read a body to its end.
fn cut_short(error: &io::Error) -> AttemptError {
    let wrapped = error.get_ref().and_then(|inner| inner.downcast_ref());
    let words = wrapped.map_or_else(|| tls::describe(error), https::describe);
    AttemptError::Transient(invalid(format_args!("the download broke off: {words}")), None)
}

fn read_document(response: Response<Body>, what: &str) -> Retryable<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut body = response.into_body().into_reader().take(MAX_DOCUMENT as u64 + 1);
    body.read_to_end(&mut bytes).map_err(|error| cut_short(&error))?;
    Ok(slurp(bytes.as_slice(), what)?)
}

fn require_tls(url: &Url, may_be_plain: bool) -> Result<()> {
    match url.scheme() {
        "https" => Ok(()),
        "http" if may_be_plain => Ok(()),
        scheme => Err(invalid(format_args!(
            "the registry sends us to {scheme}://{}, which is not HTTPS",
            authority(url)
        ))),
    }
}

fn has_bad_certificate(error: &ureq::Error) -> bool {
    matches!(https::tls_cause(error), Some(rustls::Error::InvalidCertificate(_)))
}

/// Whether a connection was made and then lost.
fn is_cut(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof)
}

/// A response, or the network's failure to bring one.
type SendOutcome = std::result::Result<Response<Body>, ureq::Error>;

/// Redirects and logins for one request. Go's client, and so Docker, follows ten redirects.
const MAX_HOPS: usize = 16;
const TOO_MANY_HOPS: &str = "the registry redirects too many times";
const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
