//! A private dockerd on the lab's host.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;

use outgate_lab::Command;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::Value;

use super::{Context, Lab, Result, assert_contains, json, wait_until};

/// Gives the calling test's thread, and what it starts, its own `/run`, `/opt` and `/etc`.
pub(crate) fn private_mounts() -> Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: only unsharing the descriptor table is unsafe, and that stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    for folder in ["/run", "/opt"] {
        mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=755")?;
    }
    ["/run/etc", "/run/work"].into_iter().try_for_each(fs::create_dir)?;
    let layers = c"lowerdir=/etc,upperdir=/run/etc,workdir=/run/work";
    mount("overlay", "/etc", "overlay", MountFlags::empty(), layers)?;
    // It may be a link into the `/run` that is now hidden.
    let _ = fs::remove_file("/etc/resolv.conf");
    Ok(fs::write("/etc/resolv.conf", format!("nameserver {}\n", Lab::RESOLVER))?)
}

/// It has a pid namespace of its own, so its containers end with it, and it ends with the test.
pub(crate) struct Engine<'a> {
    lab: &'a Lab,
    child: Child,
    cgroup: String,
}

impl<'a> Engine<'a> {
    /// Starts it, after [`private_mounts`], with the image `box`: busybox alone.
    pub(crate) fn start(lab: &'a Lab) -> Result<Self> {
        let engine = Self::boot(lab, &json!({}))?;
        let import = "mkdir -p /run/box/bin && cd /run/box && cp \"$(command -v busybox)\" bin &&
            for applet in sh sleep wget; do ln -s busybox bin/$applet; done &&
            tar c . | docker import - box";
        tool(lab, "sh").args(["-ec", import]).read()?;
        Ok(engine)
    }

    /// Starts it with this `daemon.json`. Of an earlier engine it finds only what a reboot leaves.
    pub(crate) fn boot(lab: &'a Lab, config: &Value) -> Result<Self> {
        wait_until("the last engine's state go", || {
            UnixStream::connect("/run/docker.sock").is_err()
                && (fs::remove_dir_all("/run/boot").is_ok() || !Path::new("/run/boot").exists())
        })?;
        fs::create_dir("/run/boot")?;
        let cgroup = lab.path("").file_name().context("no name")?.display().to_string();
        fs::write("/run/daemon.json", config.to_string())?;
        let log = File::create(lab.path("dockerd.log"))?;
        let child = tool(lab, "setpriv")
            .args(
                "--pdeathsig KILL unshare -pf --kill-child --mount-proc tini -- dockerd".split(' '),
            )
            .args(["--config-file=/run/daemon.json", "--data-root=/run/data", "-s=vfs"])
            .args(["--bridge=none", "--iptables=false", &format!("--cgroup-parent=/{cgroup}")])
            .args(["--exec-root=/run/boot/exec", "--pidfile=/run/boot/pid"])
            .args(["--exec-opt", "native.cgroupdriver=cgroupfs"])
            .with(|it| it.stdout(std::process::Stdio::null()).stderr(log))
            .spawn()?;
        let engine = Self { lab, child, cgroup };
        wait_until("dockerd answer", || engine.docker("version").is_ok())
            .with_context(|| engine.log())?;
        Ok(engine)
    }

    /// Makes an image that adds curl to `box`, and runs a web server on each port. The pages `/allowed`
    /// and `/denied` hold the image's name, and `sleep` runs once all the servers listen.
    pub(crate) fn import_server(&self, name: &str, ports: &[u16]) -> Result<()> {
        let import = r#"cd "$(mktemp -d -p /run)" && cp -a /run/box/. . && mkdir www &&
            echo "$0" | tee www/allowed > www/denied && cp "$(command -v curl)" bin &&
            ldd bin/curl | grep -o '/[^ ]*' | xargs cp --parents -L -t . &&
            tar c . | docker import -c "CMD $1 exec sleep 600" - "$0""#;
        let serve = |port| {
            format!(
                "busybox httpd -f -vv -h /www -p {port} 2>> /requests &                  until busybox netstat -ltn | busybox grep -q :{port}; do sleep 0.05; done; "
            )
        };
        let servers: String = ports.iter().map(serve).collect();
        Ok(tool(self.lab, "sh").args(["-ec", import, name, &servers]).read().map(drop)?)
    }

    /// What the servers of an image of [`Self::import_server`] have been asked.
    pub(crate) fn requests(&self, container: &str) -> Result<String> {
        self.docker(&format!("exec {container} busybox grep url: /requests"))
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.lab.path("dockerd.log")).unwrap_or_default()
    }

    pub(crate) fn major(&self) -> Result<u32> {
        let version = self.docker("version --format {{.Server.Version}}")?;
        Ok(version.split('.').next().context("no version")?.parse()?)
    }

    /// Like [`Self::docker`], but requires a failure that mentions `cause`.
    #[track_caller]
    pub(crate) fn refuses(&self, line: &str, cause: &str) {
        assert_contains(&format!("{:#}", self.docker(line).expect_err(line)), cause);
    }

    /// Runs a command line whose arguments have no spaces, and requires success.
    pub(crate) fn docker(&self, line: &str) -> Result<String> {
        Ok(tool(self.lab, "docker").args(line.split(' ')).read()?)
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let root = Path::new("/sys/fs/cgroup");
        let hierarchies = fs::read_dir(root).into_iter().flatten().flatten().map(|it| it.path());
        for cgroup in hierarchies.chain([root.into()]).map(|it| it.join(&self.cgroup)) {
            let _ = wait_until("the engine's cgroups empty", || {
                for child in fs::read_dir(&cgroup).into_iter().flatten().flatten() {
                    let _ = fs::remove_dir(child.path());
                }
                fs::remove_dir(&cgroup).is_ok() || !cgroup.exists()
            });
        }
    }
}

/// A program on the lab's host, with what `scripts/setup-docker` unpacked at hand.
/// `TEST_DOCKER_BIN` names a folder with another Docker to try.
pub(crate) fn tool(lab: &Lab, program: &str) -> Command {
    let prefix = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/docker");
    let other = std::env::var("TEST_DOCKER_BIN").map(|it| it + ":").unwrap_or_default();
    lab.host()
        .command(program)
        .with(std::process::Command::env_clear)
        .env("HOME", "/run")
        .env("PATH", format!("{other}{prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"))
        .env("LD_LIBRARY_PATH", format!("{prefix}/libraries"))
        .env("XTABLES_LIBDIR", format!("{prefix}/libraries/xtables"))
        .env("PYTHONPATH", format!("{prefix}/usr/lib/python3/dist-packages"))
}
