//! What a sandbox's sockets may take of the host's kernel.

#[derive(Default)]
pub(crate) struct SocketBudget {}

impl SocketBudget {
    /// Whether a flow gets small socket buffers, when `others` are open beside it.
    pub(crate) fn is_crowded(&self, others: usize) -> bool {
        others >= ROOMY_CONNECTIONS
    }
}

/// This many of a sandbox's connections may let the kernel grow their buffers to megabytes.
const ROOMY_CONNECTIONS: usize = 128;
