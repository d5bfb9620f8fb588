//! What one flow's sockets take of the host's kernel.

use std::sync::Arc;

use crate::sandbox::SandboxState;

pub(crate) struct FlowSockets {
    /// The sandbox has so many connections that this one gets small socket buffers.
    pub(crate) crowded: bool,
}

impl FlowSockets {
    /// `others` is the number of the sandbox's other open flows.
    pub(super) fn new(sandbox: &Arc<SandboxState>, others: usize) -> Self {
        Self { crowded: sandbox.sockets.is_crowded(others) }
    }
}
