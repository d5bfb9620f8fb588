//! Which TLS servers to believe, what to say when a handshake fails, and who we are as a server. The
//! proxy, the exporters, image pulls and our listeners all use this.

mod certificate;
mod explain;
mod fingerprint;
mod identity;
mod verifier;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

pub use self::explain::{Flaw, Rejection, cause, describe, explain};
pub use self::fingerprint::{Fingerprint, InvalidFingerprint};
pub use self::identity::{certificates, server_config};
pub use self::verifier::Verifier;

/// The cryptography of every handshake.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is our one backend")]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
