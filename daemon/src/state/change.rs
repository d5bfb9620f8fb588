//! Changes to an attached sandbox: its policy, its grants and its secrets.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use outgate_api::control::{self, Attachment, Grant, Layer, NewGrant};
use outgate_api::record::Action;
use outgate_policy::{Source, one_line_rule};
use tracing::error;

use super::State;
use crate::error::Refusal;
use crate::policies::{self, Compiled};
use crate::sandbox::{AttachedSandbox, SandboxState};
use crate::secrets::Keyring;

impl State {
    pub(crate) fn set_policy(
        &mut self,
        name: &str,
        policy: Vec<Layer>,
        uid: u32,
    ) -> Result<control::Sandbox, Refusal> {
        let attachment =
            Attachment { policy, ..self.desired.sandbox(name)?.state.attachment.clone() };
        self.update(name, attachment, uid)?;
        Ok(self.desired.sandbox(name)?.describe(None))
    }

    pub(crate) fn grant(
        &mut self,
        name: &str,
        grant: &NewGrant,
        uid: u32,
    ) -> Result<control::Sandbox, Refusal> {
        let mut sandbox = self.desired.sandbox(name)?.clone();
        let rule = one_line_rule(&grant.rule).map_err(|errors| Refusal::invalid("rule", errors))?;
        let duration = SignedDuration::try_from_secs_f64(grant.seconds)
            .ok()
            .filter(SignedDuration::is_positive);
        let expires = duration.and_then(|duration| Timestamp::now().checked_add(duration).ok());
        let expires =
            expires.ok_or(Refusal::invalid("seconds", "it must be a positive duration"))?;
        sandbox.state.grants.retain(|grant| grant.rule != rule);
        if sandbox.state.grants.len() >= MAX_GRANTS {
            return Err(Refusal::invalid(
                "rule",
                format!("a sandbox can have at most {MAX_GRANTS} grants"),
            ));
        }
        let detail = format!("{rule} until {expires:.0}");
        let grant = Grant { rule, expires };
        let preset = self.parts.loader.preset_grant(&grant);
        let source = preset.clone().unwrap_or_else(|| Source::grant(&grant.rule, expires));
        sandbox.state.preset_grants.extend(preset.map(|it| (grant.rule.clone(), it)));
        sandbox.state.grants.push(grant);
        let sandbox = self.recompile(sandbox)?;
        self.apply(sandbox.clone(), Action::Grant, Some(uid), Some(detail));

        let mut warnings = self.desired.judge(&sandbox.effective.policy).overrides(&source);
        if sandbox.is_quarantined {
            let cure = format!("`outgate release {name}` ends that");
            warnings.insert(0, format!("{name} is in quarantine, so nothing passes; {cure}"));
        }
        Ok(control::Sandbox { warnings, ..sandbox.describe(None) })
    }

    /// Withdraws one grant, or all.
    pub(crate) fn revoke(
        &mut self,
        name: &str,
        rule: Option<&str>,
        uid: u32,
    ) -> Result<control::Sandbox, Refusal> {
        let mut sandbox = self.desired.sandbox(name)?.clone();
        let rule = rule
            .map(one_line_rule)
            .transpose()
            .map_err(|errors| Refusal::invalid("rule", errors))?;
        let is_meant = |grant: &Grant| rule.as_ref().is_none_or(|rule| *rule == grant.rule);
        if let Some(gone) = remove_grants(&mut sandbox.state, is_meant) {
            let sandbox = self.recompile(sandbox)?;
            self.apply(sandbox, Action::Revoke, Some(uid), Some(gone));
        }
        Ok(self.desired.sandbox(name)?.describe(None))
    }

    /// Reads the layers of a request.
    pub(crate) fn load(&mut self, layers: &[Layer], uid: u32) -> Result<Arc<Compiled>, Refusal> {
        // Errors quote the file, which we read as root.
        if uid != 0 && layers.iter().any(|layer| matches!(layer, Layer::File(_))) {
            let why = "only root may name a file; send its text, or a name";
            return Err(Refusal::Forbidden("policy", why.into()));
        }
        self.parts.loader.load(layers).map_err(|errors| Refusal::invalid("policy", errors))
    }

    /// Updates the policy, labels and passthrough addresses. Asking for what is there changes nothing.
    pub(super) fn update(
        &mut self,
        name: &str,
        attachment: Attachment,
        uid: u32,
    ) -> Result<(), Refusal> {
        let base = self.load(&attachment.policy, uid)?;
        let mut sandbox = self.desired.sandbox(name)?.clone();
        if sandbox.state.attachment == attachment && Arc::ptr_eq(&sandbox.base, &base) {
            return Ok(());
        }
        if !attachment.addresses.is_empty() {
            sandbox.state.addresses.clone_from(&attachment.addresses);
        }
        let detail = Vec::from_iter(attachment.policy.iter().map(policies::describe)).join(", ");
        sandbox.state.attachment = attachment;
        let sandbox = self.recompile(AttachedSandbox { base, policy_error: None, ..sandbox })?;
        self.apply(sandbox, Action::Update, Some(uid), Some(detail));
        // Its labels may have changed.
        self.apply_quarantines(Some(uid));
        Ok(())
    }

    /// Gives a sandbox these secrets in place of those that it has.
    pub(super) fn set_secrets(
        &mut self,
        name: &str,
        mut keyring: Keyring,
        uid: u32,
    ) -> Result<(), Refusal> {
        let mut sandbox = self.desired.sandbox(name)?.clone();
        if keyring.succeed(&sandbox.keyring) {
            sandbox.state.replaced_secrets.extend(keyring.given_since(&sandbox.keyring));
            let detail = keyring.summary();
            self.apply(
                AttachedSandbox { keyring, ..sandbox },
                Action::Update,
                Some(uid),
                Some(detail),
            );
        }
        Ok(())
    }

    /// Passes on the secrets whose values have changed or run out.
    pub(super) fn refresh_secrets(&mut self) {
        for mut sandbox in self.select(|it| !it.keyring.is_empty() && it.keyring.clone().refresh())
        {
            sandbox.keyring.refresh();
            sandbox.revision += 1;
            self.put(sandbox);
        }
    }

    /// Has open connections judged again wherever a rule or a grant has run out. New connections need
    /// no help, because the judge looks at the time itself.
    pub(super) fn expire(&mut self) {
        let now = Timestamp::now();
        self.expire_ceiling(now);
        for old in self.select(|sandbox| sandbox.expiry.is_some_and(|expiry| expiry <= now)) {
            let mut sandbox = old.clone();
            let gone = remove_grants(&mut sandbox.state, |grant| grant.expires <= now);
            match self.recompile(sandbox) {
                Ok(sandbox) => self.apply(
                    sandbox,
                    Action::Expire,
                    None,
                    gone.or(Some("a rule of the policy".into())),
                ),
                Err(refusal) => {
                    error!(sandbox = old.state.name, %refusal, "cannot drop expired grants; they no longer apply");
                    self.put(AttachedSandbox { expiry: None, revision: old.revision + 1, ..old });
                }
            }
        }
    }

    /// Brings the effective policy of a changed copy up to date. The copy has yet to be applied.
    pub(super) fn recompile(
        &mut self,
        sandbox: AttachedSandbox,
    ) -> Result<AttachedSandbox, Refusal> {
        let effective = self.prepare(&sandbox.state, &sandbox.base)?;
        Ok(AttachedSandbox {
            expiry: next_expiry(&sandbox.state, &effective),
            effective,
            ..sandbox
        })
    }

    /// The policy that `base` and the grants add up to, if the kernel can hold its share of it. It is
    /// archived here, before any record can name it.
    pub(super) fn prepare(
        &mut self,
        state: &SandboxState,
        base: &Arc<Compiled>,
    ) -> Result<Arc<Compiled>, Refusal> {
        let effective = self.parts.loader.with_grants(base, &state.grants, &state.preset_grants);
        let effective = effective.map_err(|errors| Refusal::invalid("rule", errors))?;
        self.settings(state, &effective.policy).check()?;
        self.archive.keep(&effective.policy);
        Ok(effective)
    }
}

/// When a rule or a grant next runs out. A grant that is past its end counts, so that it is dropped.
pub(super) fn next_expiry(state: &SandboxState, effective: &Compiled) -> Option<Timestamp> {
    let grants = state.grants.iter().map(|grant| grant.expires);
    grants.chain(effective.policy.next_expiry(Timestamp::now())).min()
}

/// Returns the rules of the grants that were removed, if any were.
fn remove_grants(state: &mut SandboxState, is_meant: impl Fn(&Grant) -> bool) -> Option<String> {
    let rules = Vec::from_iter(state.grants.extract_if(.., |it| is_meant(it)).map(|it| it.rule));
    state.preset_grants.retain(|rule, _| !rules.contains(rule));
    (!rules.is_empty()).then(|| rules.join(", "))
}

const MAX_GRANTS: usize = 256;
