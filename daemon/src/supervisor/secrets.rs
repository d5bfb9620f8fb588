//! Keeping the worker told of each sandbox's secrets.

use outgate_api::record::Action;

use super::Supervisor;
use crate::secrets::Keyring;

impl Supervisor {
    /// Gives an attached sandbox these secrets in place of those that it has.
    pub(super) async fn set_secrets(&mut self, name: &str, mut keyring: Keyring, uid: u32) {
        let Some(sandbox) = self.sandboxes.get_mut(name) else { return };
        if keyring.succeed(&sandbox.keyring) {
            let detail = keyring.summary();
            sandbox.keyring = keyring;
            self.apply(name, Action::Update, Some(uid), Some(detail)).await;
        }
    }

    /// Passes on the values that have changed or run out.
    pub(super) async fn refresh_secrets(&mut self) {
        let sandboxes = self.sandboxes.iter_mut();
        let changed = sandboxes.filter_map(|(name, it)| it.keyring.refresh().then(|| name.clone()));
        for name in changed.collect::<Vec<_>>() {
            self.brief(&name).await;
        }
    }
}
