//! An NSS certificate database, for the builds of Chromium that read no policy: the headless shell,
//! which Playwright starts by default, and older versions. The host needs no `certutil`.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;
use x509_parser::parse_x509_certificate;

use super::sqlite::{self, Value};
use super::{is_mounted, is_trusting, root_of};
use crate::process::Init;
use crate::{SandboxSpec, files};

pub(super) const DATABASE: &str = "/etc/ssl/outgate/nssdb/cert9.db";

/// A database in which each of `authorities` may vouch for servers.
pub(super) fn database(authorities: &[CertificateDer<'_>]) -> Vec<u8> {
    let columns: Vec<u32> = ATTRIBUTES.iter().flat_map(|&(first, last)| first..=last).collect();
    let names: String = columns.iter().map(|attribute| format!(", a{attribute:x}")).collect();
    let objects = authorities.iter().filter_map(|der| objects(der)).flatten();
    let rows = objects.zip(1..).map(|(object, id)| {
        let value = |column: &u32| {
            let found = object.iter().find(|(attribute, _)| attribute == column);
            found.map_or(Value::Null, |(_, bytes)| Value::Blob(bytes.clone()))
        };
        [Value::Integer(id)].into_iter().chain(columns.iter().map(value)).collect()
    });
    sqlite::one_table("nssPublic", &format!("id{names}"), rows)
}

/// Has the user's own database, which is all that Chromium opens, load [`DATABASE`] too.
///
/// The home is then no longer empty, which `git clone URL .` minds. So this waits until a host is
/// inspected, and is left out where no Chromium can run.
pub(crate) async fn link_from_home(spec: &SandboxSpec, init: &Init) {
    let has_nss = || {
        let root = root_of(spec);
        root.is_ok_and(|root| LIBRARIES.iter().any(|path| root.inode(path.as_ref()).is_some()))
    };
    if !is_trusting(spec) || !(spec.user.uid == 0 || has_nss()) {
        return;
    }
    let env = super::environment(spec, false);
    let given = env.iter().find(|(name, _)| name == "HOME");
    let home = given.map_or(&*spec.home, |(_, home)| home.as_ref());
    // What is in a mount is the host's.
    if !is_mounted(spec, &home.join(MODULE_LIST)) {
        files::offer(init, home, MODULE_LIST.as_ref(), MODULES.as_bytes()).await;
    }
}

/// The type and the value of a PKCS #11 attribute.
type Attribute = (u32, Vec<u8>);

/// The PKCS #11 objects of one certificate: itself, and the trust in it.
fn objects(der: &[u8]) -> Option<[Vec<Attribute>; 2]> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    let serial = certificate.raw_serial();
    let serial = [&[DER_INTEGER, u8::try_from(serial.len()).ok()?], serial].concat();
    let sha1 = digest(&SHA1_FOR_LEGACY_USE_ONLY, der).as_ref().to_vec();
    let number = |number: u32| number.to_be_bytes().to_vec();
    let common = [
        (CKA_TOKEN, vec![1]),
        (CKA_PRIVATE, vec![0]),
        (CKA_MODIFIABLE, vec![0]),
        (CKA_LABEL, format!("Outgate {}", hex::encode(&sha1)).into()),
        (CKA_ISSUER, certificate.issuer().as_raw().into()),
        (CKA_SERIAL_NUMBER, serial),
    ];
    let itself = [
        (CKA_CLASS, number(CKO_CERTIFICATE)),
        (CKA_CERTIFICATE_TYPE, number(CKC_X_509)),
        (CKA_SUBJECT, certificate.subject().as_raw().into()),
        (CKA_ID, sha1.clone()),
        (CKA_VALUE, der.into()),
    ];
    let trust = [
        (CKA_CLASS, number(CKO_NSS_TRUST)),
        (CKA_CERT_SHA1_HASH, sha1),
        (CKA_TRUST_SERVER_AUTH, number(CKT_NSS_TRUSTED_DELEGATOR)),
        (CKA_TRUST_CLIENT_AUTH, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (CKA_TRUST_CODE_SIGNING, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (CKA_TRUST_EMAIL_PROTECTION, number(CKT_NSS_MUST_VERIFY_TRUST)),
        (CKA_TRUST_STEP_UP_APPROVED, vec![0]),
    ];
    Some([[&common[..], &itself].concat(), [&common[..], &trust].concat()])
}

/// In the home.
const MODULE_LIST: &str = ".pki/nssdb/pkcs11.txt";
const MODULES: &str = "library=
name=NSS Internal PKCS #11 Module
NSS=Flags=internal,critical trustOrder=75 cipherOrder=100

library=libsoftokn3.so
name=Outgate
parameters=configdir='sql:/etc/ssl/outgate/nssdb' flags=readOnly,noKeyDB,noModDB

";
const LIBRARIES: [&str; 4] = [
    "/usr/lib/x86_64-linux-gnu/libnss3.so",
    "/usr/lib/aarch64-linux-gnu/libnss3.so",
    "/usr/lib64/libnss3.so",
    "/usr/lib/libnss3.so",
];

/// The ranges of attributes that `certutil` gives a column. A query for any other fails.
#[rustfmt::skip]
const ATTRIBUTES: &[(u32, u32)] = &[
    (0x0, 0x3), (0x10, 0x12), (0x80, 0x8b), (0x90, 0x90), (0x100, 0x10c), (0x110, 0x111),
    (0x120, 0x129), (0x130, 0x134), (0x160, 0x166), (0x170, 0x170), (0x180, 0x181), (0x200, 0x202),
    (0x210, 0x210), (0x300, 0x302), (0x400, 0x406), (0x480, 0x482), (0x500, 0x503),
    (0x4000_0211, 0x4000_0212), (0x8000_0001, 0x8000_0001), (0xce53_4351, 0xce53_4358),
    (0xce53_4364, 0xce53_4369), (0xce53_4373, 0xce53_4374), (0xce53_6351, 0xce53_6360),
    (0xce53_63b4, 0xce53_63b5), (0xd5a0_db00, 0xd5a0_db00),
];

const DER_INTEGER: u8 = 2;
const CKA_CLASS: u32 = 0x0;
const CKA_TOKEN: u32 = 0x1;
const CKA_PRIVATE: u32 = 0x2;
const CKA_LABEL: u32 = 0x3;
const CKA_VALUE: u32 = 0x11;
const CKA_CERTIFICATE_TYPE: u32 = 0x80;
const CKA_ISSUER: u32 = 0x81;
const CKA_SERIAL_NUMBER: u32 = 0x82;
const CKA_SUBJECT: u32 = 0x101;
const CKA_ID: u32 = 0x102;
const CKA_MODIFIABLE: u32 = 0x170;
const CKA_TRUST_SERVER_AUTH: u32 = 0xce53_6358;
const CKA_TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
const CKA_TRUST_CODE_SIGNING: u32 = 0xce53_635a;
const CKA_TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
const CKA_TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
const CKA_CERT_SHA1_HASH: u32 = 0xce53_63b4;
const CKC_X_509: u32 = 0;
const CKO_CERTIFICATE: u32 = 1;
const CKO_NSS_TRUST: u32 = 0xce53_4353;
const CKT_NSS_TRUSTED_DELEGATOR: u32 = 0xce53_4352;
const CKT_NSS_MUST_VERIFY_TRUST: u32 = 0xce53_4353;
