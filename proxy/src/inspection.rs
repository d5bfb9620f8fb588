//! How much of a flow we read, and the requests that are under way in it.
//!
//! Like the claim, this is kept on the flow's ticket and judged under the ticket's lock, so that a
//! change finds everything that the old terms let through.

use std::collections::HashMap;
use std::sync::Arc;

use outgate_policy::{Decision, Hostname, Judge, Protocol, Reason, Request, RequestDecision};

use crate::flow::Flow;
use crate::http::target;
use crate::route::{Destination, Route};
use crate::sandbox::{FlowHandle, Sandbox};

#[derive(Default)]
pub(crate) struct Inspection {
    /// The client has shown itself to speak TLS or HTTP.
    pub(crate) is_web: bool,
    /// Each of its requests is judged.
    pub(crate) is_read: bool,
    running: HashMap<u64, Asked>,
    serial: u64,
}

/// What the rules may ask about a request.
pub(crate) struct Asked {
    pub(crate) name: Hostname,
    pub(crate) port: u16,
    pub(crate) spoken: Protocol,
    pub(crate) method: hyper::Method,
    pub(crate) target: hyper::Uri,
    pub(crate) overrides: Vec<String>,
    /// It asks for a protocol that might carry further requests.
    pub(crate) opens_tunnel: bool,
    /// For a push that is screened, the refs that have passed.
    pub(crate) refs: Option<Vec<String>>,
}

/// A request's place in the register, until it is dropped.
pub(crate) struct Running {
    handle: Arc<FlowHandle>,
    serial: u64,
}

/// Whether the TLS of this host must be terminated.
pub(crate) fn is_inspected(flow: &Flow, name: &Hostname) -> bool {
    let inspects = flow.judge(|judge| Ok(judge.inspects(name, flow.destination.port())));
    inspects.unwrap_or(false) || flow.sandbox.has_secret_for(name)
}

/// Whether rules for requests close this port of the host to all but TLS and HTTP. Not all do: a
/// `deny` of some path speaks of every port, and leaves SSH alone.
pub(crate) fn bars_opaque(judge: &Judge, name: &Hostname, port: u16) -> bool {
    let is_bar = |denial: Decision| matches!(denial.reason, Reason::Restricted | Reason::Ceiling);
    judge.inspects(name, port) && judge.name(name, port, Protocol::Tcp).is_err_and(is_bar)
}

impl Inspection {
    /// Refuses a connection that could carry requests to an inspected host unread.
    pub(crate) fn check_destination(
        &self,
        sandbox: &Sandbox,
        judge: &Judge,
        claim: &Destination,
    ) -> Result<(), Decision> {
        let port = claim.address.port();
        let is_inspected = |name: &Hostname| {
            if self.is_web {
                judge.inspects(name, port) || sandbox.has_secret_for(name)
            } else {
                bars_opaque(judge, name, port)
            }
        };
        let name = claim.route.name();
        if self.is_web && !self.is_read && name.is_some_and(is_inspected) {
            return Err(Reason::Restricted.into());
        }
        if self.is_web && !matches!(claim.route, Route::Address { .. }) {
            return Ok(());
        }
        // With no name, or one that is not this address's, a server answers as whoever lives there.
        let residents = sandbox.names_for(claim.address.ip());
        let names_a_resident = self.is_web && name.is_some_and(|name| residents.contains(name));
        if !names_a_resident && residents.iter().any(is_inspected) {
            return Err(Reason::Restricted.into());
        }
        Ok(())
    }

    /// Fails if any request under way would now be refused.
    pub(crate) fn check_requests(&self, judge: &Judge) -> Result<(), Decision> {
        self.running.values().try_for_each(|asked| asked.check(judge))
    }
}

impl Running {
    /// Judges a request and registers it. There is no passage if no rule speaks of requests.
    pub(crate) fn admit(
        flow: &Flow,
        mut asked: Asked,
    ) -> Result<(Self, Option<RequestDecision>), Decision> {
        let handle = Arc::clone(flow.handle());
        let mut inspection = flow.handle().inspection();
        let request_decision = flow.judge(|judge| asked.request_decision(judge))?;
        asked.refs = request_decision.as_ref().and_then(|it| it.push.as_ref()).map(|_| Vec::new());
        inspection.serial += 1;
        let serial = inspection.serial;
        inspection.running.insert(serial, asked);
        Ok((Self { handle, serial }, request_decision))
    }

    /// Notes the refs of a push, and judges them anew: the terms may have changed while they came.
    pub(crate) fn pushes(&self, flow: &Flow, refs: Vec<String>) -> Result<(), Decision> {
        let mut inspection = self.handle.inspection();
        let asked = inspection.running.get_mut(&self.serial).ok_or(Reason::NoRule)?;
        asked.refs = Some(refs);
        flow.judge(|judge| asked.check(judge))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.handle.inspection().running.remove(&self.serial);
    }
}

impl Asked {
    fn request_decision(&self, judge: &Judge) -> Result<Option<RequestDecision>, Decision> {
        if !judge.inspects(&self.name, self.port) {
            return Ok(None);
        }
        if self.opens_tunnel {
            return Err(Reason::Restricted.into());
        }
        let overrides: Vec<_> = self.overrides.iter().map(String::as_str).collect();
        let target = target::for_rules(&self.target).ok_or(Reason::MalformedRequest)?;
        let (path, query) = target.split_once('?').unzip();
        let (method, path) = (self.method.as_str(), path.unwrap_or(&target));
        let request = Request { method, path, query, overrides: &overrides };
        judge.request(&self.name, self.port, self.spoken, &request).map(Some)
    }

    fn check(&self, judge: &Judge) -> Result<(), Decision> {
        let Some(allowed) =
            self.request_decision(judge)?.and_then(|request_decision| request_decision.push)
        else {
            return Ok(());
        };
        match &self.refs {
            Some(refs) if refs.iter().all(|name| allowed.allows(name)) => Ok(()),
            Some(_) | None => Err(Reason::GitRef.into()),
        }
    }
}
