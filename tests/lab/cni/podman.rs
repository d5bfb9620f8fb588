//! Real Podman and runc, with the plugin and with the hook.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::Child;

use super::*;

#[test]
fn behind_bridge_and_ptp_a_container_is_guarded_from_its_first_packet() -> Result<()> {
    let lab = lab()?;
    let (_good, bad, podman) = (lab.site(GOOD)?, lab.site(BAD)?, Podman::new(&lab, "cni")?);
    let mut daemon = node(&lab, &[])?;
    let network = |kind: &str, keys: Value| {
        let ours = merged(json!({"type": "outgate", "runtimeDir": lab.path("run")}), &keys);
        let plugins = [main_entry(&lab, kind, false), ours];
        let list = json!({"cniVersion": "1.0.0", "name": "agents", "plugins": plugins});
        fs::write(lab.path("networks/agents.conflist"), list.to_string())
    };
    let script = fetching(bad.address());
    for kind in ["ptp", "bridge"] {
        network(kind, json!({"policy": "agent"}))?;
        let flags = format!("--name {kind} --dns-search agents.svc.cluster.test --dns-opt ndots:5");
        assert_eq!(podman.run(&flags, &script)?, greeting(GOOD));
    }
    let record = lab.journal().wait_for(&json!({"event": "connect", "host": GOOD}))?;
    assert_eq!(record["labels"]["container"], "ptp");
    assert_contains(&record["process"]["exe"].to_string(), "/busybox");
    lab.journal().wait_for(&json!({"host": format!("{GOOD}.agents.svc.cluster.test")}))?;
    assert!(lab.resolver().names_asked().iter().all(|name| !name.contains("svc")));
    wait_until("no sandbox", || attached(&lab, "container").is_ok_and(|all| all.is_empty()))?;

    // Podman gives a container's name as its namespace.
    network("bridge", json!({"exemptNamespaces": ["infra"]}))?;
    assert_eq!(podman.run("--name infra", &format!("{script} || echo denied"))?, "denied\n");

    daemon.process().signal(rustix::process::Signal::KILL)?;
    daemon.wait()?;
    assert_contains(&podman.refusal("", &script)?, "no daemon");
    podman.shell("umount /run/plugins/outgate; rm /run/plugins/outgate")?;
    assert_contains(&podman.refusal("", &script)?, "network not found");
    assert!(bad.visits().is_empty());
    Ok(())
}

#[test]
fn under_netavark_the_hook_guards_a_container_or_keeps_it_from_starting() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let podman = Podman::new(&lab, "netavark")?;
    podman.install_hook("outgate.json", HOOKS)?;
    podman.command("network create --disable-dns --subnet 10.210.0.0/24 agents").read()?;
    let script = fetching(bad.address());
    assert_contains(&podman.refusal("", &script)?, "no daemon");

    let _daemon = node(&lab, &[])?;
    // As beside the .deb's own hook, which must not widen the choice.
    podman.install_hook("outgate-annotated.json", HOOKS)?;
    assert_eq!(podman.run("--annotation outgate/policy=agent", &script)?, greeting(GOOD));
    lab.journal().wait_for(&json!({"action": "detach"}))?;
    for (flags, cause) in [
        ("--annotation outgate/policy=wide", "the choices are: agent"),
        ("--network host", "the host's own"),
        ("--network none", "no interface yet"),
    ] {
        assert_contains(&podman.refusal(flags, "")?, cause);
    }

    // The tarball's place for the binary, and a folder that only a flag names.
    podman.shell(&format!(
        "mv /usr/bin/outgate /usr/local/bin; mkdir /run/own; mv {HOOKS}/outgate.json /run/own"
    ))?;
    assert_contains(&podman.refusal("--hooks-dir /run/own", &script)?, "does not remember");
    podman.shell("echo 'hooks_dir = [\"/run/own\"]' >>/etc/containers/containers.conf")?;
    assert_eq!(podman.run("", &script)?, greeting(GOOD));
    assert!(bad.visits().is_empty());
    Ok(())
}

#[test]
fn the_packaged_hook_guards_every_start_and_fails_closed_without_the_binary() -> Result<()> {
    let lab = lab()?;
    let (good, bad, wide) = (lab.site(GOOD)?, lab.site(BAD)?, lab.site(WIDE)?);
    let podman = Podman::new(&lab, "netavark")?;
    podman.install_hook("outgate-annotated.json", HOOKS)?;
    podman.command("network create --disable-dns --subnet 10.210.0.0/24 agents").read()?;
    // Installing the package leaves other containers alone, with no daemon too.
    podman.run("", &format!("busybox wget -qO- http://{}/", wide.address()))?;
    assert_eq!(wide.visits().len(), 1);

    let _daemon = node(&lab, &[])?;
    // It fails once, so that Podman starts it again by itself.
    let once = "[ -e /failed ] || { : >/failed; exit 1; }";
    let script = format!("{}; {once}; exec busybox sleep 120", fetching(bad.address()));
    let flags = "--detach --name job --restart on-failure:1 --annotation outgate/policy=agent";
    podman.container(flags, &script).read()?;
    let has_started = |times| wait_until("a fetch", || good.visits().len() == times);
    has_started(2)?;
    podman.command("restart --time 0 job").read()?;
    has_started(3)?;
    podman.command("stop --time 0 job").read()?;
    podman.command("start job").read()?;
    has_started(4)?;

    podman.command("stop --time 0 job").read()?;
    podman.shell("rm /usr/bin/outgate")?;
    let refusal = podman.command("start job").output()?;
    assert!(!refusal.status.success());
    assert_contains(&String::from_utf8(refusal.stderr)?, "No such file or directory");
    assert_eq!((good.visits().len(), bad.visits().len()), (4, 0));
    Ok(())
}

#[test]
fn a_restarted_container_keeps_its_quarantine_and_its_spending() -> Result<()> {
    let lab = lab()?;
    let (good, podman) = (lab.site(GOOD)?, Podman::new(&lab, "netavark")?);
    podman.install_hook("outgate-annotated.json", HOOKS)?;
    podman.command("network create --disable-dns --subnet 10.210.0.0/24 agents").read()?;
    let _daemon = node(&lab, &[])?;
    let flags = "--detach --name job --annotation outgate/policy=agent";
    podman.container(flags, "exec busybox sleep 120").read()?;
    let fetch = || podman.command(&format!("exec job busybox wget -qO- http://{GOOD}/")).read();
    let sandbox = || cli_json(&lab, "ps").map(|all| all[0].clone());
    let order = |verb: &str| cli(&lab, &format!("{verb} {}", sandbox()?["name"].as_str().unwrap()));
    fetch()?;
    order("quarantine")?;
    let before = sandbox()?;

    podman.command("restart --time 0 job").read()?;

    assert!(fetch().is_err() && good.visits().len() == 1);
    assert_ne!(sandbox()?["id"], before["id"]);
    assert_eq!(sandbox()?["usage"], before["usage"]);
    order("release")?;
    assert_eq!(fetch()?, greeting(GOOD));
    Ok(())
}

/// Tries `bad` before anything else, then prints [`GOOD`]'s page.
fn fetching(bad: IpAddr) -> String {
    format!("busybox wget -qO- http://{bad}/; busybox wget -qO- http://{GOOD}/")
}

/// Podman in the lab's host, with mounts of its own over all that it would leave on the machine.
struct Podman<'a> {
    lab: &'a Lab,
    /// Holds the mount namespace until its stdin closes.
    holder: Child,
}

impl<'a> Podman<'a> {
    fn new(lab: &'a Lab, backend: &str) -> Result<Self> {
        for folder in ["networks", "rootfs/bin"] {
            fs::create_dir_all(lab.path(folder))?;
        }
        programs::copy(lab, "/bin/busybox", lab.path("rootfs/bin/busybox"))
            .context("run `make setup`")?;
        symlink("busybox", lab.path("rootfs/bin/sh"))?;
        let networks = lab.path("networks");
        let config = format!(
            "[network]\nnetwork_backend = {backend:?}\nnetwork_config_dir = {networks:?}\n\
             cni_plugin_dirs = ['/run/tools/cni/plugins', '/run/plugins']\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\n\
             conmon_path = ['/run/tools/cni/bin/conmon']\nhelper_binaries_dir = ['/run/tools/cni/bin']\n"
        );
        fs::write(lab.path("containers.conf"), config)?;
        let mut holder = (lab.host().command("unshare"))
            .args(["--mount", "--propagation", "private", "sh", "-ec", MOUNTS, TOOLS, OUTGATE])
            .arg(lab.path(""))
            .with(|it| it.stdin(Stdio::piped()).stderr(Stdio::inherit()))
            .spawn()?;
        let mut line = String::new();
        BufReader::new(holder.stdout.take().context("no stdout")?).read_line(&mut line)?;
        let podman = Self { lab, holder };
        assert_eq!(line, "ready\n", "run `make setup`");
        Ok(podman)
    }

    /// Copies a file of `deploy/podman` as it is.
    fn install_hook(&self, name: &str, folder: &str) -> Result<()> {
        let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/podman");
        self.shell(&format!("install -D -m 644 -t {folder} '{shipped}/{name}'"))
    }

    fn shell(&self, script: &str) -> Result<()> {
        Ok(self.inside().args(["sh", "-ec", script]).read().map(drop)?)
    }

    fn command(&self, line: &str) -> outgate_lab::Command {
        let podman = ["timeout", "120", "podman", "--storage-driver=vfs"];
        self.inside().args(podman).args(line.split_whitespace())
    }

    fn inside(&self) -> outgate_lab::Command {
        (self.lab.host().command("nsenter"))
            .arg(format!("--mount=/proc/{}/ns/mnt", self.holder.id()))
            .with(|it| it.env_clear())
            .env("HOME", "/run")
            .env(
                "PATH",
                "/run/tools/cni/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            )
    }

    fn container(&self, flags: &str, script: &str) -> outgate_lab::Command {
        // Naming the resolver keeps the machine's own out of the container.
        let usual = format!("--network agents --dns {}", Lab::RESOLVER);
        let network = if flags.contains("--network") { "" } else { &usual };
        self.command(&format!("run {RUN_FLAGS} {network} {flags} --rootfs"))
            .arg(self.lab.path("rootfs"))
            .args(["/bin/sh", "-c", script])
    }

    fn run(&self, flags: &str, script: &str) -> Result<String> {
        Ok(self.container(&format!("--rm {flags}"), script).read()?)
    }

    /// Why the container did not start.
    fn refusal(&self, flags: &str, script: &str) -> Result<String> {
        let (flags, script) = (format!("--rm {flags}"), format!("echo started; {script}"));
        let output = self.container(&flags, &script).output()?;
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
        Ok(String::from_utf8(output.stderr)?)
    }
}

impl Drop for Podman<'_> {
    fn drop(&mut self) {
        let _ = self.command("rm --all --force --time 0").output();
        let _ = self.holder.wait();
    }
}

/// Podman's own limits can be above the machine's, and it would hand on the machine's proxy.
const RUN_FLAGS: &str = "--cgroups=no-conmon --cgroup-parent=/ --http-proxy=false \
    --log-driver=k8s-file --ulimit nofile=1024:1024 --ulimit nproc=1024:1024";

/// The one folder that Podman reads unasked.
const HOOKS: &str = "/usr/share/containers/oci/hooks.d";

const MOUNTS: &str = r#"
mount -t tmpfs tmpfs /run
mkdir /run/tools /run/plugins
touch /run/plugins/outgate
mount --bind "$0/.." /run/tools
mount --bind "$1" /run/plugins/outgate
for folder in /var/lib /var/cache /dev/shm; do mount -t tmpfs tmpfs $folder; done
for name in usr etc; do
    mkdir /run/$name.upper /run/$name.work
    mount -t overlay -o lowerdir=/$name,upperdir=/run/$name.upper,workdir=/run/$name.work overlay /$name
done
rm -rf /etc/containers /usr/share/containers /etc/outgate /usr/bin/outgate /usr/local/bin/outgate
mkdir /etc/containers /etc/outgate
cp "$2/containers.conf" /etc/containers
echo "runtime_dir: $2/run" >/etc/outgate/config.yaml
ln -s /run/plugins/outgate /usr/bin/outgate
echo ready
exec cat
"#;
