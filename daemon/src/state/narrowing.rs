//! The part of a sandbox's policy and secrets that its user chooses.

use outgate_api::actor::Actor;
use outgate_api::control::{self, Layer};
use outgate_api::narrowing::NewNarrowing;
use outgate_policy::Policy;

use super::State;
use crate::error::Refusal;
use crate::policies::Compiled;

impl State {
    /// The other layers and secrets stay as they now are, so that this undoes nothing of an operator's.
    pub(crate) fn narrow(
        &mut self,
        name: &str,
        new: NewNarrowing,
        actor: &Actor,
    ) -> Result<control::Sandbox, Refusal> {
        if !new.has_only_header_secrets() {
            return Err(Refusal::invalid("secrets", "each needs a `header` and a `value`"));
        }
        let NewNarrowing { narrow, secrets } = new;
        let sandbox = self.desired.sandbox(name)?;
        let (mut attachment, mut before) =
            (sandbox.state.attachment.clone(), sandbox.keyring.config());
        attachment.policy.retain(|layer| !matches!(layer, Layer::Narrow(_)));
        attachment.policy.extend(narrow.map(Layer::Narrow));
        let base = self.load(&attachment.policy, actor)?;
        self.check_narrowing(&attachment.policy, &base)?;

        attachment.secrets.retain(|secret| secret.header.is_none());
        attachment.secrets.extend(secrets);
        // The saved secrets have no values, so those that were given come from the keyring.
        let checked = self.parts.vault.open(&attachment.secrets, 0)?;
        before.retain(|secret| secret.header.is_none());
        let keyring = self.parts.vault.reopen(&attachment.secrets, before);
        checked.prepare_to_save(&mut attachment.secrets);
        self.update(name, attachment, actor)?;
        self.set_secrets(name, keyring, actor)?;
        Ok(self.desired.sandbox(name)?.describe(None))
    }

    /// Refuses an entry of a `narrow` layer that could have no effect, since whoever wrote it expects
    /// to reach it. `base` is what `layers` add up to.
    pub(super) fn check_narrowing(&self, layers: &[Layer], base: &Compiled) -> Result<(), Refusal> {
        let narrowings =
            layers.iter().zip(&base.sources).filter(|it| matches!(it.0, Layer::Narrow(_)));
        let unreachable = narrowings.into_iter().find_map(|(_, source)| {
            let layer = Policy::compile(std::slice::from_ref(source)).ok()?;
            self.desired.judge(&base.policy).unreachable_only_entry(&layer)
        });
        unreachable.map_or(Ok(()), |entry| {
            Err(Refusal::invalid("policy", format!("the operator does not allow {entry}")))
        })
    }
}
