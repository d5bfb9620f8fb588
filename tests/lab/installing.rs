//! Real package managers install into a sandbox's root, and leave the host as it was.
//!
//! A guest takes seconds to boot, so each runtime's test has one sandbox.

use std::fs;
use std::path::Path;

use tar::EntryType;

use crate::images::build::{Image, Tar};
use crate::support::mirror::Mirror;
use crate::support::*;
use crate::tools::prepare;

#[test]
fn a_container_installs_as_root_and_through_sudo() -> Result<()> {
    let lab = lab()?;
    let sandbox = Workplace::create(&lab, &["--runtime", "container"])?;
    for way in [AS_ROOT, THROUGH_SUDO] {
        sandbox.install_with_apt(way)?;
        sandbox.install_with_npm(way)?;
        assert_eq!(sandbox.exec(USER, &format!("{}-id -u", way.package))?, "0\n");
    }
    Ok(())
}

#[test]
fn gvisor_installs_as_root_and_says_why_sudo_cannot() -> Result<()> {
    let lab = lab()?;
    let sandbox = Workplace::create(&lab, &["--runtime", "gvisor", "--gvisor-network", "host"])?;
    sandbox.install_with_apt(AS_ROOT)?;
    sandbox.install_with_npm(AS_ROOT)?;
    assert_fails(sandbox.exec(USER, "sudo true"), "use --user root");
    Ok(())
}

/// An emulated guest is slow, so each package manager runs once.
#[test]
fn a_microvm_installs_as_root_and_through_sudo() -> Result<()> {
    let lab = lab()?;
    share_vm_cache(&lab)?;
    // `make test-kvm` sets the variable to `firecracker`.
    let runtime = std::env::var("TEST_VMM").unwrap_or("qemu".into());
    let sandbox = Workplace::create(&lab, &["--runtime", &runtime])?;
    sandbox.install_with_apt(THROUGH_SUDO)?;
    sandbox.install_with_npm(AS_ROOT)?;
    assert_eq!(sandbox.exec(USER, &format!("{}-id -u", THROUGH_SUDO.package))?, "0\n");
    Ok(())
}

#[test]
fn an_images_setuid_program_gains_root_unless_the_sandbox_is_read_only() -> Result<()> {
    // Busybox gives a setuid bit's privilege up, so it cannot show one.
    const SOURCE: &str = r#"#include <stdio.h>
        #include <unistd.h>
        int main(void) { printf("%d as %d\n", getuid(), geteuid()); }"#;
    let lab = lab()?;
    fs::write(lab.path("ids.c"), SOURCE)?;
    prepare(&lab, "cc -static -o ids ids.c")?;
    let program = fs::read(lab.path("ids"))?;
    let layer = Tar::new().entry(EntryType::Regular, "ids", &program, |it| it.set_mode(0o4755));
    let image = Image::new(json!({"User": "1000", "Cmd": ["/ids"]}), [layer]);
    let image = image.write(&lab.path("layout"))?;

    let run = || lab.outgate().args(["run", "--image", &image]);
    assert_eq!(run().read()?, "1000 as 0\n");
    assert_eq!(run().arg("--read-only").read()?, "1000 as 1000\n");
    Ok(())
}

/// A way to become root, and the package that is installed that way.
#[derive(Clone, Copy)]
struct Way {
    user: &'static str,
    prefix: &'static str,
    package: &'static str,
}

const AS_ROOT: Way = Way { user: "root", prefix: "", package: "lab-by-root" };
const THROUGH_SUDO: Way = Way { user: USER, prefix: "sudo", package: "lab-by-sudo" };

/// A created sandbox with a writable mount, which can reach a mirror. HTTPS to the mirror is
/// inspected, so it works only for a client that trusts the gateway's CA.
struct Workplace<'a> {
    lab: &'a Lab,
    mirror: Mirror<'a>,
}

impl<'a> Workplace<'a> {
    fn create(lab: &'a Lab, runtime: &[&str]) -> Result<Self> {
        let mirror = Mirror::start(lab, MIRROR)?;
        let (policy, work) = (lab.path("policy.yaml"), lab.path("work"));
        live::write_policy(
            lab,
            &policy,
            format!("allow: [{{host: {MIRROR}, http: [{{methods: [GET]}}]}}]"),
        )?;
        fs::create_dir(&work)?;
        // The lifetime ends it should this process be killed.
        let create = lab.outgate_inspecting().args(["create", "--name", "box", "--ttl", "10m"]);
        let mount = format!("--mount={}:/work:rw", work.display());
        create.args(runtime).arg(mount).arg("--policy").arg(policy).read()?;

        let sandbox = Self { lab, mirror };
        let source = sandbox.mirror.apt_source();
        sandbox.exec(
            "root",
            &format!("rm -f /etc/apt/sources.list.d/*; echo '{source}' > /etc/apt/sources.list"),
        )?;
        Ok(sandbox)
    }

    fn install_with_apt(&self, Way { user, prefix, package }: Way) -> Result<()> {
        self.mirror.publish_deb(package)?;
        let database = fs::read(DATABASE)?;

        let apt = format!("{prefix} apt-get");
        self.exec(user, &format!("{apt} update --error-on=any && {apt} install -y {package}"))?;

        let check = format!("{package}; stat -c '%a %U' /usr/bin/{package}-id /var/lib/{package}");
        let expected = format!("hello from {package}\n4755 root\n755 {package}\n");
        assert_eq!(self.exec(USER, &check)?, expected);
        for file in [format!("{package}.deb"), format!("{package}-data.deb")] {
            assert_eq!(self.mirror.downloads(&file), 1, "{file}");
        }
        assert!(fs::read(DATABASE)? == database, "the host's {DATABASE} changed");
        assert_not_on_host(&format!(
            "/usr/bin/{package} /usr/share/{package} /var/lib/{package} /var/lib/dpkg/info/{package}.list"
        ));
        Ok(())
    }

    fn install_with_npm(&self, Way { user, prefix, package }: Way) -> Result<()> {
        let package = format!("{package}-js");
        self.mirror.publish_npm(&package)?;

        let flags = format!("--no-audit --no-update-notifier --registry https://{MIRROR}/npm/");
        self.exec(user, &format!("{prefix} npm install -g {flags} {package}"))?;

        assert_eq!(self.exec(USER, &package)?, format!("hello from {package}\n"));
        assert_eq!(self.mirror.downloads(&format!("{package}.tgz")), 1);
        let path = format!("/npm/{package}.tgz");
        self.lab.journal().wait_for(&json!({"event": "request", "port": 443, "path": path}))?;
        assert_not_on_host(&self.exec(USER, &format!("command -v {package} | xargs realpath"))?);
        Ok(())
    }

    fn exec(&self, user: &str, script: &str) -> Result<String> {
        let exec = self.lab.outgate().args(["exec", "box", "--user", user]);
        Ok(exec.args(["--", "sh", "-ec", script]).read()?)
    }
}

impl Drop for Workplace<'_> {
    fn drop(&mut self) {
        let _ = self.lab.outgate().args(["rm", "box"]).output();
    }
}

#[track_caller]
fn assert_not_on_host(paths: &str) {
    assert!(paths.starts_with("/usr/"), "nothing was installed in /usr: {paths:?}");
    for path in paths.split_whitespace() {
        assert!(!Path::new(path).exists(), "the host has {path}");
    }
}

const MIRROR: &str = "mirror.example.test";
const USER: &str = "sandbox";
const DATABASE: &str = "/var/lib/dpkg/status";
