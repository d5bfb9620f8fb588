//! The pulling half of the OCI distribution protocol.

use std::io::Read;

use http_auth::ChallengeRef;
use serde_json::Value;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body, ResponseExt};

use super::Pull;
use super::credentials::{self, Credentials};
use super::digest::Digest;
use super::error::{During, Error, Result, invalid};
use super::manifest::{Document, Manifest, Source, parse, slurp};
use super::reference::{Remote, Version, is_loopback};
use super::transport::{self, is_untrusted};

/// One repository of a registry.
pub(super) struct Registry {
    remote: Remote,
    agent: Agent,
    plain: bool,
    /// Whether to try HTTP if HTTPS fails. Only the first request to loopback may.
    may_fall_back: bool,
    authorization: Option<String>,
}

impl Registry {
    pub(super) fn new(remote: &Remote, how: &Pull) -> Result<Self> {
        Ok(Self {
            remote: remote.clone(),
            agent: transport::agent(&remote.registry, &how.authorities)?,
            plain: how.plain_http,
            may_fall_back: !how.plain_http && is_loopback(&remote.registry),
            authorization: None,
        })
    }

    /// What the reference stands for at this moment.
    pub(super) fn resolve(&mut self) -> Result<Manifest> {
        let (version, pinned) = match &self.remote.version {
            Version::Tag(tag) => (tag.clone(), None),
            Version::Digest(digest) => (digest.to_string(), Some(digest.clone())),
        };
        let response = self.get(&format!("manifests/{version}"))?;
        let stated = header(&response, "docker-content-digest").next();
        let stated = stated.and_then(|it| it.to_owned().try_into().ok());
        let text = slurp(response.into_body().into_reader(), "the manifest")?;
        if let Some(digest) = pinned.or(stated) {
            digest.check(&Digest::of(&text), "the manifest")?;
        }
        parse::<Document>(&text, "manifest")?.resolve(self)
    }

    fn get(&mut self, path: &str) -> Result<Response<Body>> {
        let mut response = self.send(path)?;
        // Any request may be the one that finds the token expired. But only the registry itself may
        // say where credentials go, and not a host that it redirects to.
        if response.status() == StatusCode::UNAUTHORIZED && *response.get_uri() == *self.url(path) {
            self.authorization = Some(self.authorize(&response)?);
            response = self.send(path)?;
        }
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(response)) }
    }

    fn send(&mut self, path: &str) -> Result<Response<Body>> {
        let mut request = self.agent.get(self.url(path)).header("accept", ACCEPT);
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let may_fall_back = std::mem::take(&mut self.may_fall_back);
        match request.config().https_only(!self.plain).build().call() {
            Err(error) if may_fall_back && !is_untrusted(&error) => {
                self.plain = true;
                self.send(path)
            }
            outcome => outcome.map_err(|error| unreachable(self.remote.endpoint(), &error)),
        }
    }

    fn url(&self, path: &str) -> String {
        let scheme = if self.plain { "http" } else { "https" };
        format!("{scheme}://{}/v2/{}/{path}", self.remote.endpoint(), self.remote.repository)
    }

    /// The `Authorization` header that meets the registry's challenge.
    fn authorize(&self, response: &Response<Body>) -> Result<String> {
        let challenges = header(response, "www-authenticate").map(http_auth::parse_challenges);
        let challenges: Vec<_> = challenges.flatten().flatten().collect();
        let offer = |scheme| challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        match (offer("bearer"), offer("basic"), credentials::find(&self.remote)?) {
            (Some(challenge), _, credentials) => self.token(challenge, credentials),
            (None, Some(_), Some(Credentials::Basic(header))) => Ok(header),
            _ => Err(invalid(format_args!("the registry wants a login; {}", self.how_to_log_in()))),
        }
    }

    fn token(&self, challenge: &ChallengeRef, credentials: Option<Credentials>) -> Result<String> {
        let parameter = |name| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").unwrap_or_default();
        let realm: Uri = realm.parse().during("understand where the registry's tokens are")?;
        let host = realm.host().unwrap_or_default();
        // That a registry on loopback is plain is no reason to send a password over the network so.
        let plain = self.plain && (is_loopback(host) || !is_loopback(&self.remote.registry));
        let mut fields = vec![("scope", format!("repository:{}:pull", self.remote.repository))];
        fields.extend(parameter("service").map(|service| ("service", service)));

        let response = if let Some(Credentials::Identity(token)) = credentials {
            let grant = [("grant_type", "refresh_token"), ("client_id", "outgate")];
            fields.extend(grant.map(|(name, value)| (name, value.to_owned())));
            fields.push(("refresh_token", token));
            let config = self.agent.post(&realm).config().https_only(!plain).max_redirects(0);
            config.build().send_form(fields)
        } else {
            let mut request = self.agent.get(&realm).query_pairs(fields);
            if let Some(Credentials::Basic(header)) = credentials {
                request = request.header("authorization", header);
            }
            request.config().https_only(!plain).build().call()
        };
        let response = response.map_err(|error| unreachable(host, &error))?;
        if !response.status().is_success() {
            return Err(self.refusal(response));
        }
        let answer: Value =
            parse(&slurp(response.into_body().into_reader(), "the token")?, "token")?;
        let token = |key| answer.get(key)?.as_str().filter(|token| !token.is_empty());
        let token = token("token").or(token("access_token"));
        token.map(|token| format!("Bearer {token}")).ok_or(invalid("the registry gave no token"))
    }

    fn refusal(&self, response: Response<Body>) -> Error {
        let status = response.status();
        let advice = match status.as_u16() {
            401 | 403 => format!("check the name, and {}", self.how_to_log_in()),
            404 => "check the name and the tag, or push the image".to_owned(),
            429 => format!("wait, or for a higher limit {}", self.how_to_log_in()),
            _ => "try again later".to_owned(),
        };
        let body = slurp(response.into_body().into_reader(), "the error").unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let said = body.pointer("/errors/0/message").and_then(Value::as_str);
        let said = said.map(|said| format!(" ({said:.200})")).unwrap_or_default();
        invalid(format_args!("the registry answered {status}{said}; {advice}"))
    }

    fn how_to_log_in(&self) -> String {
        format!("run `docker login {}` as yourself", self.remote.registry)
    }
}

impl Source for Registry {
    fn manifest(&mut self, digest: &Digest) -> Result<Box<dyn Read>> {
        Ok(Box::new(self.get(&format!("manifests/{digest}"))?.into_body().into_reader()))
    }

    fn blob(&mut self, digest: &Digest) -> Result<Box<dyn Read>> {
        Ok(Box::new(self.get(&format!("blobs/{digest}"))?.into_body().into_reader()))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    response.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

fn unreachable(host: &str, error: &ureq::Error) -> Error {
    let advice = if is_untrusted(error) {
        "--registry-ca FILE trusts a private authority"
    } else {
        "check the name and the network; a registry without TLS needs --plain-http"
    };
    invalid(format_args!("cannot reach {host}: {error}; {advice}"))
}

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
