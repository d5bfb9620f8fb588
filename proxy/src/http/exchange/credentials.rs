//! The steps of an exchange that concern secrets: a signature is checked, and the values go in.

use hyper::body::Bytes;
use hyper::{Request, Response};
use jiff::Timestamp;
use outgate_policy::{Hostname, Protocol, Reason};

use super::Exchange;
use crate::http::abandoned::UnlessAbandoned;
use crate::http::upload::Upload;
use crate::message::{Body, Refusal};
use crate::secrets::{AppliedSecrets, Signature, UncheckedSignature};

impl Exchange<'_> {
    /// Checks a request to a secret's host for an AWS signature, before anything has changed it.
    pub(super) async fn check_signature(
        &self,
        name: &Hostname,
        spoken: Protocol,
        request: Request<Upload>,
    ) -> Result<(Request<Upload>, Option<Box<Signature>>), Refusal> {
        let (sandbox, (head, mut upload)) = (&self.flow.sandbox, request.into_parts());
        let unchecked = UncheckedSignature::of(&sandbox.config.load().secrets, name, &head)?;
        let Some(unchecked) = unchecked else {
            return Ok((Request::from_parts(head, upload), None));
        };
        let body = match unchecked.needs_body(&head) {
            true => upload.read_whole(&sandbox.bodies).await?,
            false => Bytes::new(),
        };
        let is_quick = body.len() <= QUICK_BYTES;
        let check = move || (unchecked.check(&head, &body, Timestamp::now()), head);
        let (checked, head) = if is_quick { check() } else { sandbox.in_background(check).await? };
        let signature = checked?.map(Box::new);
        if signature.is_some() && spoken != Protocol::Tls {
            return Err(Refusal::new(Reason::BadSignature, "a request is signed only over HTTPS"));
        }
        Ok((Request::from_parts(head, upload), signature))
    }

    pub(super) fn apply_secrets(
        &mut self,
        name: Option<&Hostname>,
        spoken: Protocol,
        signature: Option<Box<Signature>>,
        mut request: Request<Body>,
    ) -> Result<Request<Body>, Box<Response<Body>>> {
        if self.was_held.get() {
            request = request.map(|body| UnlessAbandoned::wrap(body, self.client));
        }
        let (sandbox, is_tls) = (&self.flow.sandbox, spoken == Protocol::Tls);
        let secrets = &sandbox.config.load().secrets;
        if secrets.is_empty() {
            return Ok(request);
        }
        let signature = signature.map(|it| *it);
        let applied =
            AppliedSecrets::new(secrets, &sandbox.issued, name, is_tls, signature, request);
        let (applied, request) = applied.map_err(|reason| self.refuse(&reason.into()))?;
        self.applied = Some(Box::new(applied));
        Ok(request)
    }
}

/// Hashing and searching so much takes a few milliseconds at most.
const QUICK_BYTES: usize = 256 << 10;
