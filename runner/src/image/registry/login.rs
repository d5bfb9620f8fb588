//! Answering a registry's challenge.
//!
//! A registry may redirect to storage or to another registry. Each origin gets only the
//! authorization that answered its own challenge, made from the login that is stored for it.

use http_auth::ChallengeRef;
use serde_json::Value;
use ureq::Body;
use ureq::http::Response;
use url::Url;

use super::{MAX_HOPS, RegistryClient, TOO_MANY_HOPS, header, read_document, require_tls};
use crate::image::credentials::{self, RegistryLogin};
use crate::image::error::{During, invalid};
use crate::image::manifest::parse;
use crate::image::reference::{Remote, canonical, is_loopback};
use crate::image::retry::Retryable;
use crate::image::transport::authority;

impl RegistryClient {
    /// The `Authorization` header that meets the challenge from `url`.
    pub(super) fn authorize(&mut self, url: &Url, response: &Response<Body>) -> Retryable<String> {
        let challenges = header(response, "www-authenticate").map(http_auth::parse_challenges);
        let challenges: Vec<_> = challenges.flatten().flatten().collect();
        let offer = |scheme| challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let login = self.may_log_in(url).then(|| credentials::find(&self.remote_at(url)));
        match (offer("bearer"), offer("basic"), login.transpose()?.flatten()) {
            (Some(challenge), _, credentials) => self.token(url, challenge, credentials),
            (None, Some(_), Some(RegistryLogin::Basic(header))) => Ok(header),
            _ => {
                let advice = self.how_to_log_in(url);
                Err(invalid(format_args!("the registry wants a login; {advice}")).into())
            }
        }
    }

    fn token(
        &mut self,
        url: &Url,
        challenge: &ChallengeRef,
        credentials: Option<RegistryLogin>,
    ) -> Retryable<String> {
        let parameter = |name| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").unwrap_or_default();
        let realm: Url = realm.parse().during("understand where the registry's tokens are")?;
        // That a registry on loopback is plain is no reason to send a password over the network so.
        let stays_local = is_loopback(authority(&realm)) || !is_loopback(authority(url));
        require_tls(&realm, url.scheme() == "http" && stays_local)?;
        let scope = parameter("scope").filter(|it| !it.is_empty());
        let scope =
            scope.unwrap_or_else(|| format!("repository:{}:pull", self.remote_at(url).repository));
        let mut fields = vec![("scope", scope)];
        fields.extend(parameter("service").map(|service| ("service", service)));

        let response = self.ask_realm(realm, fields, credentials)?;
        if !response.status().is_success() {
            return Err(self.refusal(url, response));
        }
        let answer: Value = parse(&read_document(response, "the token")?, "token")?;
        let token = |key| answer.get(key)?.as_str().filter(|token| !token.is_empty());
        let token = token("token").or(token("access_token"));
        Ok(format!("Bearer {}", token.ok_or(invalid("the registry gave no token"))?))
    }

    fn ask_realm(
        &mut self,
        realm: Url,
        mut fields: Vec<(&str, String)>,
        credentials: Option<RegistryLogin>,
    ) -> Retryable<Response<Body>> {
        let basic = match credentials {
            Some(RegistryLogin::Identity(token)) => {
                let grant = [("grant_type", "refresh_token"), ("client_id", "outgate")];
                fields.extend(grant.map(|(name, value)| (name, value.to_owned())));
                fields.push(("refresh_token", token));
                let sent = self.transport.agent(&realm)?.post(realm.as_str()).send_form(fields);
                return sent.map_err(|error| self.unreachable(&realm, &error));
            }
            Some(RegistryLogin::Basic(header)) => Some(header),
            None => None,
        };
        let mut url = realm.clone();
        url.query_pairs_mut().extend_pairs(fields);
        for _ in 0..MAX_HOPS {
            let mut request = self.transport.agent(&url)?.get(url.as_str());
            if let Some(header) = basic.as_ref().filter(|_| url.origin() == realm.origin()) {
                request = request.header("authorization", header);
            }
            let response = request.call().map_err(|error| self.unreachable(&url, &error))?;
            match self.redirect(&url, &response)? {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        Err(invalid(TOO_MANY_HOPS).into())
    }

    /// Whether the login stored for the host of `url` may be used. `--plain-http` gives up the named
    /// registry's login. Without this check, a forged redirect would collect any other.
    fn may_log_in(&self, url: &Url) -> bool {
        self.is_named(url) || url.scheme() == "https" || is_loopback(authority(url))
    }

    pub(super) fn is_named(&self, url: &Url) -> bool {
        self.url(self.plain, "").is_ok_and(|own| own.origin() == url.origin())
    }

    /// The registry and the repository that `url` belongs to.
    fn remote_at(&self, url: &Url) -> Remote {
        let mut remote = self.remote.clone();
        if !self.is_named(url) {
            remote.registry = canonical(authority(url));
        }
        // The path is `/v2/REPOSITORY/KIND/VERSION`.
        if let Some(name) = url.path().strip_prefix("/v2/").and_then(|it| it.rsplitn(3, '/').nth(2))
        {
            name.clone_into(&mut remote.repository);
        }
        remote
    }

    pub(super) fn how_to_log_in(&self, url: &Url) -> String {
        let Remote { registry, repository, .. } = self.remote_at(url);
        if self.may_log_in(url) {
            format!("run `docker login {registry}` as yourself")
        } else {
            format!(
                "pull {registry}/{repository} itself: no login is used after a redirect to HTTP"
            )
        }
    }
}
