//! Making certificates. They carry every extension that RFC 5280 asks for, as strict clients check.

use std::io;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::authority::SigningReply;
use outgate_api::control::{self, Bundle};
use outgate_common::random;
use outgate_policy::Hostname;
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use time::OffsetDateTime;
use x509_parser::certificate::X509Certificate;
use x509_parser::parse_x509_certificate;

use crate::error::{Error, Step};

/// A bundle, with the key of one of its certificates.
pub(super) struct Signer {
    issuer: Issuer<'static, KeyPair>,
    /// What links a leaf to a root, if we are not one.
    intermediates: Vec<Vec<u8>>,
    expires: OffsetDateTime,
    bundle: Bundle,
}

impl Signer {
    /// Checks that the certificate of `key` can sign now. Of several, the longest-lived is taken.
    pub(super) fn new(certificates: &[CertificateDer<'_>], key: KeyPair) -> Result<Self, String> {
        let all = certificates.iter().map(|der| parse_x509_certificate(der).map(|(_, it)| it));
        let all = all.collect::<Result<Vec<_>, _>>().map_err(|_| MALFORMED)?;
        let own = all
            .iter()
            .filter(|it| *it.public_key().subject_public_key.data == *key.public_key_raw())
            .max_by_key(|it| (it.validity().is_valid(), it.validity().not_after))
            .ok_or("none of them belongs to the key")?;
        check(own).map_err(|problem| format!("{:?} {problem}", own.subject().to_string()))?;

        let is_root = |it: &X509Certificate| it.subject().as_raw() == it.issuer().as_raw();
        let path = std::iter::successors(Some(own), |below| {
            all.iter().find(|it| it.subject().as_raw() == below.issuer().as_raw())
        });
        let intermediates = path.take(all.len()).take_while(|it| !is_root(it));
        let signer = Self {
            issuer: Issuer::from_ca_cert_der(&own.as_raw().into(), key).map_err(|_| ODD_NAME)?,
            intermediates: intermediates.map(|it| it.as_raw().into()).collect(),
            expires: own.validity().not_after.to_datetime(),
            bundle: describe(&all, own),
        };

        // rcgen writes the issuer's name anew, and clients compare it byte for byte.
        let sample = CertificateParams::default().signed_by(signer.issuer.key(), &signer.issuer);
        let sample = sample.map_err(|error| format!("the key cannot sign: {error}"))?;
        let (_, sample) = parse_x509_certificate(sample.der()).map_err(|_| ODD_NAME)?;
        if sample.issuer().as_raw() != own.subject().as_raw() {
            return Err(ODD_NAME.into());
        }
        Ok(signer)
    }

    pub(super) fn bundle(&self) -> &Bundle {
        &self.bundle
    }

    /// A chain that makes the holder of `key` a server for `name`, and nothing else.
    pub(super) fn sign(&self, name: &Hostname, key: &[u8], now: OffsetDateTime) -> SigningReply {
        if now >= self.expires {
            return Err("the gateway's CA has expired".into());
        }
        let sign = || {
            let mut params =
                CertificateParams::new([name.to_string()]).map_err(io::Error::other)?;
            params.distinguished_name = subject(name.as_str());
            // One key serves every name, so rcgen's own serial, a hash of the key, would repeat.
            params.serial_number = Some(random::bytes::<16>().to_vec().into());
            params.not_before = now - BACKDATING;
            params.not_after = self.expires.min(now + LEAF_LIFETIME);
            params.is_ca = IsCa::ExplicitNoCa;
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            params.signed_by(&Point(key), &self.issuer).map_err(io::Error::other)
        };
        let leaf = sign().map_err(|error| format!("the gateway's CA cannot sign: {error}"))?;
        Ok([&[leaf.der().to_vec()], self.intermediates.as_slice()].concat())
    }
}

/// A new root that can sign leaves alone, and its key.
pub(super) fn generate() -> Result<(Certificate, KeyPair), Error> {
    let generate = || {
        let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
        // Clients look an issuer up by name, so two in one bundle must not share theirs.
        params.distinguished_name =
            subject(&format!("Outgate CA {}", hex::encode(random::bytes::<4>())));
        params.not_before = now - BACKDATING;
        params.not_after = now + CA_LIFETIME;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key =
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(io::Error::other)?;
        io::Result::Ok((params.self_signed(&key).map_err(io::Error::other)?, key))
    };
    generate().step("generate a CA")
}

fn check(certificate: &X509Certificate) -> Result<(), String> {
    let validity = certificate.validity();
    if !certificate.is_ca() {
        Err("is not a CA: it lacks basicConstraints=CA:TRUE".into())
    } else if certificate.key_usage().ok().flatten().is_some_and(|it| !it.value.key_cert_sign()) {
        Err("may not sign: its keyUsage lacks keyCertSign".into())
    } else if !validity.is_valid() {
        Err(format!("is valid only from {} to {}", validity.not_before, validity.not_after))
    } else {
        Ok(())
    }
}

/// Written anew from the certificates, so that a key in the same file stays behind.
fn describe(all: &[X509Certificate], own: &X509Certificate) -> Bundle {
    let encode = |it: &X509Certificate| {
        let unix = EncodeConfig::new().set_line_ending(LineEnding::LF);
        pem::encode_config(&Pem::new("CERTIFICATE", it.as_raw()), unix)
    };
    let describe = |it: &X509Certificate| control::Certificate {
        subject: it.subject().to_string(),
        sha256: hex::encode(Sha256::digest(it.as_raw())),
        expires: Timestamp::from_second(it.validity().not_after.timestamp())
            .unwrap_or(Timestamp::MAX),
        signs: it.as_raw() == own.as_raw(),
    };
    Bundle {
        pem: all.iter().map(encode).collect(),
        certificates: all.iter().map(describe).collect(),
    }
}

fn subject(common_name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::OrganizationName, "Outgate");
    if common_name.len() <= MAX_COMMON_NAME {
        subject.push(DnType::CommonName, common_name);
    }
    subject
}

/// The worker's public key. It is copied into the leaf, and never parsed here.
struct Point<'a>(&'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

const MALFORMED: &str = "a certificate is malformed";
const ODD_NAME: &str = "the subject of the one that signs cannot be copied into leaves; \
    it must name each attribute once, so not two of DC or OU";
/// What a leaf is worth to someone who steals the worker's key.
const LEAF_LIFETIME: Duration = Duration::from_hours(24);
/// A guest that is restored from a snapshot may have a slow clock.
const BACKDATING: Duration = Duration::from_hours(24);
/// Ten years.
const CA_LIFETIME: Duration = Duration::from_hours(3650 * 24);
/// RFC 5280's bound. Clients go by the alternative name.
const MAX_COMMON_NAME: usize = 64;
