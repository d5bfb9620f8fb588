//! What a sandbox's sockets may take of the host's kernel.

use crate::host::PortOwner;
use crate::socket::{BufferBudget, DEFAULT_BUFFER_BYTES};

#[derive(Default)]
pub(crate) struct SocketBudget {
    pub(crate) ports: PortOwner,
    pub(crate) buffers: BufferBudget,
}

impl SocketBudget {
    /// Returns the base size of a new flow's socket buffers, when `others` are open beside it.
    pub(crate) fn base_buffer_size(others: usize) -> usize {
        match others {
            ..FULL_SIZE_CONNECTIONS => DEFAULT_BUFFER_BYTES,
            FULL_SIZE_CONNECTIONS..HALF_SIZE_CONNECTIONS => DEFAULT_BUFFER_BYTES / 2,
            HALF_SIZE_CONNECTIONS.. => SMALLEST_BUFFER_BYTES,
        }
    }
}

/// This many of a sandbox's connections start with the kernel's own buffer sizes.
const FULL_SIZE_CONNECTIONS: usize = 128;
/// Up to this many start with at least half of that, which still holds TCP's initial window.
const HALF_SIZE_CONNECTIONS: usize = 512;
/// A smaller buffer holds too few segments for TCP to recover from a loss without a timeout.
const SMALLEST_BUFFER_BYTES: usize = 16 << 10;
