//! The state that the worker holds for one sandbox. Each part is bounded, and has a lock of its own
//! that no other sandbox touches.

mod advice;
mod background;
mod budget;
mod counters;
mod denials;
mod flows;
mod inspection;
mod inward;
mod mcp_sessions;
mod neighbours;
mod pins;
mod pod;
mod questions;
mod recent;
pub(crate) mod searches;
pub(crate) mod sockets;
mod state_file;

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use outgate_api::journal::Journal;
use outgate_api::record::{Call, Entry, Event, Identity};
use outgate_api::worker::{Alias, PodIdentity, Usage};
use outgate_common::rate::TokenBucket;
use outgate_policy::{Decision, Hostname, Judge, Limits, NameDecision, Policy, Reason, Verdict};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

pub(crate) use self::budget::DataDirection;
use self::budget::UsageBudget;
use self::counters::SharedCounters;
use self::denials::DenialLog;
use self::flows::FlowRegistry;
pub(crate) use self::flows::{FlowHandle, Termination};
pub(crate) use self::inspection::{JudgedBody, JudgedRequest, forbids_opaque, read_request};
pub(crate) use self::inward::InwardRoute;
pub(crate) use self::mcp_sessions::McpSession;
use self::mcp_sessions::McpSessions;
use self::pins::Pins;
use self::questions::Asking;
use self::recent::RecentDenials;
use self::searches::Searches;
use self::sockets::SocketBudget;
use self::state_file::StateFile;
use crate::certificates::LeafCache;
use crate::host::{HostState, Member};
use crate::lock;
use crate::message::whole::BodyMemory;
use crate::peers::{Fact, Peers};
use crate::secrets::IssuedTokens;

pub(crate) struct SandboxState {
    pub(crate) config: ArcSwap<SandboxConfig>,
    /// What is written through this is charged to the sandbox's share.
    pub(crate) journal: Journal,
    pub(crate) flows: FlowRegistry,
    pub(crate) budget: UsageBudget,
    pub(crate) sockets: SocketBudget,
    pub(crate) denials: DenialLog,
    pub(crate) recent_denials: RecentDenials,
    pub(crate) searches: Mutex<Searches>,
    pub(crate) leaves: LeafCache,
    pub(crate) issued: Arc<IssuedTokens>,
    /// Connections that have not yet named their destination.
    pub(crate) unnamed: Quota,
    /// Connections and requests that wait for an answer.
    pub(crate) held: Quota,
    /// Connections to `outgate.internal`.
    pub(crate) agent_connections: Quota,
    /// Pushes whose list of refs is being read.
    pub(crate) pushes: Quota,
    /// The bodies that are held whole, to be judged or signed.
    pub(crate) bodies: BodyMemory,
    pub(crate) mcp_sessions: McpSessions,
    /// Queries that await the upstream resolver.
    pub(crate) lookups: Quota,
    /// Tells those queries to give up.
    pub(crate) cancel_lookups: Notify,
    /// Pipes that hold the sandbox's data.
    pub(crate) pipes: Quota,
    /// This worker has dialled the sandbox, so the datapath has had cause to learn its MAC.
    pub(crate) was_dialled: AtomicBool,
    /// Held while a thread works for it in the background.
    background: Arc<tokio::sync::Mutex<()>>,
    tcp_queries: Mutex<TokenBucket>,
    agent_requests: Mutex<TokenBucket>,
    asking: Asking,
    pins: Mutex<Pins>,
    /// The sandboxes of its pod's other veths.
    siblings: Mutex<Vec<Weak<Self>>>,
    /// Held while a stand-in address is chosen and pinned.
    stand_in_choice: Mutex<()>,
    state_file: Arc<StateFile>,
    alias: Alias,
    peers: Arc<Peers>,
}

/// What the supervisor has decided for a sandbox.
pub(crate) struct SandboxConfig {
    pub(crate) identity: Identity,
    pub(crate) policy: Arc<Policy>,
    pub(crate) quarantined: bool,
    pub(crate) one_command: bool,
    pub(crate) secrets: Vec<outgate_api::secret::SecretConfig>,
    pub(crate) held_until: Option<Timestamp>,
    pub(crate) questions: Vec<outgate_api::approval::Standing>,
    /// Its own entry in its network.
    pub(crate) member: Option<Arc<Member>>,
    pub(crate) pod: Option<PodIdentity>,
}

impl SandboxState {
    /// Restores whatever an earlier worker wrote to the state file.
    pub(crate) fn new(
        alias: Alias,
        config: SandboxConfig,
        [state_file, counters]: [File; 2],
        journal: Journal,
        peers: Arc<Peers>,
    ) -> io::Result<Self> {
        let (state_file, saved) = StateFile::open(state_file)?;
        let (state_file, counters) = (Arc::new(state_file), SharedCounters::map(&counters)?);
        let audience = Arc::clone(&peers);
        let issued =
            IssuedTokens::new(move |token| audience.announce(alias, || Fact::Token(token.clone())));
        let mut pins = Pins::default();
        for (serial, name, address) in saved.pins {
            pins.restore(serial, &name, address);
        }
        Ok(Self {
            config: ArcSwap::from_pointee(config),
            journal,
            flows: FlowRegistry::default(),
            budget: UsageBudget::new(Arc::clone(&state_file), counters, saved.spent, saved.names),
            sockets: SocketBudget::default(),
            denials: DenialLog::default(),
            recent_denials: RecentDenials::default(),
            held: Quota::new(MAX_HELD),
            agent_connections: Quota::new(MAX_AGENT_CONNECTIONS),
            searches: Mutex::default(),
            leaves: LeafCache::default(),
            issued: Arc::new(issued),
            unnamed: Quota::new(MAX_UNNAMED),
            pushes: Quota::new(MAX_PUSHES),
            bodies: BodyMemory::default(),
            background: Arc::default(),
            mcp_sessions: McpSessions::default(),
            lookups: Quota::new(MAX_LOOKUPS),
            cancel_lookups: Notify::new(),
            pipes: Quota::new(MAX_PIPES),
            was_dialled: AtomicBool::new(false),
            tcp_queries: Mutex::default(),
            agent_requests: Mutex::default(),
            asking: Asking::default(),
            pins: Mutex::new(pins),
            siblings: Mutex::default(),
            stand_in_choice: Mutex::default(),
            state_file,
            alias,
            peers,
        })
    }

    /// Calls `ask` with a judge for the current policy. A quarantined sandbox is denied at once.
    pub(crate) fn judge<T>(
        &self,
        host_state: &HostState,
        ask: impl FnOnce(&Judge) -> Result<T, Decision>,
    ) -> Result<T, Decision> {
        let (config, host, ceiling) =
            (self.config.load(), host_state.host.load(), host_state.ceiling.load());
        if config.quarantined || self.budget.is_quarantined() {
            return Err(Reason::Quarantine.into());
        }
        let (policy, guard) = (&config.policy, &host.guard);
        ask(&Judge { policy, ceiling: ceiling.as_deref(), guard, now: Timestamp::now() })
    }

    pub(crate) fn limits(&self, host_state: &HostState) -> Limits {
        let ceiling = host_state.ceiling.load().as_deref().map(Policy::limits);
        self.config.load().policy.limits().min(ceiling.unwrap_or_default())
    }

    /// Counts a name that only a wildcard allows, before anything about it goes upstream.
    pub(crate) fn count_name(
        &self,
        host_state: &HostState,
        name: &Hostname,
        decision: &NameDecision,
    ) -> Result<(), Reason> {
        let counts = decision.by_wildcard() && decision.decision().verdict == Verdict::Allow;
        if counts
            && let Some(name) = self.counted_name(host_state, name)
            && let Some(digest) = self.budget.count_name(&name, &self.limits(host_state))?
        {
            self.peers.announce(self.alias, || Fact::Name(digest));
        }
        Ok(())
    }

    /// Whether the sandbox has a secret for `name`. TLS to such a host is inspected, but a secret
    /// allows nothing by itself.
    pub(crate) fn has_secret_for(&self, name: &Hostname) -> bool {
        self.config.load().secrets.iter().any(|secret| secret.host.matches(name))
    }

    /// Whether the sandbox was given `address` for `name`.
    pub(crate) fn is_pinned(&self, name: &Hostname, address: IpAddr) -> bool {
        lock(&self.pins).contains(name, address)
    }

    pub(crate) fn admit_tcp_query(&self) -> bool {
        lock(&self.tcp_queries).admit(
            TCP_QUERIES_PER_SECOND,
            TCP_QUERIES_PER_SECOND,
            Instant::now(),
        )
    }

    pub(crate) fn admit_agent_request(&self) -> bool {
        lock(&self.agent_requests).admit(
            AGENT_REQUESTS_PER_SECOND,
            AGENT_REQUEST_BURST,
            Instant::now(),
        )
    }

    /// Builds a record of a decision on this sandbox.
    pub(crate) fn entry(&self, event: Event, decision: &Decision) -> Entry {
        let config = self.config.load();
        let mut entry = Entry {
            verdict: Some(decision.verdict),
            reason: Some(decision.reason),
            rule: decision.rule.clone(),
            grant: decision.grant.clone(),
            policy: Some(Arc::clone(config.policy.hash())),
            ..config.identity.entry(event)
        };
        if let Some(objection) = &decision.objection {
            entry.set_calls(Call::for_record(&objection.calls));
            entry.pointer.clone_from(&objection.pointer);
            entry.detail = objection.unreadable.as_ref().map(ToString::to_string);
        }
        entry
    }

    /// Remembers that the sandbox was given `address` for `name`.
    pub(crate) fn pin(&self, name: &Hostname, address: IpAddr) {
        for sandbox in self.siblings().iter().map(Arc::as_ref).chain([self]) {
            if sandbox.add_pin(name, address) {
                self.peers.announce(sandbox.alias, || Fact::Pin(name.clone(), address));
            }
        }
    }

    /// Takes in what another worker has learnt.
    pub(crate) fn learn(&self, fact: Fact) {
        match fact {
            Fact::Pin(name, address) => drop(self.add_pin(&name, address)),
            Fact::Name(digest) => drop(self.budget.add_name(digest, u32::MAX)),
            Fact::Token(token) => self.issued.insert(token),
        }
    }

    /// Leaves the saving of pins and names to the worker that takes over.
    pub(crate) fn retire(&self) {
        self.state_file.retire();
        self.record_withheld_denials();
    }

    /// Returns the names that the sandbox was given `address` for, the latest first.
    pub(crate) fn names_for(&self, address: IpAddr) -> Vec<Hostname> {
        lock(&self.pins).names_for(address)
    }

    /// Resets every flow that the current policy does not allow, and returns once they have stopped.
    pub(crate) async fn judge_again(&self, host_state: &HostState) {
        let verdict = |handle: &FlowHandle| {
            let (destination, inspection) = (handle.destination(), handle.inspection());
            let check = |judge: &Judge| {
                if let Some(route) = handle.inward().as_ref() {
                    route.judge(judge, &self.neighbours(host_state))?;
                }
                if let Some(destination) = destination.as_ref() {
                    drop(destination.permit(judge)?);
                    host_state.check_service(destination)?;
                    inspection.check_destination(self, judge, destination)?;
                }
                inspection.check_requests(judge)
            };
            self.judge(host_state, check).err().map(Termination::Revoked)
        };
        if self.config.load().quarantined {
            self.end_lookups().await;
        }
        self.asking.changes.send_replace(());
        self.flows.terminate(verdict).await;
    }

    /// Resets every flow and admits no new one. It returns once they are closed.
    pub(crate) async fn close(&self) {
        self.flows.close();
        self.end_lookups().await;
        self.flows.abort_all().await;
        self.budget.save();
        self.record_withheld_denials();
        self.denials.flush(self);
    }

    fn record_withheld_denials(&self) {
        let withheld = lock(&self.searches).take_all();
        withheld.iter().for_each(|denial| self.journal.append(denial));
    }

    pub(crate) fn usage(&self) -> Usage {
        let [bytes_out, bytes_in] = self.budget.spent();
        Usage { connections: self.flows.count() as u64, bytes_out, bytes_in }
    }

    /// Returns whether the pin is new.
    fn add_pin(&self, name: &Hostname, address: IpAddr) -> bool {
        let serial = lock(&self.pins).insert(name, address);
        serial.inspect(|&serial| self.state_file.write_pin(serial, name, address)).is_some()
    }

    /// Ends the pending lookups, so that each is recorded before the flow that made it is reset.
    async fn end_lookups(&self) {
        for _ in (0..CANCEL_ATTEMPTS).take_while(|_| self.lookups.used.load(Ordering::Relaxed) > 0)
        {
            self.cancel_lookups.notify_waiters();
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// A count of things that a sandbox holds, with a limit.
pub(crate) struct Quota {
    used: AtomicUsize,
    limit: usize,
}

/// One unit of a [`Quota`], given back when dropped.
pub(crate) struct QuotaGuard<'a>(&'a Quota);

impl Quota {
    fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    pub(crate) fn take(&self) -> Option<QuotaGuard<'_>> {
        let within = self.used.fetch_add(1, Ordering::Relaxed) < self.limit;
        Some(QuotaGuard(self)).filter(|_| within)
    }
}

impl Drop for QuotaGuard<'_> {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Each such connection may hold a hello's worth of memory until its deadline.
const MAX_UNNAMED: usize = 1024;
/// Each holds a hello or a request's head, and is judged again after each change.
const MAX_HELD: usize = 256;
/// Each may hold a response. There is room to wait for every pending question at once.
const MAX_AGENT_CONNECTIONS: usize = 48;
/// A request may cost a millisecond.
const AGENT_REQUESTS_PER_SECOND: u32 = 10;
const AGENT_REQUEST_BURST: u32 = 100;
/// Each push may hold an inflated list of refs, which flow control does not bound.
const MAX_PUSHES: usize = 32;
/// This is the rate that the datapath allows over UDP.
const TCP_QUERIES_PER_SECOND: u32 = 2000;
/// Each lookup holds a socket until the resolver answers.
const MAX_LOOKUPS: usize = 128;
/// The attempts are a millisecond apart. One is enough unless a thread is busy.
const CANCEL_ATTEMPTS: usize = 100;
/// Pipe memory is limited by uid. Past this, a sandbox's streams are copied instead.
const MAX_PIPES: usize = 16;
