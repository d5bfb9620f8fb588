//! One entry of `git`, and the four requests of git's smart HTTP protocol.

use serde::{Deserialize, Serialize};

use super::Glob;
use crate::errors::Flaw;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GitEntry {
    /// Without `.git`, or a slash at either end.
    pub(crate) repo: Glob,
    /// Sorted. Empty if the repository may only be fetched.
    pub(crate) push: Vec<Glob>,
}

/// What a git client asks of a repository.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GitService {
    /// Its refs, or its objects.
    Fetch,
    /// Its refs, ahead of a push.
    Prepare,
    Push,
}

impl GitEntry {
    pub(crate) fn repo(text: &str) -> Result<Glob, Flaw> {
        let repo = text.trim_matches('/');
        let repo = repo.strip_suffix(".git").unwrap_or(repo);
        if repo.is_empty()
            || repo.ends_with('/')
            || repo.ends_with(".git")
            || repo.contains([':', '%'])
        {
            return Err(Flaw::new(format!("`{text}` is not the path of a repository"))
                .help("write what follows the host in its URL, such as acme/app"));
        }
        repo.to_owned().try_into()
    }

    pub(crate) fn reference(text: &str) -> Result<Glob, Flaw> {
        if !text.starts_with("refs/") {
            return Err(Flaw::new(format!("`{text}` is not the full name of a ref"))
                .help(format!("write refs/heads/{text} for a branch, or refs/tags/{text}")));
        }
        text.to_owned().try_into()
    }

    pub(crate) fn offers(&self, repo: &[u8], service: GitService) -> bool {
        (service == GitService::Fetch || !self.push.is_empty()) && self.repo.matches(repo)
    }

    pub(super) fn spelling(&self) -> String {
        let refs: Vec<_> = self.push.iter().map(|glob| format!("\"{glob}\"")).collect();
        match &refs[..] {
            [] => format!("{{repo: \"{}\"}}", self.repo),
            refs => format!("{{repo: \"{}\", push: [{}]}}", self.repo, refs.join(", ")),
        }
    }
}

impl GitService {
    /// The repository and the service, if the request is exactly as git sends it.
    pub(crate) fn of<'p>(
        method: &str,
        path: &'p [u8],
        query: Option<&str>,
    ) -> Option<(&'p [u8], Self)> {
        let (end, service) = match (method, query) {
            ("GET", Some("service=git-upload-pack")) => ("/info/refs", Self::Fetch),
            ("GET", Some("service=git-receive-pack")) => ("/info/refs", Self::Prepare),
            ("POST", None) if path.ends_with(RECEIVE.as_bytes()) => (RECEIVE, Self::Push),
            ("POST", None) => ("/git-upload-pack", Self::Fetch),
            _ => return None,
        };
        let repo = path.strip_suffix(end.as_bytes())?.strip_prefix(b"/")?;
        Some((repo.strip_suffix(b".git").unwrap_or(repo), service))
    }
}

/// Whether a lenient server could take the request for a push.
pub fn is_push(method: &str, path: &[u8]) -> bool {
    let last = path.rsplit(|&byte| byte == b'/').find(|segment| !segment.is_empty());
    method.eq_ignore_ascii_case("POST")
        && last.is_some_and(|last| last.eq_ignore_ascii_case(&RECEIVE.as_bytes()[1..]))
}

const RECEIVE: &str = "/git-receive-pack";
