//! The audit record, version 1. `docs/audit.md` describes every field.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use jiff::Timestamp;
pub use outgate_policy::{Call, Reason, Verdict};
use serde::{Deserialize, Serialize};

/// The value of `v` in the records that this release writes.
pub const VERSION: u32 = 1;

/// An operator's labels on a sandbox.
pub type Labels = BTreeMap<String, String>;

/// One line of the journal: an [`Entry`] and its place in a stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The format's version.
    pub v: u32,
    /// When the recorder took the entry.
    pub time: Timestamp,
    /// The machine.
    pub node: String,
    /// One recorder's lifetime.
    pub stream: String,
    /// The position in the stream, without holes.
    pub seq: u64,
    /// What happened.
    #[serde(flatten)]
    pub entry: Entry,
    /// The SHA-256 of the line before.
    pub prev: String,
}

/// Declares [`Entry`], whose fields are all optional and left out of the JSON when absent.
macro_rules! entry {
    ($($(#[$doc:meta])+ $field:ident: $type:ty,)+) => {
        /// What the worker or the supervisor reports.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Entry {
            /// The kind of entry.
            pub event: Event,
            $($(#[$doc])+
            #[serde(default, skip_serializing_if = "Option::is_none")]
            pub $field: Option<$type>,)+
        }

        impl Entry {
            /// An entry with no other field.
            pub fn new(event: Event) -> Self {
                Self { event, $($field: None,)+ }
            }

            /// Appends its JSON without the braces. It is what `Serialize` gives, but faster.
            pub fn write_fields(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
                out.extend_from_slice(br#""event":"#);
                serde_json::to_writer(&mut *out, &self.event)?;
                $(if let Some(value) = &self.$field {
                    out.extend_from_slice(concat!(",\"", stringify!($field), "\":").as_bytes());
                    serde_json::to_writer(&mut *out, value)?;
                })+
                Ok(())
            }
        }
    };
}

entry! {
    /// When it happened, if that was well before the record's `time`; or when a gap began.
    occurred: Timestamp,
    /// Joins the records of one connection.
    flow: Arc<str>,
    /// Joins a `request` or `dns` record to the `response` and `push` records that complete it.
    request_id: Arc<str>,
    /// Who opened the flow.
    direction: Direction,
    /// The sandbox's name.
    sandbox: Arc<str>,
    /// New for each attachment.
    sandbox_id: Arc<str>,
    /// The sandbox's labels.
    labels: Arc<Labels>,
    /// The decision.
    verdict: Verdict,
    /// Why it fell so.
    reason: Reason,
    /// The deciding rule: its `id`, or else its one-line form.
    rule: Arc<str>,
    /// The id of the grant that allowed it, or that the record is about.
    grant: Arc<str>,
    /// The id of the question that it waited for, or that the record is about.
    question: Arc<str>,
    /// When a grant ends, or a rejection.
    expires: Timestamp,
    /// What can be done about a denial for want of a rule.
    remedy: Remedy,
    /// The one-line rule with which it would have passed.
    allow_with: String,
    /// The hash of the policy that judged.
    policy: Arc<str>,
    /// `dns`, `tls`, `http`, `tcp`, `udp` or `icmp`; in `packet` records also `ip:N` or `ether:0xNNNN`.
    protocol: Arc<str>,
    /// The name, normalised; a malformed one has its odd bytes written as `\xNN`.
    host: String,
    /// The name of the neighbour, a sandbox on the same network, that `host` stands for.
    peer: Arc<str>,
    /// The address that was dialled, or else the one that the sandbox aimed at.
    address: IpAddr,
    /// The destination port.
    port: u16,
    /// The address that the sandbox aimed at, when another was dialled.
    original_address: IpAddr,
    /// The ClientHello carried an ECH extension, real or GREASE.
    ech: bool,
    /// The DNS query type.
    query_type: String,
    /// The DNS response code.
    rcode: String,
    /// The DNS answers that the sandbox was shown.
    answers: Vec<String>,
    /// The DNS answers that the guard or a `deny` withheld.
    withheld: Vec<IpAddr>,
    /// The HTTP method.
    method: String,
    /// The HTTP path as an origin resolves it, without its query.
    path: String,
    /// The path as it was sent, if that differs.
    raw_path: String,
    /// The method, the path, the raw path or `calls` was too long, and a part of it is left out.
    truncated: bool,
    /// The refs for which a push was refused.
    refs: Vec<String>,
    /// What a push that was let through asked for.
    ref_updates: Vec<RefUpdate>,
    /// What an MCP or GraphQL request calls. A denial has only those that were refused.
    calls: Vec<Call>,
    /// The JSON pointer, as the rule has it, at which a value was refused.
    pointer: String,
    /// The HTTP status that the sandbox received.
    status: u16,
    /// The names of the secrets that the request carried, between commas; or the one
    /// that a `secret` record is about.
    secret: String,
    /// Bytes from the sandbox, since the flow began.
    bytes_out: u64,
    /// Bytes to the sandbox, since the flow began.
    bytes_in: u64,
    /// The part of `bytes_out` that no earlier `progress` record has. It is absent if that is all.
    new_bytes_out: u64,
    /// The same part of `bytes_in`.
    new_bytes_in: u64,
    /// How long the flow or the command lasted.
    duration_ms: u64,
    /// How the flow ended.
    ended: Ending,
    /// Our end of the upstream socket.
    upstream_local: SocketAddr,
    /// The far end of the upstream socket.
    upstream_remote: SocketAddr,
    /// What happened to the sandbox, the policy, the command or the secret.
    action: Action,
    /// The guarded interface.
    interface: String,
    /// Who asked for the change.
    uid: u32,
    /// The uid of the person behind that, if it is another, as under sudo.
    login_uid: u32,
    /// That person's name.
    user: String,
    /// The system that passed their request on.
    via: String,
    /// The reason that they gave. In a question, it is the sandbox's own text.
    justification: String,
    /// The process in the sandbox that caused it.
    process: Process,
    /// The program that was started, without its arguments, which may hold secrets.
    command: String,
    /// The command's number in its sandbox, which pairs its start with its end.
    step: u64,
    /// The command's exit status, as a shell reports it.
    exit_status: u8,
    /// A sentence for people: the cause of a failure or the content of a change.
    detail: String,
    /// How many events this record stands for, when it is more than itself.
    count: u64,
}

impl Entry {
    /// Names the calls of its request, if there are any. They come from [`Call::for_record`].
    pub fn set_calls(&mut self, (calls, is_cut): (Vec<Call>, bool)) {
        self.calls = Some(calls).filter(|calls| !calls.is_empty());
        self.truncated = self.truncated.or(is_cut.then_some(true));
    }

    /// The path as the sandbox sent it, which is what request rules judge.
    pub fn sent_path(&self) -> Option<&str> {
        self.raw_path.as_deref().or(self.path.as_deref())
    }
}

/// A process in a sandbox. It is evidence, and no rule depends on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// The path of its program, as the sandbox sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub exe: Option<Arc<str>>,
}

/// One command of a git push.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefUpdate {
    /// The ref's full name.
    #[serde(rename = "ref")]
    pub name: String,
    /// The commit that the client expects there. It is all zeros for a new ref.
    pub old: String,
    /// The commit to put there. It is all zeros for a deletion.
    pub new: String,
}

/// What every record of a sandbox says about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Its name.
    pub name: Arc<str>,
    /// New for each attachment.
    pub id: Arc<str>,
    /// The operator's labels.
    pub labels: Arc<Labels>,
}

impl Identity {
    /// An entry about this sandbox.
    pub fn entry(&self, event: Event) -> Entry {
        Entry {
            sandbox: Some(Arc::clone(&self.name)),
            sandbox_id: Some(Arc::clone(&self.id)),
            labels: (!self.labels.is_empty()).then(|| Arc::clone(&self.labels)),
            ..Entry::new(event)
        }
    }
}

/// The kinds of record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    /// A DNS query and its answers.
    Dns,
    /// A connection was judged.
    Connect,
    /// The bytes of a connection that is still open. It has no verdict: its `connect` has that.
    Progress,
    /// An allowed connection ended.
    Close,
    /// A request, plain or inspected, was judged.
    Request,
    /// The outcome of a request or a query that was recorded while it had none.
    Response,
    /// The refs of a push that its `request` record, which follows, has no room for.
    Push,
    /// Something about a request to do with secrets. It has no verdict: its `request` has that.
    Secret,
    /// The kernel refused a packet.
    Packet,
    /// A sandbox came or went.
    Sandbox,
    /// A policy changed.
    Policy,
    /// A question was put, answered or withdrawn. It has no verdict.
    Approval,
    /// The runner started a command, or it ended.
    Command,
    /// Events that have no record of their own.
    Gap,
}

/// What can be done about a denial for want of a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remedy {
    /// Give the rule to the next run, with `--allow`.
    Flag,
    /// Grant the rule to the sandbox.
    Grant,
    /// Answer its question.
    Approve,
    /// Only the operator can allow it, in the ceiling.
    Ceiling,
    /// No single rule would allow it.
    None,
}

impl Remedy {
    /// The way to give a rule to a sandbox that ends with `one_command`, or to one that lasts.
    pub fn of(one_command: bool) -> Self {
        if one_command { Self::Flag } else { Self::Grant }
    }
}

/// Who opened a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// The sandbox.
    Out,
    /// Someone outside.
    In,
}

/// How a flow ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    /// Both sides finished cleanly.
    Closed,
    /// One side reset the connection, or it broke.
    Reset,
    /// No address of the destination could be reached.
    Unreachable,
    /// We ended it because it is no longer allowed; `reason` says why.
    Revoked,
    /// We ended it: the sandbox went, or the gateway stopped.
    Aborted,
}

/// What a `sandbox`, `policy`, `approval`, `command` or `secret` record reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Enforcement began.
    Attach,
    /// The sandbox is gone; its last record.
    Detach,
    /// A restarted daemon took the sandbox over.
    Restore,
    /// The sandbox's policy, labels or holes changed, or the ceiling did; or a question got its reason.
    Update,
    /// A changed file was not taken, and the old policy stays; or the answer to a question was no.
    Reject,
    /// A person is asked for a rule.
    Ask,
    /// Another attempt waits for a question that was open already.
    Wait,
    /// The answer was yes.
    Approve,
    /// A question needs no answer any more.
    Withdraw,
    /// A rule was granted for a while.
    Grant,
    /// A grant was withdrawn.
    Revoke,
    /// A rule or a grant ran out.
    Expire,
    /// The sandbox was cut off.
    Quarantine,
    /// Its quarantine ended.
    Release,
    /// Another program had got in front of ours on the interface, or its container had been
    /// connected to a second, unguarded network.
    Tamper,
    /// One of the sandbox's ports was published on the host.
    Publish,
    /// The command is about to start.
    Start,
    /// The command ended.
    Exit,
    /// A host sent a secret's value back, and the sandbox did not get it.
    Echo,
    /// A placeholder left as it was.
    Unfilled,
    /// A response that could not be masked, or a cookie that is not the sandbox's, was not passed on.
    Withhold,
}
