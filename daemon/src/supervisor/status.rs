//! What the supervisor shows of itself.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;

use outgate_api::control::{self, Usage};
use outgate_api::worker::{Alias, FromWorker, ToWorker};

use super::Supervisor;
use crate::children::JournalStatus;
use crate::error::{Refusal, chain};

impl Supervisor {
    /// One sandbox, or all.
    pub(crate) async fn list(
        &mut self,
        name: Option<&str>,
    ) -> Result<Vec<control::Sandbox>, Refusal> {
        self.follow_links().await;
        let usage = self.usage().await;
        let chosen = match name {
            Some(name) => vec![self.sandbox(name)?],
            None => self.sandboxes.values().collect(),
        };
        Ok(chosen
            .into_iter()
            .map(|sandbox| sandbox.describe(usage.get(&sandbox.alias()).copied()))
            .collect())
    }

    pub(crate) async fn open_connections(&mut self) -> u64 {
        self.usage().await.values().map(|usage| usage.connections).sum()
    }

    pub(crate) fn describe(&self) -> control::Gateway {
        let proxy = self.upstream_proxy.as_ref();
        control::Gateway {
            preset_dir: self.config.preset_dir.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            node: self.config.node.clone(),
            state_dir: self.config.state_dir.clone(),
            resolvers: self.resolvers.clone(),
            public_ranges: self.config.public_ranges.clone(),
            upstream_proxy: proxy.map(ToString::to_string),
            upstream_proxy_by_name: proxy.is_some_and(|proxy| proxy.by_name),
            upstream_proxy_bypass: proxy.map(|proxy| proxy.bypass.clone()).unwrap_or_default(),
            services: self.config.services.clone(),
            ca_cert: self.config.ca_cert.clone(),
            upstream_ca: self.config.upstream_ca.clone(),
            ceiling: self.ceiling().map(|ceiling| ceiling.hash().to_string()),
            policies: self.policies_hash(),
        }
    }

    /// Why allowed traffic cannot pass now, if it cannot.
    pub(crate) fn problem(&self) -> Option<String> {
        if self.stopping {
            return Some("the gateway is stopping".into());
        }
        let journal = self
            .journal_problem()
            .map(|problem| format!("the journal cannot be written: {problem}"));
        journal.or_else(|| match self.worker.as_ref().filter(|worker| worker.is_alive()) {
            Some(worker) => {
                worker.heartbeat.is_faint().then(|| "the worker does not answer".into())
            }
            None => Some("the worker is not running".into()),
        })
    }

    /// A socket that carries records from now on.
    pub(crate) async fn follow(
        &mut self,
        name: Option<&str>,
        denied_only: bool,
    ) -> Result<UnixStream, Refusal> {
        let id = name
            .map(|name| self.sandbox(name).map(|sandbox| sandbox.facts.id.clone()))
            .transpose()?;
        let unavailable = |cause: String| {
            Refusal::Unavailable(format!("the recorder cannot be followed: {cause}"))
        };
        let recorder =
            self.recorder.as_mut().ok_or_else(|| unavailable("it is not running".into()))?;
        recorder.follower(id, denied_only).await.map_err(|error| unavailable(chain(&error)))
    }

    pub(crate) async fn render_metrics(&mut self) -> String {
        let JournalStatus { records, bytes, .. } = match &mut self.recorder {
            Some(recorder) => recorder.refresh().await,
            None => JournalStatus::default(),
        };
        let (metrics, sandboxes) = (&self.metrics, || self.sandboxes.values());
        let gauge = |count: usize| count.try_into().unwrap_or(i64::MAX);
        for (state, quarantined) in [("active", false), ("quarantined", true)] {
            let count =
                sandboxes().filter(|sandbox| sandbox.facts.quarantined == quarantined).count();
            metrics.sandboxes.with_label_values(&[state]).set(gauge(count));
        }
        let errors = sandboxes()
            .map(|sandbox| &sandbox.policy_error)
            .chain(self.ceiling.iter().map(|c| &c.error));
        metrics.rejected_policies.set(gauge(errors.flatten().count()));
        metrics.policies.reset();
        self.policies_hash().inspect(|hash| metrics.policies.with_label_values(&[hash]).set(1));
        metrics.worker_fenced.set(self.fence.is_some().into());
        metrics.journal_writable.set(self.journal_problem().is_none().into());
        metrics.journal_bytes.set(bytes.try_into().unwrap_or(i64::MAX));
        metrics.journal_records.reset();
        metrics.journal_records.inc_by(records);
        self.exporters.refresh_metrics();

        let mut text = metrics.render();
        if let Some(FromWorker::Metrics(more)) = self.tell(&ToWorker::Metrics).await {
            text.push_str(&more);
        }
        text
    }

    async fn usage(&mut self) -> HashMap<Alias, Usage> {
        match self.tell(&ToWorker::Usage).await {
            Some(FromWorker::Usage(usage)) => usage,
            Some(FromWorker::Done | FromWorker::Metrics(_)) | None => HashMap::new(),
        }
    }
}
