//! The options of the upstream proxy. Its URL may hold a password, so no error quotes it.

use anyhow::{Context, ensure};
use outgate_api::chain::UpstreamProxy;

use super::settings::Settings;
use super::values::ProxyBy;

pub(super) fn upstream_proxy(all: &Settings) -> anyhow::Result<Option<UpstreamProxy>> {
    let has_file = all.upstream_proxy_credentials.is_some();
    let Some(url) = &all.upstream_proxy else {
        ensure!(
            !has_file && all.upstream_proxy_by.is_none() && all.upstream_proxy_bypass.is_empty(),
            "an --upstream-proxy-* option is given, but --upstream-proxy is not"
        );
        return Ok(None);
    };
    let proxy: UpstreamProxy = url.parse().context("cannot use the URL of --upstream-proxy")?;
    ensure!(
        !has_file || proxy.credentials.is_none(),
        "the upstream proxy has credentials both in its URL and in a file; give one of them"
    );
    Ok(Some(UpstreamProxy {
        by_name: all.upstream_proxy_by == Some(ProxyBy::Name),
        bypass: all.upstream_proxy_bypass.clone(),
        ..proxy
    }))
}

/// A config file with whatever may be a URL's credentials crossed out, for errors to quote.
pub(super) fn without_credentials(file: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    for line in file.split_mut(|&byte| byte == b'\n') {
        let start = line.windows(3).position(|three| three == b"://");
        let end = line.iter().rposition(|&byte| byte == b'@');
        if let Some(secret) = start.zip(end).and_then(|(start, end)| line.get_mut(start + 3..end)) {
            secret.fill(b'x');
        }
    }
    file
}
