//! Makes a sandbox.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderValue, StatusCode};
use axum::response::IntoResponse;
use jiff::Timestamp;
use outgate_common::random;
use serde::Deserialize;

use super::lifecycle::{check_memory_is_kept, check_retention, check_timeout};
use super::network::Egress;
use super::{ApiCall, Others, Outcome, show};
use crate::e2b::messages::{KeyTask, Limits, Resources, SandboxOrder, new_id};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::note::Note;
use crate::e2b::server::state::Allocation;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    env_vars: Option<BTreeMap<String, String>>,
    metadata: Option<BTreeMap<String, String>>,
    network: Option<Network>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    /// Every sandbox needs its token, whatever this says, as at E2B.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(flatten)]
    egress: Egress,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

pub(super) async fn create(call: &ApiCall<'_>) -> Outcome {
    let (server, key) = (call.server, call.key);
    let (order, note) = call.json::<NewSandbox>()?.check(call)?;
    let is_same =
        |it: &Note| it.key.owner == key.owner && it.idempotency_key == note.idempotency_key;
    if let Some(made) = note.idempotency_key.as_ref().and_then(|_| server.sandboxes(is_same).pop())
    {
        return Ok((StatusCode::CREATED, Json(show::handle(call, &made))).into_response());
    }

    let saved = server.broker.snapshots(key).await?.iter().map(|it| it.size).sum();
    let (id, _reservation) =
        (order.id.clone(), server.reserve(&order.id, Allocation::of(&note), saved)?);
    server.broker.perform(key, KeyTask::Create(order.into())).await?;
    let sandbox = server.add(id, note.clone());
    if note.auto_pause {
        sandbox.set_timeout(note.timeout).await?;
    }
    Ok((StatusCode::CREATED, Json(show::handle(call, &sandbox))).into_response())
}

impl NewSandbox {
    fn check(self, call: &ApiCall) -> Result<(SandboxOrder, Note), Problem> {
        self.others.refuse()?;
        check_memory_is_kept("autoPauseMemory", self.auto_pause_memory)?;
        let Network { allow_public_traffic, expose_localhost_ports, mask_request_host, mut egress } =
            self.network.unwrap_or_default();
        egress.allow_internet_access =
            egress.allow_internet_access.into_iter().chain(self.allow_internet_access).min();
        let (env, metadata) =
            (self.env_vars.unwrap_or_default(), self.metadata.unwrap_or_default());
        let is_variable = |(name, value): (&String, &String)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
        };
        let idempotency_key = call
            .head
            .headers
            .get("idempotency-key")
            .map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        let kept = metadata
            .iter()
            .flat_map(|(key, value)| [key, value])
            .chain(&mask_request_host)
            .chain(&idempotency_key);
        for (holds, complaint) in [
            (
                expose_localhost_ports != Some(false),
                "Outgate does not support `exposeLocalhostPorts: false`",
            ),
            (self.timeout != Some(0), "`timeout` must be at least a second"),
            (
                env.iter().all(is_variable),
                "`envVars` has an empty name, a name with `=`, or a NUL character",
            ),
            (
                env.iter().all(|(name, value)| name.len() + value.len() + 2 <= MAX_VARIABLE_BYTES),
                "`envVars` has a variable above the 128 KiB that Linux takes",
            ),
            (
                kept.map(|text| text.len() + 8).sum::<usize>() <= MAX_METADATA_BYTES,
                "`metadata` is larger than 64 KiB",
            ),
            (
                mask_request_host.iter().all(|it| HeaderValue::try_from(it).is_ok()),
                "`maskRequestHost` is not a host",
            ),
        ] {
            holds.then_some(()).ok_or_else(|| Kind::Invalid.because(complaint))?;
        }

        let note = Note {
            version: Note::VERSION,
            key: call.key.clone(),
            template: call.server.template(self.template.as_deref().unwrap_or("base")).into(),
            started: Timestamp::now(),
            resources: resources(self.cpu_count, self.memory, call.server.limits)?,
            metadata,
            access_token: random::id::<32>(),
            traffic_token: random::id::<32>(),
            is_public: allow_public_traffic.unwrap_or(true),
            host_mask: mask_request_host.filter(|it| !it.is_empty()),
            idempotency_key,
            timeout: check_timeout(self.timeout)?,
            auto_pause: self.auto_pause.unwrap_or_default(),
            auto_resume: self.auto_resume.is_some_and(|it| it.enabled),
            retention: check_retention(self.paused_retention_seconds)?,
            network: egress.show(),
            allow_internet_access: egress.allow_internet_access,
        };
        let order = SandboxOrder {
            id: new_id(),
            template: note.template.clone(),
            resources: note.resources,
            // One that is to pause must not end before it has been told so.
            seconds: note.timeout + if note.auto_pause { 60 } else { 0 },
            env,
            network: egress.narrowing()?,
            note: note.write(),
        };
        Ok((order, note))
    }
}

fn resources(
    cpus: Option<u32>,
    mebibytes: Option<u32>,
    Limits { usual, most, .. }: Limits,
) -> Result<Resources, Problem> {
    let (cpus, memory) =
        (cpus.unwrap_or(usual.cpus), mebibytes.map_or(usual.memory, |it| u64::from(it) << 20));
    if !(1..=most.cpus).contains(&cpus) {
        return Err(
            Kind::Invalid.because(format!("`cpuCount` is from 1 to the operator's {}", most.cpus))
        );
    } else if !(MIN_MEMORY.min(usual.memory)..=most.memory).contains(&memory) {
        return Err(Kind::Invalid
            .because(format!("`memoryMB` is from 64 to the operator's {}", most.memory >> 20)));
    }
    Ok(Resources { cpus, memory, ..usual })
}

const MIN_MEMORY: u64 = 64 << 20;
const MAX_VARIABLE_BYTES: usize = 128 << 10;
const MAX_METADATA_BYTES: usize = 64 << 10;
