//! The steps of an exchange that is a git push: its refs are read, judged and recorded.

use std::rc::Rc;

use hyper::header::EXPECT;
use hyper::{Request, Response};
use outgate_api::denial::Denial;
use outgate_api::record::Event;
use outgate_policy::{Decision, Reason, Refs};

use super::{Exchange, boxed};
use crate::flow::ActiveRequest;
use crate::git::{self, PushSummary, UnjudgedPush};
use crate::hold::Hold;
use crate::http::push_record::PushRecord;
use crate::http::upload::Upload;
use crate::message::Body;
use crate::sandbox::QuotaGuard;

impl<'a> Exchange<'a> {
    /// Reads a push's refs, only for its record.
    pub(super) async fn read_push(
        &mut self,
        mut request: Request<Upload>,
        active: Option<Rc<ActiveRequest>>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let _slot = self.begin_push(&mut request)?;
        let request = git::read_push(request).await;
        let mut request = request.ok_or_else(|| self.refuse(&Reason::MalformedRequest.into()))?;
        self.record_refs(request.body_mut().take_summary()).await?;
        Ok(request.map(|body| boxed(body, active)))
    }

    async fn record_refs(&mut self, summary: PushSummary) -> Result<(), Box<Response<Body>>> {
        let request = self.describe(Event::Request, &Reason::GitRef.into());
        let push = PushRecord::begin(&self.flow.sandbox.journal, request, summary).await;
        self.push = Some(push.map_err(|reason| self.refuse(&reason.into()))?.into());
        Ok(())
    }

    fn begin_push(
        &self,
        request: &mut Request<Upload>,
    ) -> Result<QuotaGuard<'a>, Box<Response<Body>>> {
        // hyper sends "100 Continue" by itself when the list of refs is read.
        request.headers_mut().remove(EXPECT);
        self.flow.sandbox.pushes.take().ok_or_else(|| self.refuse(&Reason::ConnectionLimit.into()))
    }

    pub(super) async fn check_push(
        &mut self,
        mut request: Request<Upload>,
        mut refs: Refs,
        active: Rc<ActiveRequest>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        let _slot = self.begin_push(&mut request)?;
        let push = UnjudgedPush::read(request).await;
        let (named, mut unapproved) = (push.refs().unwrap_or_default(), None);
        if self.flow.sandbox.may_ask() && !named.iter().all(|name| refs.allows(name)) {
            match self.hold_push(&active, &named).await {
                Ok(now) => refs = now.unwrap_or(refs),
                Err(denial) => unapproved = Some(denial),
            }
        }
        match push.check(|name| refs.allows(name)) {
            Ok(mut request) => {
                if let Some(would_deny) = named.iter().find_map(|name| refs.objection(name)) {
                    self.decision = Some(would_deny.clone());
                } else if let Some(decision) = &mut self.decision {
                    let grant = named.iter().find_map(|name| refs.grant_for(name));
                    decision.grant = grant.or(decision.grant.take());
                }
                active.set_refs(self.flow, named).map_err(|it| self.refuse(&it))?;
                self.record_refs(request.body_mut().take_summary()).await?;
                Ok(request.map(|body| boxed(body, Some(active))))
            }
            Err(refused) => {
                let is_asked = unapproved.is_some();
                let entry =
                    self.describe(Event::Request, &unapproved.unwrap_or(refused.reason.into()));
                let entry = self.flow.advise(refused.describe(entry));
                let advice = match is_asked {
                    true => format!("; {}", Denial(&entry)),
                    false => Denial(&entry).advice(),
                };
                self.flow.record_denial(entry);
                Err(Box::new(refused.respond(&advice).await.map(|body| boxed(body, None))))
            }
        }
    }

    /// Waits while a person is asked about a push of `refs`, and returns the refs that may then be pushed.
    async fn hold_push(
        &self,
        active: &ActiveRequest,
        refs: &[String],
    ) -> Result<Option<Refs>, Decision> {
        let Some(request) = active.request() else { return Ok(None) };
        let describe = &|decision: &Decision| self.describe(Event::Request, decision);
        let hold = Hold { flow: self.flow, client: Some(self.client), describe };
        if hold.wait(|judge| request.ask_for_refs(judge, refs)).await? {
            self.was_held.set(true);
        }
        Ok(self.flow.judge(|judge| request.decide(judge))?.and_then(|decision| decision.push))
    }
}
