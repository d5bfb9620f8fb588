//! The URLs that git contacts, after its rewrites.

/// The `insteadOf` and `pushInsteadOf` settings, each as a prefix and its replacement.
#[derive(Default)]
pub(super) struct Rewrites {
    pub(super) fetch: Vec<(String, String)>,
    pub(super) push: Vec<(String, String)>,
}

impl Rewrites {
    /// The URL that git fetches from when it is given `url`.
    pub(super) fn fetch(&self, url: &str) -> String {
        as_url(rewrite(&self.fetch, url).as_deref().unwrap_or(url))
    }
}

/// The longest prefix wins.
pub(super) fn rewrite(rewrites: &[(String, String)], url: &str) -> Option<String> {
    let matching = rewrites.iter().filter(|(prefix, _)| url.starts_with(prefix));
    let (prefix, base) = matching.max_by_key(|(prefix, _)| prefix.len())?;
    Some(format!("{base}{}", url.strip_prefix(prefix)?))
}

/// Spells `user@host:path` as a URL. To git it is a local path if a slash precedes the colon.
pub(super) fn as_url(text: &str) -> String {
    let head = text.split('/').next().unwrap_or_default();
    if text.contains("://") || !head.contains(':') {
        return text.to_owned();
    }
    let place = head.rsplit('@').next().unwrap_or_default();
    match place.find(']').map(|end| end + 1).or_else(|| place.find(':')) {
        Some(end) => format!("ssh://{}", &place[..end]),
        None => String::new(),
    }
}
