//! What is known of particular hosts. No such list is complete: a host that is missing is not safe.
//!
//! A leading dot takes in every name below, as in a policy.

/// Hosts where code that brings its own token can store data.
pub(super) const UPLOADS: &[&str] = &[
    "api.anthropic.com",
    "api.github.com",
    "api.openai.com",
    "cas-server.xethub-eu.hf.co",
    "cas-server.xethub.hf.co",
    "generativelanguage.googleapis.com",
    "ghcr.io",
    "gist.github.com",
    "github.com",
    "gitlab.com",
    "huggingface.co",
    "pastebin.com",
    "quay.io",
    "registry-1.docker.io",
    "registry.gitlab.com",
    "uploads.github.com",
];

/// Hosts that serve every customer, who is chosen by the path or by a token.
pub(super) const SHARED_HOSTS: &[&str] =
    &["s3.amazonaws.com", "sentry.io", "storage.googleapis.com"];

/// Domains below which any customer can get a name.
pub(super) const SHARED_DOMAINS: &[&str] = &[
    "blob.core.windows.net",
    "r2.cloudflarestorage.com",
    "s3.amazonaws.com",
    "sentry.io",
    "storage.googleapis.com",
];

/// Public resolvers that answer over HTTPS or TLS.
pub(super) const DOH: &[&str] = &[
    ".cloudflare-dns.com",
    ".dns.mullvad.net",
    ".dns.nextdns.io",
    ".dnscry.pt",
    "8888.google",
    "dns.adguard-dns.com",
    "dns.cloudflare.com",
    "dns.google",
    "dns.google.com",
    "dns.quad9.net",
    "dns10.quad9.net",
    "dns11.quad9.net",
    "dns12.quad9.net",
    "dns64.dns.google",
    "dns9.quad9.net",
    "doh-01.spectrum.com",
    "doh-02.spectrum.com",
    "doh.360.cn",
    "doh.cleanbrowsing.org",
    "doh.cox.net",
    "doh.dns.sb",
    "doh.familyshield.opendns.com",
    "doh.opendns.com",
    "doh.xfinity.com",
    "family.adguard-dns.com",
    "freedns.controld.com",
    "max.rethinkdns.com",
    "odvr.nic.cz",
    "one.one.one.one",
    "ordns.he.net",
    "private.canadianshield.cira.ca",
    "protective.joindns4.eu",
    "public.dns.iij.jp",
    "sky.rethinkdns.com",
    "unfiltered.adguard-dns.com",
    "unfiltered.joindns4.eu",
    "wikimedia-dns.org",
];

/// Resolvers that answer at a bare address.
pub(super) const DOH_ADDRESSES: &[&str] = &[
    "1.0.0.1",
    "1.1.1.1",
    "223.5.5.5",
    "2606:4700:4700::1111",
    "77.88.8.8",
    "8.8.4.4",
    "8.8.8.8",
    "94.140.14.14",
];
