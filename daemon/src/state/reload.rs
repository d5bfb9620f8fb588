//! Following the ceiling and the policy files. A file that cannot be taken changes nothing.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::actor::Actor;
use outgate_api::control::{Layer, Reloaded};
use outgate_api::record::{Action, Entry, Event};
use outgate_common::text::error_chain;
use tracing::{error, info, warn};

use super::State;
use crate::error::Refusal;
use crate::policies::ceiling::{self, Ceiling};
use crate::policies::{Compiled, Presets};
use crate::sandbox::AttachedSandbox;

/// What some layers come to now, or what is wrong with them.
type Reading = Result<Arc<Compiled>, String>;

impl State {
    /// Reads every file again, presets and the CA's too. Those that are good are taken even if others are not.
    pub(crate) fn reload(&mut self, actor: Option<&Actor>) -> Result<Reloaded, Refusal> {
        let paths = self.policy_paths();
        let reloaded = self.reload_paths(&paths, Presets::Refresh, actor);
        let reloaded = match (reloaded, self.reload_kubernetes_section(actor)) {
            (Ok(reloaded), Ok(moved)) => {
                let changed = BTreeSet::from_iter(reloaded.changed.into_iter().chain(moved));
                let deleted = std::mem::take(&mut self.deleted_policies).into_iter().collect();
                Ok(Reloaded { changed: changed.into_iter().collect(), deleted, ..reloaded })
            }
            (Ok(_), Err(error)) => Err(Refusal::Rejected(error)),
            (Err(refusal), Ok(_)) => Err(refusal),
            (Err(refusal), Err(error)) => Err(Refusal::Rejected(format!("{refusal}\n{error}"))),
        };
        let Err(error) = self.parts.authority.reload(self.config()) else {
            self.global_mut().authority_revision += 1;
            return reloaded;
        };
        error!(error = error_chain(&error), "the CA's files were not taken; the old ones stay");
        let others = reloaded.err().map(|refusal| format!("\n{refusal}")).unwrap_or_default();
        Err(Refusal::Rejected(format!(
            "the old certificates stay: {}{others}",
            error_chain(&error)
        )))
    }

    /// A restart is no request to read presets again. What is wrong is logged and recorded.
    pub(super) fn catch_up_with_policies(&mut self) {
        let _ = self.reload_paths(&self.policy_paths(), Presets::Keep, None);
    }

    /// Keeps the ceiling for a daemon that starts while its file is invalid.
    pub(super) fn save_ceiling(&self) {
        let save = |_| ceiling::save(self.config(), self.desired.global.ceiling.as_ref());
        if let Some(Err(error)) = self.parts.store.as_ref().map(save) {
            error!(%error, "cannot save the ceiling; no daemon can start while its file is invalid");
        }
    }

    pub(super) fn reload_changed_files(&mut self) {
        let changed = self.policy_files.settled(self.policy_paths());
        if !changed.is_empty() {
            // What is wrong is logged, recorded and shown by `ps`.
            let _ = self.reload_paths(&changed, Presets::Keep, None);
        }
    }

    pub(super) fn expire_ceiling(&mut self, now: Timestamp) {
        let is_due = |ceiling: &&Ceiling| ceiling.expiry.is_some_and(|expiry| expiry <= now);
        if let Some(ceiling) = self.desired.global.ceiling.as_ref().filter(is_due) {
            self.apply_ceiling(Some(ceiling.clone()), Action::Expire, None);
        }
    }

    fn reload_paths(
        &mut self,
        paths: &HashSet<PathBuf>,
        presets: Presets,
        actor: Option<&Actor>,
    ) -> Result<Reloaded, Refusal> {
        let (mut reloaded, mut errors) = (Reloaded::default(), BTreeSet::new());
        match self.reload_ceiling(paths, presets, actor) {
            Ok(changed) => reloaded.ceiling_changed = changed,
            Err(error) => drop(errors.insert(error)),
        }
        // Sandboxes that share their layers share one reading, and so one outcome.
        let mut readings: Vec<(Vec<Layer>, Arc<Compiled>, Reading)> = Vec::new();
        for (name, sandbox) in &self.desired.sandboxes.clone() {
            let (layers, old) = (&sandbox.state.attachment.policy, &sandbox.base);
            let known =
                readings.iter().find(|(other, base, _)| Arc::ptr_eq(base, old) && other == layers);
            let reading = match known {
                Some((.., reading)) => reading.clone(),
                None if !self.is_due(layers, old, paths, presets) => continue,
                None => {
                    let reading = self.parts.loader.reload(layers, old, presets);
                    readings.push((layers.clone(), Arc::clone(old), reading.clone()));
                    reading
                }
            };
            match self.reload_sandbox(sandbox, reading, actor) {
                Ok(true) => reloaded.changed.push(name.clone()),
                Ok(false) => {}
                Err(error) => drop(errors.insert(error)),
            }
        }
        let unused = self.reload_policy_folder(paths, &errors, actor);
        errors.extend(unused);
        if errors.is_empty() {
            return Ok(reloaded);
        }
        errors.iter().for_each(|error| error!(error, "a policy was not taken; the old one stays"));
        let errors = errors.into_iter().collect::<Vec<_>>().join("\n");
        Err(Refusal::Rejected(format!(
            "the old policy stays wherever these files are used:\n{errors}"
        )))
    }

    /// Reads the named policies among `paths`, and records the deleted ones. Returns and records what
    /// is wrong with any, unless that was `reported` for a sandbox.
    fn reload_policy_folder(
        &mut self,
        paths: &HashSet<PathBuf>,
        reported: &BTreeSet<String>,
        actor: Option<&Actor>,
    ) -> Vec<String> {
        let Some(mut folder) = self.desired.global.policy_folder.clone() else { return Vec::new() };
        // A reload says it all again. A new daemon has read nothing, and so misses every policy.
        let known = if actor.is_some() || folder.is_empty() {
            [].into()
        } else {
            self.desired.policy_errors()
        };
        let deleted = Arc::make_mut(&mut folder).read(&mut self.parts.loader, paths);
        self.deleted_policies.retain(|name| !folder.contains(name));
        self.global_mut().policy_folder = Some(folder);
        let record = |action, detail| Entry {
            action: Some(action),
            detail: Some(detail),
            ..Actor::sign(actor, Entry::new(Event::Policy))
        };
        for name in deleted {
            warn!(policy = name, "a policy's file was deleted, so no sandbox can start with it");
            self.parts.journal.append(&record(
                Action::Update,
                format!("the policy {name}: its file was deleted"),
            ));
            self.deleted_policies.insert(name);
        }
        let mut errors = self.desired.policy_errors();
        errors.retain(|name, error| known.get(name) != Some(error) && !reported.contains(error));
        for (name, error) in &errors {
            self.parts
                .journal
                .append(&record(Action::Reject, format!("the policy {name}: {}", shorten(error))));
        }
        errors.into_values().collect()
    }

    /// Gives a sandbox what was read for it, and says whether that changed its policy.
    fn reload_sandbox(
        &mut self,
        old: &AttachedSandbox,
        reading: Reading,
        actor: Option<&Actor>,
    ) -> Result<bool, String> {
        let recompile = |base| {
            let sandbox =
                self.recompile(AttachedSandbox { base, policy_error: None, ..old.clone() });
            sandbox.map_err(|refusal| refusal.to_string())
        };
        let mut sandbox = reading.and_then(recompile).inspect_err(|error| {
            if actor.is_some() || old.policy_error.as_ref() != Some(error) {
                self.parts.journal.append(&old.change(Action::Reject, actor, Some(shorten(error))));
            }
            self.put(AttachedSandbox { policy_error: Some(error.clone()), ..old.clone() });
        })?;
        // A rule that has just run out is still owed the resetting of its streams.
        sandbox.expiry = old.expiry.filter(|&due| due <= Timestamp::now()).or(sandbox.expiry);
        if sandbox.effective.policy.hash() != old.effective.policy.hash() {
            let detail = sandbox.layers().join(", ");
            self.apply(sandbox, Action::Update, actor, Some(detail));
            return Ok(true);
        }
        let needs_saving = sandbox.base.key != old.base.key;
        self.put(sandbox);
        if needs_saving {
            self.save(&old.state.name);
        }
        Ok(false)
    }

    fn reload_ceiling(
        &mut self,
        paths: &HashSet<PathBuf>,
        presets: Presets,
        actor: Option<&Actor>,
    ) -> Result<bool, String> {
        let is_due = |it: &Ceiling| self.is_due(&it.layers, &it.compiled, paths, presets);
        let Some(old) = self.desired.global.ceiling.clone().filter(is_due) else {
            return Ok(false);
        };
        // The fault may be in a preset, and must still be reported although the old one could be kept.
        let presets = if old.error.is_some() { Presets::Refresh } else { presets };
        let compiled = self
            .parts
            .loader
            .reload(&old.layers, &old.compiled, presets)
            .and_then(ceiling::check)
            .inspect_err(|error| {
                error!("the ceiling's file is invalid; the last good ceiling stays in force");
                let detail = format!("the ceiling: {}", shorten(error));
                self.parts.journal.append(&self.ceiling_record(Action::Reject, actor, detail));
                self.global_mut().ceiling =
                    Some(Ceiling { error: Some(error.clone()), ..old.clone() });
            })?;
        let has_changed = compiled.policy.hash() != old.compiled.policy.hash();
        let ceiling = Ceiling { compiled, error: None, ..old };
        if has_changed {
            self.apply_ceiling(Some(ceiling), Action::Update, actor);
        } else {
            self.global_mut().ceiling = Some(ceiling);
        }
        Ok(has_changed)
    }

    pub(super) fn apply_ceiling(
        &mut self,
        mut ceiling: Option<Ceiling>,
        action: Action,
        actor: Option<&Actor>,
    ) {
        if let Some(ceiling) = &mut ceiling {
            ceiling.expiry = ceiling.compiled.policy.next_expiry(Timestamp::now());
            ceiling.revision += 1;
            self.archive.keep(&ceiling.compiled.policy);
        }
        self.global_mut().ceiling = ceiling;
        self.configure_all();
        self.save_ceiling();
        info!(
            action = serde_json::json!(action).as_str(),
            uid = actor.map(|it| it.uid),
            "the ceiling changed"
        );
        self.record_when_in_force(self.ceiling_record(action, actor, "the ceiling".into()));
    }

    pub(super) fn ceiling_record(
        &self,
        action: Action,
        actor: Option<&Actor>,
        detail: String,
    ) -> Entry {
        let policy = self.desired.ceiling().map(|ceiling| Arc::clone(ceiling.hash()));
        Entry {
            action: Some(action),
            policy,
            detail: Some(detail),
            ..Actor::sign(actor, Entry::new(Event::Policy))
        }
    }

    fn is_due(
        &self,
        layers: &[Layer],
        old: &Compiled,
        paths: &HashSet<PathBuf>,
        presets: Presets,
    ) -> bool {
        (presets == Presets::Refresh && old.has_presets())
            || layers
                .iter()
                .filter_map(|layer| self.parts.loader.path(layer))
                .any(|path| paths.contains(&path))
    }

    fn policy_paths(&self) -> HashSet<PathBuf> {
        let layers =
            self.desired.sandboxes.values().flat_map(|sandbox| &sandbox.state.attachment.policy);
        let layers =
            layers.chain(self.desired.global.ceiling.iter().flat_map(|ceiling| &ceiling.layers));
        let files: HashSet<_> =
            layers.filter(|layer| matches!(layer, Layer::Name(_) | Layer::File(_))).collect();
        let named = self
            .desired
            .global
            .policy_folder
            .iter()
            .flat_map(|policy_folder| policy_folder.paths(&self.parts.loader));
        files.into_iter().filter_map(|layer| self.parts.loader.path(layer)).chain(named).collect()
    }
}

/// Enough of a file's errors for a record.
pub(super) fn shorten(errors: &str) -> String {
    errors.chars().take(MAX_DETAIL_CHARS).collect()
}

const MAX_DETAIL_CHARS: usize = 1024;
