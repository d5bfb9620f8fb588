//! A Java trust store, in the JKS format that every version reads. The host needs no `keytool`.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

/// That of every JDK's own store. It guards nothing.
pub(super) const PASSWORD: &str = "changeit";

/// A store that trusts each of `certificates`.
#[expect(clippy::cast_possible_truncation, reason = "the files that they come from are small")]
pub(super) fn encode(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    let number = |number: usize| (number as u32).to_be_bytes();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut store = [MAGIC, number(VERSION), number(certificates.len())].concat();
    for (index, der) in certificates.iter().enumerate() {
        store.extend(number(TRUSTED_CERTIFICATE));
        store.extend(text(&format!("root-{index}")));
        // When it was added.
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend(number(der.len()));
        store.extend_from_slice(der);
    }

    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    PASSWORD.encode_utf16().for_each(|unit| checksum.update(&unit.to_be_bytes()));
    checksum.update(SALT);
    checksum.update(&store);
    store.extend_from_slice(checksum.finish().as_ref());
    store
}

const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const VERSION: usize = 2;
const TRUSTED_CERTIFICATE: usize = 2;
/// Fixed by the format.
const SALT: &[u8] = b"Mighty Aphrodite";
