//! Which TLS servers to believe, what to say when a handshake fails, and who we are as a server. The
//! proxy, the exporters, image pulls and our listeners all use this.

mod certificate;
mod explain;
mod fingerprint;
mod identity;
mod verifier;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;

pub use self::explain::{Flaw, Rejection, cause, describe, explain};
pub use self::fingerprint::{Fingerprint, InvalidFingerprint};
pub use self::identity::{certificates, server_config};
pub use self::verifier::Verifier;

/// The cryptography of every handshake. rustls would put P-384 first, which takes a millisecond.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is our one backend")]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
});
