//! The CA: where it comes from, who is made to trust it, and how it is rotated.

use std::fs;
use std::os::unix::fs::MetadataExt;

use outgate_lab::Command;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rcgen::{KeyUsagePurpose, date_time_ymd};
use serde_json::Value;

use crate::support::*;
use crate::tools::{PUBLISH_REPOSITORY, prepare, serve_files};

#[test]
fn a_daemon_makes_its_ca_when_first_asked_and_keeps_it_from_all_but_root() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&[])?;
    assert!(!lab.path("state/ca").exists());

    let pem = lab.outgate().arg("ca").read()?;
    assert_eq!(pem, fs::read_to_string(lab.path("state/ca/cert.pem"))?);
    for (path, mode) in [("state/ca", 0o700), ("state/ca/key.pem", 0o600)] {
        let found = fs::metadata(lab.path(path))?;
        assert_eq!((found.uid(), found.mode() & 0o777), (0, mode), "{path}");
    }
    let bundle = bundle(&lab)?;
    assert_eq!((&bundle["pem"], &bundle["certificates"][0]["signs"]), (&json!(pem), &json!(true)));
    assert_eq!(serde_json::from_str::<Value>(&daemon.call("GET", "/v1/ca", "")?.text())?, bundle);

    drop(daemon);
    let _successor = lab.daemon(&[])?;
    assert_eq!(lab.outgate().arg("ca").read()?, pem);
    Ok(())
}

#[test]
fn settings_that_override_a_clients_own_wait_until_something_is_inspected() -> Result<()> {
    let lab = lab()?;
    let show = ["--", "sh", "-c", "echo $GIT_SSL_CAINFO $PIP_CERT $JAVA_TOOL_OPTIONS $(ls -A)"];
    let show = |run: Command| run.arg("--env=PIP_CERT=/mine").args(show).read();
    let inspected = "/etc/ssl/outgate/bundle.pem /mine .pki\n";

    assert_eq!(show(lab.run_inspected().args(["--allow", GOOD]))?, "/mine\n");
    assert_eq!(show(lab.run_inspected().arg(inspecting(&lab)?))?, inspected);
    assert_eq!(show(lab.run_inspected().arg("--ceiling").arg(lab.path(POLICY)))?, inspected);
    assert!(!lab.path("state/ca").exists(), "an on-demand gateway's CA is in memory");
    Ok(())
}

#[test]
fn a_clients_own_authority_is_still_trusted() -> Result<()> {
    let lab = lab()?;
    serve_files(&lab, GOOD)?;
    prepare(&lab, PUBLISH_REPOSITORY)?;
    let own = lab.shared().join("ca.pem");
    let run = |at: &str, script: &str| {
        let run = lab.run_inspected().arg(format!("--mount={}:{at}", own.display()));
        run.args(["--allow", GOOD, "--", "sh", "-ec", script]).read()
    };
    let (repo, head) = (format!("https://{GOOD}/app.git"), "ref: refs/heads/main\n");

    let by_setting = format!(
        "git -c http.sslCAInfo=/own.pem clone -q {repo}
         SSL_CERT_FILE=/own.pem curl -fsS {repo}/HEAD"
    );
    assert_eq!(run("/own.pem", &by_setting)?, head);
    let by_mount = format!("curl -fsS {repo}/HEAD");
    assert_eq!(run("/etc/ssl/certs/ca-certificates.crt", &by_mount)?, head);
    Ok(())
}

#[test]
fn a_ca_that_cannot_be_read_stops_only_a_sandbox_that_needs_it() -> Result<()> {
    let lab = lab()?;
    fs::create_dir_all(lab.path("state/ca"))?;
    let _daemon = lab.daemon(&[])?;
    assert_eq!(script(&lab, "echo ran $SSL_CERT_FILE").read()?, "ran\n");
    let output = lab.run().arg(inspecting(&lab)?).args(["--", "echo", "ran"]).output()?;
    assert_eq!((output.status.code(), &*output.stdout), (Some(125), &b""[..]));
    assert_contains(&String::from_utf8(output.stderr)?, "cert.pem");
    Ok(())
}

#[test]
fn the_systems_roots_stay_trusted_and_java_reads_them_all() -> Result<()> {
    let lab = lab()?;
    let count = "cd /etc/ssl
        for file in outgate/bundle.pem certs/ca-certificates.crt; do grep -c BEGIN $file; done
        keytool -list -keystore outgate/cacerts -storepass changeit | grep -c trustedCertEntry
        keytool -list -cacerts -storepass changeit | grep -c trustedCertEntry";
    let counts = lab.run_inspected().arg(inspecting(&lab)?).args(["--", "sh", "-ec", count]);
    let system = fs::read_to_string("/etc/ssl/certs/ca-certificates.crt")?;
    let roots: std::collections::HashSet<_> = system.split("-----BEGIN").skip(1).collect();
    // The count follows the format's name and version.
    let java = u32::from_be_bytes(fs::read("/etc/ssl/certs/java/cacerts")?[8..12].try_into()?);
    let expected = format!("{}\n", roots.len() + 1).repeat(3) + &format!("{}\n", java + 1);
    assert_eq!(counts.read()?, expected);
    Ok(())
}

#[test]
fn unfit_files_stop_the_start_and_say_why() -> Result<()> {
    let lab = lab()?;
    let (good, other) = (authority("Good", |_| ())?, authority("Other", |_| ())?);
    let leaf = authority("Leaf", |it| it.is_ca = IsCa::ExplicitNoCa)?;
    let expired = authority("Old", |it| it.not_after = date_time_ymd(2001, 1, 1))?;
    let barred = authority("Barred", |it| it.key_usages = vec![KeyUsagePurpose::CrlSign])?;
    let key = |ca: &Authority| ca.key().serialize_pem();
    let refusal = |flags: &[&str]| -> Result<String> {
        let run = lab.outgate().with(|it| it.current_dir(lab.path("")));
        let output = run.arg("run").args(flags).args(["--", "true"]).output()?;
        assert_eq!(output.status.code(), Some(125), "{output:?}");
        Ok(String::from_utf8(output.stderr)?)
    };

    for (certificate, key, complaint) in [
        (good.pem(), key(&other), "none of them belongs to the key"),
        (leaf.pem(), key(&leaf), "is not a CA"),
        (expired.pem(), key(&expired), "is valid only from"),
        (barred.pem(), key(&barred), "lacks keyCertSign"),
        (key(&good), key(&good), "holds no PEM certificate"),
        (good.pem(), good.pem(), "holds no unencrypted PEM key"),
    ] {
        fs::write(lab.path("cert.pem"), certificate)?;
        fs::write(lab.path("key.pem"), key)?;
        assert_contains(&refusal(&["--ca-cert=cert.pem", "--ca-key=key.pem"])?, complaint);
    }
    assert_contains(&refusal(&["--ca-cert=cert.pem"])?, "both --ca-cert and --ca-key");
    assert_contains(&refusal(&["--upstream-ca=typo.pem"])?, "typo.pem: No such file");
    Ok(())
}

#[test]
fn a_key_that_shares_its_file_with_the_certificate_is_never_shown() -> Result<()> {
    let (lab, ca) = (lab()?, authority("Fleet", |_| ())?);
    fs::write(lab.path("both.pem"), ca.key().serialize_pem() + &ca.pem())?;
    fs::write(lab.path("config.yaml"), "ca_cert: both.pem\nca_key: both.pem")?;
    let _daemon = lab.daemon(&[])?;
    assert_eq!(lab.outgate().arg("ca").read()?, ca.pem());
    Ok(())
}

#[test]
fn a_rotation_with_overlap_never_fails_a_sandbox() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let (old, new) = (authority("Old", |_| ())?, authority("New", |_| ())?);
    let supply = |bundle: String, signer: &Authority| {
        fs::write(lab.path("cert.pem"), bundle)?;
        fs::write(lab.path("key.pem"), signer.key().serialize_pem())
    };
    let reload = || lab.outgate().arg("reload").read();
    supply(old.pem(), &old)?;
    let config = "ca_cert: cert.pem\nca_key: key.pem\nupstream_ca: shared/ca.pem";
    fs::write(lab.path("config.yaml"), config)?;
    let _daemon = lab.daemon(&[])?;

    supply(old.pem() + &new.pem(), &old)?;
    reload()?;
    let _sandbox = Created::create(&lab, &[&inspecting(&lab)?])?;
    let issuer = || -> Result<String> {
        let ask = format!("curl -fsSv https://{GOOD}/ 2>&1 >/dev/null | grep issuer:");
        Ok(lab.outgate().args(["exec", BOX, "--", "sh", "-c", &ask]).read()?)
    };
    assert_contains(&issuer()?, "CN=Old");

    supply(old.pem(), &new)?;
    assert_contains(
        &format!("{:#}", anyhow::Error::from(reload().unwrap_err())),
        "certificates stay",
    );
    assert_contains(&issuer()?, "CN=Old");

    supply(old.pem() + &new.pem(), &new)?;
    reload()?;
    assert_contains(&issuer()?, "CN=New");
    let certificates = &bundle(&lab)?["certificates"];
    assert_eq!([&certificates[0]["signs"], &certificates[1]["signs"]], [false, true]);
    Ok(())
}

#[test]
fn an_intermediate_is_sent_along_for_clients_that_trust_only_its_root() -> Result<()> {
    let (lab, root) = (lab()?, authority("Root", |_| ())?);
    lab.site(GOOD)?;
    let signer = CertifiedIssuer::signed_by(params("Below"), KeyPair::generate()?, &root)?;
    fs::write(lab.path("cert.pem"), signer.pem() + &root.pem())?;
    fs::write(lab.path("key.pem"), signer.key().serialize_pem())?;
    fs::write(lab.path("config.yaml"), "ca_cert: cert.pem\nca_key: key.pem")?;

    let fetch = format!("echo \"$ROOT\" > root.pem; curl -fsS --cacert root.pem https://{GOOD}/");
    let run = lab.run_inspected().arg(inspecting(&lab)?).arg(format!("--env=ROOT={}", root.pem()));
    assert_eq!(run.args(["--", "sh", "-c", &fetch]).read()?, greeting(GOOD));
    Ok(())
}

#[test]
fn a_ca_from_openssl_signs_with_each_kind_of_key() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    fs::write(lab.path("config.yaml"), "ca_cert: cert.pem\nca_key: key.pem")?;
    for kind in ["ec -pkeyopt ec_paramgen_curve:P-256", "rsa:2048", "ed25519"] {
        let make = format!(
            "openssl req -x509 -newkey {kind} -nodes -days 2 -subj '/C=SE/O=Example/CN=Fleet' \
             -keyout key.pem -out cert.pem -addext basicConstraints=critical,CA:TRUE,pathlen:0 \
             -addext keyUsage=critical,keyCertSign,cRLSign"
        );
        prepare(&lab, &make)?;
        let run = lab.run_inspected().arg(inspecting(&lab)?);
        let fetched = run.args(["--", "curl", "-fsS", &format!("https://{GOOD}/")]).read()?;
        assert_eq!(fetched, greeting(GOOD), "{kind}");
    }
    Ok(())
}

#[test]
fn a_created_container_trusts_the_ca() -> Result<()> {
    trusts_the_ca(&[])
}

#[test]
fn a_created_gvisor_trusts_the_ca() -> Result<()> {
    trusts_the_ca(&["--runtime=gvisor", "--gvisor-network=host"])
}

#[test]
fn a_created_microvm_trusts_the_ca() -> Result<()> {
    trusts_the_ca(&["--runtime=qemu"])
}

/// A request rule is granted late. curl goes through the variables, and without them through the
/// system's bundle.
fn trusts_the_ca(runtime: &[&str]) -> Result<()> {
    let lab = lab()?;
    share_vm_cache(&lab)?;
    lab.site(GOOD)?;
    let sandbox = Created::create(&lab, runtime)?;
    assert_eq!(sandbox.exec("ls -A; echo $REQUESTS_CA_BUNDLE")?, "\n");
    sandbox.grant_requests()?;
    let fetch = format!("curl -fsS https://{GOOD}/; env -i /usr/bin/curl -fsS https://{GOOD}/");
    assert_eq!(sandbox.exec(&fetch)?, greeting(GOOD).repeat(2));
    let later = "ls .pki/nssdb /etc/chromium/policies/managed; echo $REQUESTS_CA_BUNDLE";
    let later = sandbox.exec(later)?;
    for part in ["pkcs11.txt", "zz-outgate.json", "bundle.pem"] {
        assert_contains(&later, part);
    }
    Ok(())
}

/// The flag for a policy that allows every request to [`GOOD`], and so has it inspected.
pub(crate) fn inspecting(lab: &Lab) -> Result<String> {
    live::write_policy(
        lab,
        lab.path(POLICY),
        format!("allow: [{{host: {GOOD}, http: [{{path: '/**'}}]}}]"),
    )?;
    Ok(format!("--policy={}", lab.path(POLICY).display()))
}

/// A sandbox named [`BOX`], which is removed when this is dropped.
pub(crate) struct Created<'a>(&'a Lab);

impl<'a> Created<'a> {
    pub(crate) fn create(lab: &'a Lab, flags: &[&str]) -> Result<Self> {
        let create = lab.outgate_inspecting().args(["create", "--name", BOX, "--ttl=10m"]);
        create.args(flags).read()?;
        Ok(Self(lab))
    }

    /// What a shell script prints in it.
    pub(crate) fn exec(&self, script: &str) -> Result<String> {
        Ok(self.0.outgate().args(["exec", BOX, "--", "sh", "-ec", script]).read()?)
    }

    /// Grants `GET` requests to [`GOOD`], and so has it inspected.
    pub(crate) fn grant_requests(&self) -> Result<()> {
        let rule = format!("{{host: {GOOD}, http: [{{methods: [GET]}}]}}");
        let output = self.0.outgate().args(["grant", BOX, &rule, "--for=10m"]).output()?;
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        Ok(())
    }
}

impl Drop for Created<'_> {
    fn drop(&mut self) {
        let _ = self.0.outgate().args(["rm", BOX]).output();
    }
}

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str, edit: impl FnOnce(&mut CertificateParams)) -> Result<Authority> {
    let mut params = params(name);
    edit(&mut params);
    Ok(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?)
}

fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn bundle(lab: &Lab) -> Result<Value> {
    Ok(serde_json::from_str(&lab.outgate().args(["ca", "--json"]).read()?)?)
}

const POLICY: &str = "inspecting.yaml";
pub(crate) const BOX: &str = "box";
