//! Holds a whole body in memory, within what its sandbox and the host may spend on that.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes};
use outgate_policy::Reason;
use tokio::time::timeout;

use super::Refusal;

/// The bytes of bodies that the worker holds for one sandbox.
#[derive(Clone, Default)]
pub(crate) struct BodyMemory(Arc<AtomicUsize>);

/// A part of a sandbox's [`BodyMemory`], given back when dropped.
pub(crate) struct Reservation {
    memory: BodyMemory,
    own: usize,
    /// How much of `own` came from the pool that all sandboxes share.
    pooled: usize,
}

/// Bytes that count against a sandbox's [`BodyMemory`] for as long as any of them is held.
pub(crate) struct HeldBytes {
    bytes: Vec<u8>,
    reservation: Reservation,
}

/// Why a body cannot be held.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum HoldError {
    #[error("a body that is read whole may have {} MiB", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error("too many large bodies are being read at once; try again")]
    NoMemory,
    #[error("the body did not arrive within {} s", DEADLINE.as_secs())]
    Late,
    #[error("the body broke off, or has trailers")]
    Broken,
}

impl BodyMemory {
    /// Reads `body` to its end. A declared length past the limit is refused before any is read.
    pub(crate) async fn read<B>(&self, body: &mut B) -> Result<Bytes, HoldError>
    where
        B: Body<Data = Bytes> + Unpin,
    {
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if declared > MAX_BODY_BYTES {
            return Err(HoldError::TooLarge);
        }
        let mut held = self.buffer();
        let read = async {
            while !body.is_end_stream()
                && let Some(frame) = body.frame().await
            {
                let chunk = frame.ok().and_then(|frame| frame.into_data().ok());
                held.extend_within(&chunk.ok_or(HoldError::Broken)?, declared)?;
            }
            Ok(())
        };
        timeout(DEADLINE, read).await.map_err(|_| HoldError::Late)??;
        Ok(held.into_bytes())
    }

    pub(crate) fn copy(&self, bytes: &[u8]) -> Result<Bytes, HoldError> {
        let mut held = self.buffer();
        held.extend_within(bytes, bytes.len())?;
        Ok(held.into_bytes())
    }

    pub(crate) fn buffer(&self) -> HeldBytes {
        HeldBytes { bytes: Vec::new(), reservation: self.reservation() }
    }

    /// An empty reservation.
    pub(crate) fn reservation(&self) -> Reservation {
        Reservation { memory: self.clone(), own: 0, pooled: 0 }
    }

    fn give_back(&self, bytes: usize, pooled: usize) {
        self.0.fetch_sub(bytes, Ordering::Relaxed);
        if pooled > 0 {
            POOL.fetch_sub(pooled, Ordering::Relaxed);
        }
    }
}

impl Reservation {
    pub(crate) fn grow(&mut self, bytes: usize) -> Result<(), HoldError> {
        let used = self.memory.0.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let pooled = used.saturating_sub(ASSURED_BYTES).min(bytes);
        let is_pool_spent =
            pooled > 0 && POOL.fetch_add(pooled, Ordering::Relaxed) + pooled > MAX_POOL_BYTES;
        if used > MAX_SANDBOX_BYTES || is_pool_spent {
            self.memory.give_back(bytes, pooled);
            return Err(HoldError::NoMemory);
        }
        (self.own, self.pooled) = (self.own + bytes, self.pooled + pooled);
        Ok(())
    }

    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        let freed = self.own.saturating_sub(bytes);
        let pooled = self.pooled.min(freed);
        self.memory.give_back(freed, pooled);
        (self.own, self.pooled) = (self.own - freed, self.pooled - pooled);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.give_back(self.own, self.pooled);
    }
}

impl HeldBytes {
    pub(crate) fn extend(&mut self, more: &[u8]) -> Result<(), HoldError> {
        self.extend_within(more, 0)
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Memory is taken as bytes arrive, so that declaring a length costs the others nothing.
    fn extend_within(&mut self, more: &[u8], declared: usize) -> Result<(), HoldError> {
        let (length, capacity) = (self.bytes.len() + more.len(), self.bytes.capacity());
        if length > MAX_BODY_BYTES {
            return Err(HoldError::TooLarge);
        }
        if length > capacity {
            let most = if length <= declared { declared } else { MAX_BODY_BYTES };
            let wanted = (2 * length).min(most);
            self.reservation.grow(wanted - capacity)?;
            self.bytes.reserve_exact(wanted - self.bytes.len());
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for HeldBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<HoldError> for Refusal {
    fn from(error: HoldError) -> Self {
        let reason = match error {
            HoldError::TooLarge => Reason::BodySize,
            HoldError::NoMemory => Reason::BodyMemory,
            HoldError::Late | HoldError::Broken => Reason::MalformedRequest,
        };
        Self::new(reason, error.to_string())
    }
}

/// What all sandboxes hold beyond [`ASSURED_BYTES`] each.
static POOL: AtomicUsize = AtomicUsize::new(0);

/// Model APIs take requests of 20 to 50 MB, images included.
const MAX_BODY_BYTES: usize = 64 << 20;
/// A sandbox has this much whatever the others hold. It is several requests with a full context.
const ASSURED_BYTES: usize = 8 << 20;
/// The largest body, compressed, inflated and parsed, or several large ones.
const MAX_SANDBOX_BYTES: usize = 256 << 20;
const MAX_POOL_BYTES: usize = 512 << 20;
/// The largest body arrives in this time at a `bandwidth` of 250 kB/s.
const DEADLINE: Duration = Duration::from_secs(300);
