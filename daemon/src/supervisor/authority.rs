//! The supervisor's part in inspection: who must trust the CA, and when it is read again.

use std::os::fd::AsFd;

use outgate_api::control::Bundle;
use outgate_api::worker::ToWorker;

use super::Supervisor;
use crate::error::{Error, Refusal, Step};
use crate::sandbox::Sandbox;

impl Supervisor {
    /// The CA's certificates. The CA is made now if there is none.
    pub(crate) fn bundle(&self) -> Result<Bundle, Refusal> {
        Ok(self.authority.bundle()?)
    }

    /// The same, if the sandbox needs them.
    pub(crate) fn bundle_for(&self, name: &str) -> Result<Option<Bundle>, Refusal> {
        self.is_inspected(self.sandbox(name)?).then(|| self.bundle()).transpose()
    }

    /// A new line to the authority makes the worker forget the leaves and roots of the old.
    pub(super) async fn reload_authority(&mut self) -> Result<(), Error> {
        self.authority.reload()?;
        let socket = self.authority.listen().step("connect the worker to the CA")?;
        self.tell_with(&ToWorker::Authority, &[socket.as_fd()]).await;
        Ok(())
    }

    fn is_inspected(&self, sandbox: &Sandbox) -> bool {
        sandbox.effective.policy.inspects_anything()
            || !sandbox.facts.attachment.secrets.is_empty()
            || self.ceiling().is_some_and(|ceiling| ceiling.inspects_anything())
    }
}
