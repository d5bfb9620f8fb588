//! A journal of thirteen records, certificates, and the exporter's command line.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use outgate_lab::Namespace;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{OUTGATE, Result};

pub(super) struct Rig {
    pub(super) network: Namespace,
    folder: TempDir,
}

/// How an export ended.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) succeeded: bool,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

impl Rig {
    pub(super) fn new() -> Result<Self> {
        let rig = Self { network: Namespace::new()?, folder: TempDir::new()? };
        fs::create_dir(rig.path("audit"))?;
        rig.write(&format!("audit/{SEGMENT}"), JOURNAL)?;
        rig.write("token", &format!("{TOKEN}\n"))?;
        Ok(rig)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(super) fn write(&self, name: &str, content: &str) -> Result<()> {
        Ok(fs::write(self.path(name), content)?)
    }

    /// Runs `log export --to ARGUMENTS`, in the rig's folder.
    pub(super) fn export(&self, arguments: &str) -> Result<Run> {
        let command = self.network.command(OUTGATE).args(["log", "export", "--to"]);
        let command = command.args(arguments.split(' ')).arg("--state-dir").arg(self.folder.path());
        let output = command.with(|it| it.env_clear().current_dir(&self.folder)).output()?;
        let (stdout, stderr) = (output.stdout.try_into()?, output.stderr.try_into()?);
        let run = Run { succeeded: output.status.success(), stdout, stderr };
        assert!(!format!("{run:?}").contains(TOKEN), "{run:?}");
        Ok(run)
    }

    /// Exports, and requires that all is delivered.
    pub(super) fn deliver(&self, arguments: &str) -> Result<Run> {
        let run = self.export(arguments)?;
        assert!(run.succeeded && self.refused()?.is_empty(), "{run:?}");
        Ok(run)
    }

    /// Exports, and requires a failure for this reason that sets nothing aside.
    pub(super) fn fail(&self, arguments: &str, reason: &str) -> Result<Run> {
        let run = self.export(&format!("{arguments} --patience 1s"))?;
        assert!(!run.succeeded && run.stderr.contains(reason), "not for {reason:?}: {run:?}");
        assert_eq!(self.refused()?, "");
        Ok(run)
    }

    /// The content of the file of refused records.
    pub(super) fn refused(&self) -> Result<String> {
        let mut folders = vec![self.folder.path().to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let path = entry?.path();
                if path.is_dir() {
                    folders.push(path);
                } else if path.to_string_lossy().contains("refused") {
                    return Ok(fs::read_to_string(path)?);
                }
            }
        }
        Ok(String::new())
    }

    /// Requires that exactly these records are dead letters, for this reason.
    pub(super) fn assert_refused(&self, numbers: &[u64], reason: &str) -> Result<()> {
        let refused = self.refused()?;
        assert_eq!(refused.lines().count(), numbers.len(), "{refused}");
        for (line, number) in refused.lines().zip(numbers) {
            let record = format!("\"seq\":{number},");
            assert!(line.replace('\\', "").contains(&record) && line.contains(reason), "{line}");
            assert!(!line.contains(TOKEN), "{line}");
        }
        Ok(())
    }

    /// Writes `ca.pem`, and `.pem` and `.key` for `server` and `client`.
    pub(super) fn certify(&self) -> Result<()> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "A private CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        self.write("ca.pem", &authority.pem())?;
        for (file, name) in [("server", "127.0.0.1"), ("client", "node.example.test")] {
            let key = KeyPair::generate()?;
            let certificate = CertificateParams::new([name.into()])?.signed_by(&key, &authority)?;
            self.write(&format!("{file}.pem"), &certificate.pem())?;
            self.write(&format!("{file}.key"), &key.serialize_pem())?;
        }
        Ok(())
    }

    /// A server that demands a client certificate.
    pub(super) fn tls_server(&self) -> Result<Arc<ServerConfig>> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.path("ca.pem"))?)?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let chain = vec![CertificateDer::from_pem_file(self.path("server.pem"))?];
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients.build()?)
            .with_single_cert(chain, PrivateKeyDer::from_pem_file(self.path("server.key"))?)?;
        Ok(config.into())
    }
}

pub(super) fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).expect("a line is JSON")).collect()
}

/// The journal's records, but for those with these numbers.
pub(super) fn records_but(numbers: &[u64]) -> Vec<Value> {
    let mut records = parse(JOURNAL);
    records.retain(|record| !numbers.iter().any(|&number| record["seq"] == number));
    records
}

pub(super) const TOKEN: &str = "5ecret-t0ken";
pub(crate) const SEGMENT: &str = "20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl";
pub(crate) const JOURNAL: &str = include_str!(
    "../../../audit/tests/fixtures/v1/20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl"
);
