//! Registers a request with its flow while it runs, so that a change of policy judges it again.

use std::sync::Arc;

use outgate_policy::{Decision, Reason, RequestDecision};

use super::Flow;
use crate::sandbox::{FlowHandle, JudgedRequest};

/// Keeps a request registered until it is dropped.
pub(crate) struct ActiveRequest {
    handle: Arc<FlowHandle>,
    serial: u64,
}

impl ActiveRequest {
    /// Judges a request and registers it. The decision is `None` if the host has no request rules.
    pub(crate) fn admit(
        flow: &Flow,
        mut request: JudgedRequest,
    ) -> Result<(Self, Option<RequestDecision>), Decision> {
        let mut inspection = flow.handle.inspection();
        let decision = flow.judge(|judge| request.decide(judge))?;
        request.shrink();
        request.refs = decision.as_ref().and_then(|it| it.push.as_ref()).map(|_| Vec::new());
        Ok((Self { handle: Arc::clone(&flow.handle), serial: inspection.add(request) }, decision))
    }

    /// A copy of the request.
    pub(crate) fn request(&self) -> Option<JudgedRequest> {
        self.handle.inspection().get_mut(self.serial).cloned()
    }

    /// Stores the refs of a push and judges them again, since the policy may have changed while
    /// they were being read.
    pub(crate) fn set_refs(&self, flow: &Flow, refs: Vec<String>) -> Result<(), Decision> {
        let mut inspection = self.handle.inspection();
        let request = inspection.get_mut(self.serial).ok_or(Reason::NoRule)?;
        request.refs = Some(refs);
        flow.judge(|judge| request.check(judge))
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.handle.inspection().remove(self.serial);
    }
}
