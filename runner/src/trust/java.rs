//! Java's trust stores. Each runtime's own is extended, because a variable that names another makes
//! Java print a line at every start.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;

use super::{MAX_STORE_BYTES, keystore};
use crate::SandboxSpec;
use crate::tree::Tree;
use crate::unprivileged::act_as;

/// For a runtime that is not in the root.
pub(super) const KEYSTORE: &str = "/etc/ssl/outgate/cacerts";

/// The path and the certificates of each store in the root that can be read.
pub(super) fn stores(
    spec: &SandboxSpec,
    root: &Tree,
) -> Vec<(PathBuf, Vec<CertificateDer<'static>>)> {
    // Of the host's own folders, a sandbox has only `/usr`.
    let parents = HOME_PARENTS.iter().filter(|it| spec.rootfs.is_some() || it.starts_with("/usr"));
    let homes = parents.flat_map(|parent| root.list(parent.as_ref()));
    let homes = homes.chain(java_home(spec.image_env()).map(Path::to_owned));
    let own = homes.flat_map(|home| STORES_IN_HOME.map(|store| home.join(store)));

    let mut seen = HashSet::new();
    let read = |path: PathBuf| {
        // A distribution's runtimes link to the system's store.
        if !seen.insert(root.inode(&path)?) && root.is_link(&path) {
            return None;
        }
        let certificates = keystore::certificates(&root.read_bytes(&path, MAX_STORE_BYTES)?);
        (!certificates.is_empty()).then_some((path, certificates))
    };
    SYSTEM_STORES.iter().map(PathBuf::from).chain(own).filter_map(read).collect()
}

/// Adds [`KEYSTORE`] to Java's options, unless the sandbox's Java has one of the [`stores`].
pub(super) fn set_options(spec: &SandboxSpec, root: &Tree, env: &mut BTreeMap<OsString, OsString>) {
    let has_store = |folder: &Path| STORES_IN_HOME.iter().any(|it| folder.join(it).exists());
    let is_runtime = |folder: &Path| match &spec.unprivileged {
        Some(person) => act_as(person, || Ok(has_store(folder))).unwrap_or(false),
        None => has_store(folder),
    };
    let is_brought = java_home(&spec.env[spec.image_env().len()..]).is_some()
        || spec.mounts.iter().any(|mount| is_runtime(&mount.source));
    if is_brought || stores(spec, root).is_empty() {
        let options = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
        options.push(if options.is_empty() { "" } else { " " });
        options.push(format!("-Djavax.net.ssl.trustStore={KEYSTORE}"));
        options.push(format!(" -Djavax.net.ssl.trustStorePassword={}", keystore::PASSWORD));
    }
}

fn java_home(env: &[(OsString, OsString)]) -> Option<&Path> {
    let (_, home) = env.iter().find(|(name, _)| name == "JAVA_HOME")?;
    Some(Path::new(home)).filter(|home| home.is_absolute())
}

/// Debian's and Fedora's.
const SYSTEM_STORES: [&str; 2] =
    ["/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts"];
/// The folders that runtimes are installed in.
const HOME_PARENTS: [&str; 4] = ["/usr/lib/jvm", "/usr/lib64/jvm", "/usr/java", "/opt/java"];
/// Since Java 9, and before.
const STORES_IN_HOME: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];
