//! The tokens and cookies that a sandbox was given by its secrets' hosts, and so may send back.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use outgate_api::secret::{AwsRole, SecretConfig};
use outgate_policy::Hostname;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// What one sandbox has been issued. Each list evicts the item that was used longest ago.
#[derive(Default)]
pub(crate) struct IssuedTokens {
    lists: Mutex<Lists>,
    on_issue: Option<Observer>,
}

type Observer = Box<dyn Fn(&IssuedToken) + Send + Sync>;

/// One item of those lists.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum IssuedToken {
    Known(TokenKind, [u8; 32]),
    Masked(Arc<MaskedToken>),
}

#[derive(Default)]
struct Lists {
    /// There is a list of digests for each [`TokenKind`], so that cookies cannot evict a token.
    known: [VecDeque<[u8; 32]>; 3],
    masked: VecDeque<Arc<MaskedToken>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum TokenKind {
    Token,
    /// A cookie, as `name=value`.
    Cookie,
    /// The host and path to which a challenge has sent the client for a token.
    Realm,
}

/// A token that had a secret's value in it, and reached the sandbox masked.
#[derive(Serialize, Deserialize)]
pub(crate) struct MaskedToken {
    host: Hostname,
    pub(super) masked: Vec<u8>,
    pub(super) original: Vec<u8>,
}

/// The credentials that are the sandbox's own on one host. What a host issues is good on every
/// host that has a secret of the same name, as a registry and its token service do.
#[derive(Clone)]
pub(super) struct OwnCredentials {
    pub(super) host: Hostname,
    pub(super) secrets: Vec<SecretConfig>,
    /// For each of them, whether its value goes wherever a header has its placeholder.
    is_sent: Vec<bool>,
    issued: Arc<IssuedTokens>,
}

impl IssuedTokens {
    /// `on_issue` is called with each token that this worker sees issued.
    pub(crate) fn new(on_issue: impl Fn(&IssuedToken) + Send + Sync + 'static) -> Self {
        Self { lists: Mutex::default(), on_issue: Some(Box::new(on_issue)) }
    }

    pub(crate) fn insert(&self, token: IssuedToken) {
        let mut lists = crate::lock(&self.lists);
        match token {
            IssuedToken::Known(kind, digest) => {
                let list = lists.of(kind);
                list.retain(|it| *it != digest);
                list.truncate(MAX_KNOWN - 1);
                list.push_front(digest);
            }
            IssuedToken::Masked(token) => {
                lists.masked.retain(|it| it.host != token.host || it.masked != token.masked);
                lists.masked.truncate(MAX_MASKED - 1);
                lists.masked.push_front(token);
            }
        }
    }

    /// All of them, in the order in which [`Self::insert`] would rebuild the lists.
    pub(crate) fn all(&self) -> Vec<IssuedToken> {
        let mut lists = crate::lock(&self.lists);
        let mut all = Vec::from_iter(lists.masked.iter().rev().cloned().map(IssuedToken::Masked));
        for kind in [TokenKind::Token, TokenKind::Cookie, TokenKind::Realm] {
            all.extend(lists.of(kind).iter().rev().map(|&digest| IssuedToken::Known(kind, digest)));
        }
        all
    }

    fn issue(&self, token: IssuedToken) {
        self.insert(token.clone());
        self.on_issue.iter().for_each(|observe| observe(&token));
    }
}

impl OwnCredentials {
    /// Returns `None` if `host` has no secret.
    pub(super) fn of(
        host: &Hostname,
        secrets: &[SecretConfig],
        issued: &Arc<IssuedTokens>,
    ) -> Option<Self> {
        let own = secrets.iter().filter(|it| it.host.matches(host));
        let is_sent = own.clone().map(|it| is_sent(it, secrets)).collect();
        let secrets = Vec::from_iter(own.cloned());
        (!secrets.is_empty()).then(|| Self {
            host: host.clone(),
            secrets,
            is_sent,
            issued: Arc::clone(issued),
        })
    }

    pub(super) fn sent_secrets(&self) -> impl Iterator<Item = &SecretConfig> {
        self.secrets.iter().zip(&self.is_sent).filter(|(_, is_sent)| **is_sent).map(|(it, _)| it)
    }

    /// Whether `text` is a placeholder or an issued token.
    pub(super) fn has(&self, text: &[u8]) -> bool {
        self.secrets.iter().any(|secret| secret.placeholder.as_bytes() == text)
            || self.knows(TokenKind::Token, text)
    }

    pub(super) fn knows(&self, kind: TokenKind, text: &[u8]) -> bool {
        self.digests(text).any(|digest| {
            let mut lists = self.lists();
            let list = lists.of(kind);
            let found = list.iter().position(|it| *it == digest).and_then(|at| list.remove(at));
            found.map(|digest| list.push_front(digest)).is_some()
        })
    }

    pub(super) fn learn(&self, kind: TokenKind, text: &[u8]) {
        self.digests(text).for_each(|digest| self.issued.issue(IssuedToken::Known(kind, digest)));
    }

    /// Remembers to send `original` to this host wherever the sandbox puts `masked`.
    pub(super) fn learn_masked(&self, masked: &[u8], original: &[u8]) {
        let is_placeholder = self.secrets.iter().any(|it| it.placeholder.as_bytes() == masked);
        let fits = [masked, original].iter().all(|it| MASKED_BYTES.contains(&it.len()));
        // It would be a way to have a value sent that otherwise is not.
        let may_restore = self.is_sent.iter().all(|&is_sent| is_sent);
        if masked != original && fits && !is_placeholder && may_restore {
            let (host, masked, original) = (self.host.clone(), masked.into(), original.into());
            self.issued.issue(IssuedToken::Masked(Arc::new(MaskedToken {
                host,
                masked,
                original,
            })));
        }
    }

    /// Returns no tokens while a secret has no value, since they may hold the withdrawn one.
    pub(super) fn masked_tokens(&self) -> Vec<Arc<MaskedToken>> {
        let are_good = self.secrets.iter().all(|secret| secret.value.is_some());
        self.lists().masked.iter().filter(|it| are_good && it.host == self.host).cloned().collect()
    }

    fn digests(&self, text: &[u8]) -> impl Iterator<Item = [u8; 32]> {
        // A secret's name holds no space.
        self.secrets.iter().map(move |secret| {
            let name = Sha256::new().chain_update(secret.name.as_bytes()).chain_update(" ");
            name.chain_update(text).finalize().into()
        })
    }

    fn lists(&self) -> MutexGuard<'_, Lists> {
        crate::lock(&self.issued.lists)
    }
}

/// A signing key is never sent, and what has a wildcard is sent only with a signature.
pub(super) fn is_sent(secret: &SecretConfig, all: &[SecretConfig]) -> bool {
    secret.host.exact().is_some() && secret.aws_role(all) != Some(AwsRole::Key)
}

impl Lists {
    fn of(&mut self, kind: TokenKind) -> &mut VecDeque<[u8; 32]> {
        let [tokens, cookies, realms] = &mut self.known;
        match kind {
            TokenKind::Token => tokens,
            TokenKind::Cookie => cookies,
            TokenKind::Realm => realms,
        }
    }
}

/// The limit for each kind. A registry client holds a token for each repository that it works on.
const MAX_KNOWN: usize = 1024;
/// Masked tokens are stored whole, and are looked for in every request to their host.
const MAX_MASKED: usize = 32;
/// A shorter token could occur in a request by chance.
const MASKED_BYTES: std::ops::RangeInclusive<usize> = 8..=outgate_api::secret::Value::MAX_BYTES;
