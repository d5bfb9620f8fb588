//! The keys, their sandboxes, and what each key holds against its limits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use outgate_api::tls::{certificates, server_config};
use outgate_common::sync::lock;
use outgate_common::text::size;
use outgate_runner::requests::{Reply, Request};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::broker::BrokerClient;
use super::note::Note;
use super::sandbox::{Sandbox, hear};
use super::usage::History;
use crate::e2b::keys::Key;
use crate::e2b::messages::{Credentials, Domain, Done, Limits, Pems, Setup, Task};
use crate::e2b::problem::{Kind, Problem};

pub(super) struct Server {
    pub(super) broker: BrokerClient,
    pub(super) domain: Option<Domain>,
    pub(super) port: u16,
    templates: Vec<String>,
    pub(super) limits: Limits,
    /// By owner.
    accounts: Mutex<HashMap<String, Account>>,
    tls: Mutex<Option<(Pems, TlsAcceptor)>>,
    holdings: Mutex<Holdings>,
}

/// A key that is in force, and its share of this process.
#[derive(Clone)]
pub(super) struct Account {
    pub(super) key: Key,
    /// Requests and streams under way.
    pub(super) requests: Arc<Semaphore>,
    /// The bytes of their messages that are in memory.
    pub(super) bytes: Arc<Semaphore>,
}

#[derive(Default)]
struct Holdings {
    sandboxes: HashMap<String, Arc<Sandbox>>,
    /// What is being made, by its id.
    reserved: HashMap<String, Allocation>,
}

/// What a new sandbox or snapshot counts against its key.
#[derive(Default)]
pub(super) struct Allocation {
    pub(super) owner: String,
    pub(super) sandboxes: u64,
    pub(super) memory: u64,
    pub(super) disk: u64,
    pub(super) idempotency_key: Option<String>,
}

/// An allocation stands until this is dropped.
pub(super) struct Reservation(Arc<Server>, String);

impl Server {
    pub(super) fn new(
        Setup { domain, port, templates, limits, credentials }: Setup,
        broker: BrokerClient,
    ) -> Arc<Self> {
        let (accounts, tls, holdings) = Default::default();
        let server = Self { broker, domain, port, templates, limits, accounts, tls, holdings };
        server.use_credentials(credentials);
        server.into()
    }

    pub(super) fn use_credentials(&self, Credentials { keys, tls }: Credentials) {
        let mut accounts = lock(&self.accounts);
        let open = |key: Key| {
            let shares = accounts
                .get(&key.owner)
                .map(|it| (Arc::clone(&it.requests), Arc::clone(&it.bytes)));
            let new = || (Semaphore::new(MAX_REQUESTS).into(), Semaphore::new(MAX_BYTES).into());
            let (requests, bytes) = shares.unwrap_or_else(new);
            (key.owner.clone(), Account { key, requests, bytes })
        };
        *accounts = keys.into_iter().map(open).collect();
        let mut current = lock(&self.tls);
        // The broker has checked them.
        if let Some(pems) = tls.filter(|new| current.as_ref().is_none_or(|(old, _)| old != new))
            && let Ok(config) =
                certificates(&pems.0).and_then(|chain| server_config(chain, &pems.1))
        {
            *current = Some((pems, Arc::new(config).into()));
        }
    }

    pub(super) fn acceptor(&self) -> Option<TlsAcceptor> {
        lock(&self.tls).as_ref().map(|(_, acceptor)| acceptor.clone())
    }

    pub(super) fn account(&self, owner: &str) -> Option<Account> {
        lock(&self.accounts).get(owner).cloned()
    }

    /// Whether it is one of the operator's.
    pub(super) fn has_template(&self, name: &str) -> bool {
        self.templates.iter().any(|it| it == name)
    }

    /// Leaves out the tag of one of the operator's templates, which have only the default one.
    pub(super) fn template<'a>(&self, name: &'a str) -> &'a str {
        name.strip_suffix(":default").filter(|name| self.has_template(name)).unwrap_or(name)
    }

    pub(super) fn sandbox(&self, id: &str) -> Option<Arc<Sandbox>> {
        lock(&self.holdings).sandboxes.get(id).cloned()
    }

    pub(super) fn sandboxes(&self, is_wanted: impl Fn(&Note) -> bool) -> Vec<Arc<Sandbox>> {
        let all = Vec::from_iter(lock(&self.holdings).sandboxes.values().cloned());
        all.into_iter().filter(|sandbox| is_wanted(&sandbox.note())).collect()
    }

    /// Takes up the sandboxes of an earlier server.
    pub(super) async fn adopt_sandboxes(self: &Arc<Self>) -> Result<(), Problem> {
        let (Done::Ids(ids), _) = self.broker.ask(&Task::Ids).await? else { return Ok(()) };
        // One that is slow to answer is taken up while we serve.
        let adopt = |id| timeout(SHIM_PATIENCE, tokio::spawn(Arc::clone(self).adopt(id))).map(drop);
        futures_util::stream::iter(ids).for_each_concurrent(32, adopt).await;
        Ok(())
    }

    async fn adopt(self: Arc<Self>, id: String) {
        let nobody = &Key { owner: String::new(), name: "outgate serve".into() };
        let ask =
            async || hear(&mut self.broker.call(nobody, &id, &Request::Note, &[]).await?).await;
        let text = loop {
            match ask().await {
                Ok((Reply::Note(text), _)) => break text,
                // It has ended, or is not ours.
                Err(problem) if problem == Problem::gone() => return,
                other => {
                    warn!(id, error = other.err().map(|it| it.1), "cannot take up a sandbox yet")
                }
            }
            sleep(SHIM_PATIENCE).await;
        };
        match Note::read(&text) {
            Some(note) => drop(self.add(id, note)),
            None => {
                warn!(id, "this version of the server did not make a sandbox, and leaves it alone")
            }
        }
    }

    /// Lists a sandbox until it has ended.
    pub(super) fn add(self: &Arc<Self>, id: String, note: Note) -> Arc<Sandbox> {
        let sandbox = Arc::new(Sandbox::new(id.clone(), note, self.broker.clone()));
        let mut holdings = lock(&self.holdings);
        holdings.reserved.remove(&id);
        holdings.sandboxes.insert(id, Arc::clone(&sandbox));
        let (server, watched) = (Arc::clone(self), Arc::clone(&sandbox));
        tokio::spawn(async move {
            tokio::select! { () = ended(&watched) => {}, () = sample(&watched) => {} }
            server.forget(&watched.id);
        });
        sandbox
    }

    pub(super) fn forget(&self, id: &str) {
        lock(&self.holdings).sandboxes.remove(id);
    }

    /// Refuses an allocation that would take its key past a limit. The key's snapshots take `saved` bytes.
    pub(super) fn reserve(
        self: &Arc<Self>,
        id: &str,
        allocation: Allocation,
        saved: u64,
    ) -> Result<Reservation, Problem> {
        let (mut holdings, limits) = (lock(&self.holdings), self.limits);
        let made = Vec::from_iter(holdings.sandboxes.values().map(|it| Allocation::of(&it.note())));
        let own = Vec::from_iter(
            made.iter().chain(holdings.reserved.values()).filter(|it| it.owner == allocation.owner),
        );
        if allocation.idempotency_key.is_some()
            && own.iter().any(|it| it.idempotency_key == allocation.idempotency_key)
        {
            return Err(Kind::Busy.because("a sandbox with this Idempotency-Key is starting"));
        }
        let sum = |part: fn(&Allocation) -> u64| {
            own.iter().fold(part(&allocation), |sum, it| sum.saturating_add(part(it)))
        };
        for (total, most, flag, spell) in [
            (
                sum(|it| it.sandboxes),
                limits.key_sandboxes,
                "sandboxes",
                (|it| it.to_string()) as fn(u64) -> String,
            ),
            (sum(|it| it.memory), limits.key_memory, "memory", size),
            (sum(|it| it.disk).saturating_add(saved), limits.key_disk, "disk", size),
        ] {
            if total > most {
                return Err(Kind::OverLimit.because(format!(
                    "this key would be past the operator's --key-{flag} of {}; paused sandboxes count too, \
                     and so do snapshots on the disk",
                    spell(most)
                )));
            }
        }
        holdings.reserved.insert(id.into(), allocation);
        Ok(Reservation(Arc::clone(self), id.into()))
    }
}

impl Allocation {
    pub(super) fn of(Note { key, resources, idempotency_key, .. }: &Note) -> Self {
        let (owner, idempotency_key) = (key.owner.clone(), idempotency_key.clone());
        Self {
            owner,
            sandboxes: 1,
            memory: resources.memory,
            disk: resources.disk,
            idempotency_key,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.0.holdings).reserved.remove(&self.1);
    }
}

/// A shim also hangs up when it boots its runtime again, and may be out of reach while the daemon is down.
async fn ended(sandbox: &Sandbox) {
    loop {
        match sandbox.call(&Request::Note).await {
            Ok(mut call) => {
                if matches!(call.next().await, Some((Reply::Note(_), _))) {
                    call.ended().await;
                }
            }
            Err(problem) if problem == Problem::gone() => return,
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
        sleep(Duration::from_millis(20)).await;
    }
}

async fn sample(sandbox: &Sandbox) {
    loop {
        sleep(History::INTERVAL).await;
        let _ = sandbox.sample().await;
    }
}

/// For each key.
pub(super) const MAX_REQUESTS: usize = 2048;
const MAX_BYTES: usize = 256 << 20;
/// A shim answers at once, unless its sandbox is still booting.
const SHIM_PATIENCE: Duration = Duration::from_secs(10);
