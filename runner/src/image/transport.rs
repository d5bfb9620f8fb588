//! Single HTTP requests for one pull: whom they trust, which proxy they take, and how long they wait.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_api::chain::UpstreamProxy;
use outgate_api::https;
use outgate_api::tls::Verifier;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::{Agent, Proxy, ProxyProtocol};
use url::{Position, Url};

use super::error::{During, Result, invalid};
use super::options::Pull;
use super::reference::is_loopback;

/// A client for each host that a pull leads to. None of them follows redirects.
pub(super) struct HttpClients {
    /// The system's authorities, the given ones, and those that Docker trusts for the registry.
    roots: Vec<CertificateDer<'static>>,
    proxy: Option<UpstreamProxy>,
    agents: HashMap<String, Agent>,
}

impl HttpClients {
    pub(super) fn new(registry: &str, how: &Pull) -> Result<Self> {
        let mut roots = rustls_native_certs::load_native_certs().certs;
        roots.extend(read_authorities(dockers_files(registry).chain(how.authorities.clone()))?);
        Ok(Self { roots, proxy: how.proxy.clone(), agents: HashMap::new() })
    }

    pub(super) fn agent(&mut self, url: &Url) -> Result<Agent> {
        let host = authority(url);
        if let Some(agent) = self.agents.get(host) {
            return Ok(agent.clone());
        }
        let roots = self.roots.iter().cloned().chain(read_authorities(dockers_files(host))?);
        let tls = Arc::new(Verifier::new(roots)).client().with_no_client_auth();
        let config = Agent::config_builder()
            .proxy(self.proxy_for(url)?)
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("outgate/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        let agent = https::agent(config.build(), Some(tls.into()));
        self.agents.insert(host.to_owned(), agent.clone());
        Ok(agent)
    }

    /// The proxy that requests to `url` have taken, without its credentials.
    pub(super) fn proxy_of(&self, url: &Url) -> Option<String> {
        let proxy = self.agents.get(authority(url))?.config().proxy()?;
        let is_used = !proxy.is_no_proxy(&url.as_str().parse().ok()?);
        is_used.then(|| format!("{}:{}", proxy.host(), proxy.port()))
    }

    fn proxy_for(&self, url: &Url) -> Result<Option<Proxy>> {
        match &self.proxy {
            _ if is_loopback(authority(url)) => Ok(None),
            Some(proxy) if is_bypassed(proxy, url) => Ok(None),
            Some(proxy) => for_ureq(proxy).map(Some).during("use the upstream proxy"),
            None => Ok(Proxy::try_from_env()),
        }
    }
}

/// The host, and the port unless it is the scheme's own.
pub(super) fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// A name that only the proxy can resolve goes to the proxy.
fn is_bypassed(proxy: &UpstreamProxy, url: &Url) -> bool {
    !proxy.bypass.is_empty()
        && url.socket_addrs(|| None).is_ok_and(|all| {
            all.iter().all(|it| proxy.bypass.iter().any(|range| range.contains(&it.ip())))
        })
}

fn for_ureq(proxy: &UpstreamProxy) -> std::result::Result<Proxy, ureq::Error> {
    let anonymous = Proxy::new(&proxy.to_string())?;
    let Some(credentials) = &proxy.credentials else { return Ok(anonymous) };
    let pair = STANDARD.decode(credentials.expose().trim_start_matches("Basic "));
    let pair = pair.ok().and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
    let (user, password) = pair.split_once(':').ok_or(ureq::Error::InvalidProxyUrl)?;
    let builder = Proxy::builder(ProxyProtocol::Http).host(anonymous.host()).port(proxy.port);
    builder.username(user).password(password).build()
}

fn dockers_files(host: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(Path::new(DOCKER_CERTS).join(host)).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("crt".as_ref()))
}

fn read_authorities(files: impl Iterator<Item = PathBuf>) -> Result<Vec<CertificateDer<'static>>> {
    let mut roots = Vec::new();
    for path in files {
        let step = format_args!("read the authority {}", path.display());
        let before = roots.len();
        for certificate in CertificateDer::pem_slice_iter(&fs::read(&path).during(step)?) {
            roots.push(certificate.map_err(|_| "its PEM is malformed").during(step)?);
        }
        if roots.len() == before {
            return Err(invalid(format_args!("{} holds no PEM certificate", path.display())));
        }
    }
    Ok(roots)
}

const DOCKER_CERTS: &str = "/etc/docker/certs.d";
/// The longest silence. A whole layer may take any time.
const PATIENCE: Duration = Duration::from_secs(60);
