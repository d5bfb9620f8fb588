//! Sandboxes coming and going.

use std::fs::File;
use std::sync::Arc;

use jiff::Timestamp;
use outgate_api::control::{self, Attachment};
use outgate_api::record::{Action, Entry, Event};
use outgate_api::worker::ToWorker;
use outgate_ebpf::{Interface, Settings};
use rustix::fs::{MemfdFlags, memfd_create};
use tracing::{error, info};

use super::attachment::check;
use super::{Supervisor, new_id};
use crate::error::{Refusal, Step, chain};
use crate::policies::Compiled;
use crate::sandbox::{Facts, Sandbox};
use crate::secrets::Keyring;
use crate::store::Survivor;

impl Supervisor {
    /// Attaches a sandbox, or updates the one that has this name and interface. If that fails, an
    /// interface that no sandbox has is left closed.
    pub(crate) async fn attach(
        &mut self,
        name: &str,
        attachment: Attachment,
        uid: u32,
    ) -> Result<control::Sandbox, Refusal> {
        let _timer = self.metrics.attach_seconds.start_timer();
        let (netns, interface) = (attachment.netns.clone(), attachment.interface.clone());
        let attached = self.try_attach(name, attachment, uid).await;
        if attached.is_err() {
            self.close(netns.as_deref(), &interface).await;
        }
        attached.and_then(|()| self.describe_attached(name))
    }

    /// Closes an interface that a request named, unless it is a sandbox's or cannot be guarded.
    pub(crate) async fn close(&mut self, netns: Option<&std::path::Path>, interface: &str) {
        self.follow_links().await;
        let Ok(interface) = Interface::find(netns, interface) else { return };
        if self.gateway.holder(&interface).is_none()
            && let Err(error) = self.gateway.block(&interface)
        {
            error!(error = chain(&error), "cannot close the interface of a failed attach");
        }
    }

    /// Gives the sandbox as it was, if there was one.
    pub(crate) async fn detach(
        &mut self,
        name: &str,
        open: bool,
        uid: u32,
    ) -> Result<Option<control::Sandbox>, Refusal> {
        self.follow_links().await;
        let detail = if open { "left open" } else { "left closed" };
        let Some((sandbox, interface)) = self.remove(name, Some(uid), detail).await else {
            return Ok(None);
        };
        if let Some(interface) = interface.filter(|_| open) {
            interface.open()?;
        }
        Ok(Some(sandbox.describe(None)))
    }

    /// Ends a sandbox's connections and forgets it. Its interface, if it still exists, is closed.
    pub(super) async fn remove(
        &mut self,
        name: &str,
        uid: Option<u32>,
        detail: &str,
    ) -> Option<(Sandbox, Option<Interface>)> {
        let (slot, alias) =
            self.sandboxes.get(name).map(|sandbox| (sandbox.slot, sandbox.alias()))?;
        // The worker goes first, while its resets can still reach the sandbox.
        self.tell(&ToWorker::Remove(vec![alias])).await;
        let interface = self.unlatch(slot);
        let sandbox = self.sandboxes.remove(name)?;
        // A worker that was replaced just now has been told of it again.
        self.tell(&ToWorker::Remove(vec![alias])).await;
        if let Some(store) = &self.store {
            store.remove(&sandbox.facts.id);
        }
        if !sandbox.facts.addresses.is_empty() {
            self.announce_host().await;
        }
        self.untidy = true;
        info!(sandbox = name, uid, detail, "detached");
        self.journal.append(&sandbox.change(Action::Detach, uid, Some(detail.into())));
        Some((sandbox, interface))
    }

    /// Entry programs the sandboxes that an earlier daemon saved, each in one atomic swap. They stay closed
    /// until the worker knows them.
    pub(super) async fn take_over(&mut self) {
        for Survivor { facts, sources, same_boot } in
            self.store.iter().flat_map(|store| store.load()).collect::<Vec<_>>()
        {
            let netns = facts.attachment.netns.as_deref();
            let interface = same_boot.then(|| Interface::find_guarded(netns, facts.key)).flatten();
            let Some(interface) =
                interface.filter(|interface| self.gateway.holder(interface).is_none())
            else {
                self.store.iter().for_each(|store| store.remove(&facts.id));
                let detail = Some("its interface vanished while no daemon ran".into());
                self.journal.append(&Entry {
                    action: Some(Action::Detach),
                    detail,
                    ..facts.identity().entry(Event::Sandbox)
                });
                continue;
            };
            let name = facts.name.clone();
            let restored =
                self.library.compile(sources).map_err(|errors| Refusal::invalid("policy", errors));
            // Whoever named a file or a command was checked at the time.
            let keyring = self.vault.open(&facts.attachment.secrets, 0);
            match restored.and_then(|base| self.admit(facts, interface, base, keyring?)) {
                Ok(sandbox) => {
                    let entry = sandbox.change(Action::Restore, None, None);
                    self.journal.append(&entry);
                    info!(sandbox = name, "restored");
                }
                Err(refusal) => error!(sandbox = name, %refusal, "cannot restore; it stays closed"),
            }
        }
        // Files may have changed meanwhile. What is wrong with them is logged and recorded.
        let _ = self.catch_up().await;
        self.move_pods(None).await;
    }

    async fn try_attach(
        &mut self,
        name: &str,
        mut attachment: Attachment,
        uid: u32,
    ) -> Result<(), Refusal> {
        // A sandbox that has just died must not pass its name, or anything else, to this one.
        self.follow_links().await;
        check(name, &attachment)?;
        let keyring = self.vault.open(&attachment.secrets, uid)?;
        keyring.check()?;
        keyring.prepare_to_save(&mut attachment.secrets);
        let interface = Interface::find(attachment.netns.as_deref(), &attachment.interface)?;
        let holder = self.gateway.holder(&interface).and_then(|slot| self.names.get(&slot));
        match (holder, self.sandboxes.get(name)) {
            (Some(holder), _) if holder != name => {
                return Err(Refusal::Conflict(
                    "interface",
                    format!("it is attached as {holder:?}"),
                ));
            }
            (None, Some(other)) => {
                let taken = format!("{name:?} is attached to {}", other.facts.attachment.interface);
                return Err(Refusal::Conflict("name", taken));
            }
            (Some(_), _) => {
                self.update(name, attachment, uid).await?;
                self.set_secrets(name, keyring, uid).await;
                return Ok(());
            }
            (None, None) => {}
        }
        if self.sandboxes.len() >= self.config.max_sandboxes as usize {
            let full = format!(
                "{} sandboxes are attached, which is `max_sandboxes`",
                self.sandboxes.len()
            );
            return Err(Refusal::Unavailable(full));
        }
        if let Some(problem) = self.problem() {
            return Err(Refusal::Unavailable(problem));
        }

        let base = self.load(&attachment.policy, uid)?;
        let mut addresses = attachment.addresses.clone();
        if addresses.is_empty() {
            addresses = interface.peer_addresses()?;
            addresses.truncate(Settings::MAX_ADDRESSES);
        }
        let facts = Facts {
            name: name.into(),
            id: new_id(),
            attached: Timestamp::now(),
            key: interface.key(),
            attachment,
            addresses,
            grants: Vec::new(),
            preset_grants: [].into(),
            quarantined: false,
        };
        let secrets = (!facts.attachment.secrets.is_empty()).then(|| keyring.summary());
        let sandbox = self.admit(facts, interface, base, keyring)?;
        let terms: Vec<_> = sandbox.layers().into_iter().chain(secrets).collect();
        let entry = sandbox.change(
            Action::Attach,
            Some(uid),
            Some(terms.join(", ")).filter(|l| !l.is_empty()),
        );
        let has_addresses = !sandbox.facts.addresses.is_empty();
        let recorded = self.journal.commit(&entry);
        if has_addresses {
            self.announce_host().await;
        }
        self.introduce(name).await;
        self.save(name);

        let opened = match recorded.await {
            Ok(()) => self.try_open(name),
            Err(_) => Err(Refusal::Unavailable(
                self.problem().unwrap_or("the journal cannot be written".into()),
            )),
        };
        match &opened {
            Ok(()) => info!(sandbox = name, uid, "attached"),
            Err(refusal) => drop(self.remove(name, Some(uid), &refusal.to_string()).await),
        }
        opened
    }

    /// Entry programs the interface and enters the sandbox, still closed.
    fn admit(
        &mut self,
        facts: Facts,
        interface: Interface,
        base: Arc<Compiled>,
        keyring: Keyring,
    ) -> Result<&Sandbox, Refusal> {
        let effective = self.prepare(&facts, &base)?;
        let state_file = match &self.store {
            Some(store) => store.state_file(&facts.id),
            None => memfd_create("ledger", MemfdFlags::CLOEXEC).map(File::from).map_err(Into::into),
        };
        let state_file = state_file.step("create the sandbox's state file")?;
        let slot = self
            .gateway
            .attach(interface)
            .inspect_err(|_| self.store.iter().for_each(|store| store.remove(&facts.id)))?;
        let name = facts.name.clone();
        let expiry = super::change::next_expiry(&facts, &effective);
        self.names.insert(slot, name.clone());
        let sandbox = Sandbox {
            facts,
            slot,
            base,
            effective,
            policy_error: None,
            expiry,
            state_file,
            keyring,
            unsaved: false,
        };
        Ok(self.sandboxes.entry(name).insert_entry(sandbox).into_mut())
    }
}
