//! The `approvals.webhook` section of the config.

use std::net::{IpAddr, SocketAddr};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use axum::http::Uri;
use serde::{Deserialize, Serialize};

/// The section as it is written.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    url: String,
    #[serde(alias = "secret-file")]
    secret_file: PathBuf,
    ca: Option<PathBuf>,
    listen: Option<SocketAddr>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    #[serde(alias = "answer-url")]
    answer_url: Option<String>,
    #[serde(default, alias = "allow-plain-http")]
    allow_plain_http: bool,
}

/// The system that is told of each question.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    /// It may hold a token, and so is never logged.
    pub url: String,
    /// Holds the secrets that sign messages in both directions.
    pub secret_file: PathBuf,
    /// Holds the authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
}

/// Where that system's answers are taken.
#[derive(Clone, Debug, PartialEq)]
pub struct AnswerListener {
    /// What the daemon binds.
    pub address: SocketAddr,
    /// The same as the receiver reaches it.
    pub url: String,
    /// The files of our certificate and its key, if we speak TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
}

impl Section {
    pub(super) fn relative_to(&mut self, folder: &Path) {
        let optional = [&mut self.ca, &mut self.cert, &mut self.key].into_iter().flatten();
        optional.chain([&mut self.secret_file]).for_each(|path| *path = folder.join(&path));
    }

    pub(super) fn resolve(self) -> anyhow::Result<(Webhook, Option<AnswerListener>)> {
        let listener = self.listener()?;
        self.check_url("url", &self.url)?;
        let (secret_file, ca) = (path::absolute(self.secret_file)?, self.ca.map(path::absolute));
        Ok((Webhook { url: self.url, secret_file, ca: ca.transpose()? }, listener))
    }

    fn listener(&self) -> anyhow::Result<Option<AnswerListener>> {
        let tls = match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => Some((path::absolute(cert)?, path::absolute(key)?)),
            (None, None) => None,
            _ => bail!("`cert` and `key` go together"),
        };
        let Some(address) = self.listen else {
            ensure!(tls.is_none(), "`cert` and `key` need `listen`");
            ensure!(self.answer_url.is_none(), "`answer_url` needs `listen`");
            return Ok(None);
        };
        ensure!(address.port() != 0, "`listen` needs a port other than 0");
        ensure!(
            tls.is_some() || address.ip().is_loopback() || self.allow_plain_http,
            "`listen` is not on loopback; give `cert` and `key`, or set `allow_plain_http: true`"
        );
        let url = match &self.answer_url {
            Some(url) => self.check_url("answer_url", url).map(|()| url.clone())?,
            None if address.ip().is_unspecified() => {
                bail!(
                    "`listen` is on every address; say in `answer_url` how the receiver reaches it"
                )
            }
            None => {
                let scheme = if tls.is_some() { "https" } else { "http" };
                format!("{scheme}://{address}{}", AnswerListener::PATH)
            }
        };
        Ok(Some(AnswerListener { address, url, tls }))
    }

    fn check_url(&self, key: &str, url: &str) -> anyhow::Result<()> {
        let uri = url.parse::<Uri>().ok().filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
        });
        let uri = uri.with_context(|| format!("`{key}` is not a URL of https:// or http://"))?;
        ensure!(
            uri.scheme_str() == Some("https") || is_loopback(&uri) || self.allow_plain_http,
            "`{key}` is plain HTTP, and not to loopback; use https://, or set `allow_plain_http: true`"
        );
        Ok(())
    }
}

impl Webhook {
    /// Whether the receiver is reached over TLS, and whether it is on this machine.
    pub(crate) fn transport(&self) -> (bool, bool) {
        let uri = self.url.parse::<Uri>().unwrap_or_default();
        (uri.scheme_str() == Some("https"), is_loopback(&uri))
    }
}

impl AnswerListener {
    /// The only path that is served.
    pub(crate) const PATH: &str = "/answers";
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
