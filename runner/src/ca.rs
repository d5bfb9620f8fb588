//! The gateway's CA certificates, which may arrive while a sandbox's root is being built.

use std::sync::{Arc, OnceLock};

/// The certificates that a sandbox is to trust, in PEM.
#[derive(Clone, Debug)]
pub(crate) struct Trust(Arc<OnceLock<Option<String>>>);

/// Delivers the certificates of a [`Trust`]. Dropping it says that there are none.
pub(crate) struct TrustSender(Trust);

impl Trust {
    pub(crate) fn pending() -> (TrustSender, Self) {
        let trust = Self(Arc::default());
        (TrustSender(trust.clone()), trust)
    }

    /// Blocks until the sender is used or dropped.
    pub(crate) fn wait(&self) -> Option<&str> {
        self.0.wait().as_deref()
    }
}

impl TrustSender {
    pub(crate) fn send(self, certificates: String) {
        self.0.0.get_or_init(|| Some(certificates));
    }
}

impl Drop for TrustSender {
    fn drop(&mut self) {
        self.0.0.get_or_init(|| None);
    }
}
