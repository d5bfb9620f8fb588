//! What is particular to microVMs. A boot costs seconds, so each checks many things.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::SystemTime;

use outgate_lab::{Command, Connection};

use crate::packets::{IPV4, UDP, ipv4, udp_query};
use crate::support::*;

#[test]
fn a_guest_is_a_whole_machine_within_its_limits() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.site(GOOD)?;
    let script = r#"
        date +%s
        curl -sS http://good.example.test; echo
        hostname; id -un; pwd
        cat /sys/fs/cgroup/sandbox/pids.max
        touch /usr/bin/new 2>/dev/null || echo not ours
        head -c 8M /dev/zero > fits
        head -c 40M /dev/zero 2>&1 > /tmp/large | grep -o 'No space left'
        ls /usr/share/man | wc -l
        exec tail /dev/zero"#;
    let limits = ["--name", "whole", "--disk", "32m", "--pids", "20", "--memory", "64m"];

    let before = now()?;
    let run = qemu(&lab)?.args(limits).args(["--allow", GOOD, "--", "sh", "-ec", script]);
    let (status, stdout, stderr) = parts(run.output()?);

    let (time, rest) = stdout.split_once('\n').with_context(|| stderr.clone())?;
    assert!((before..=now()?).contains(&time.parse()?), "{time} is not the time");
    let facts = "whole\nsandbox\n/home/sandbox\n20\nnot ours\nNo space left\n0\n";
    assert_eq!(rest, format!("{}\n{facts}", greeting(GOOD)), "{stderr}");
    assert_eq!(status, Some(137));
    assert_contains(&stderr, "ran out of memory");
    Ok(())
}

#[test]
fn root_in_the_guest_cannot_get_round_the_policy() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    lab.name("twin.test");
    let canaries = [
        lab.serve((good.address(), 22), Connection::echo)?,
        lab.serve(("2001:db8::9".parse::<IpAddr>()?, 22), Connection::echo)?,
        lab.serve_in(lab.host(), (Lab::HOST, 22), Connection::echo)?,
    ];
    let mut host = lab.host().watch()?;
    let script = r#"
        id -u
        for address in $CANARIES; do
            echo stowaway > /dev/udp/$address/123
            (echo stowaway > /dev/tcp/$address/22) 2>/dev/null || true
        done
        ends=$(ip -4 neighbour | cut -d' ' -f5 | tr -d :)020000000002
        python3 -Sc "import socket as s
for frame in '$FRAMES'.split():
    s.socket(s.AF_PACKET, s.SOCK_RAW).sendto(bytes.fromhex('$ends' + frame), ('eth0', 0))"

        ip link set eth0 address 02:00:00:00:00:66
        ip -4 address flush eth0
        ip address add $HOST/24 dev eth0
        ip route add default via 198.51.100.77 dev eth0 onlink
        echo nameserver $RESOLVER > /etc/resolv.conf
        getent hosts bad.example.test || echo unknown
        curl -so /dev/null -w '%{http_code}\n' --resolve bad.example.test:80:$BAD bad.example.test
        curl -sS good.example.test"#;
    let query = udp_query("stowaway.test")?;
    let frames = [
        (IPV4, ipv4(1, 0, &[], b"\x08\0\0\0\0\x01\0\x01stowaway")),
        (IPV4, ipv4(4, 0, &[], &ipv4(UDP, 0, &[], &query))),
        (IPV4, ipv4(UDP, 0x2000, &[], &query)),
        (0x8100, [&[0, 7, 0x08, 0x00][..], &ipv4(UDP, 0, &[], &query)].concat()),
        (0x88b5, b"stowaway".repeat(8)),
        (IPV4, ipv4(UDP, 0, &[], &udp_query("twin.test")?)),
    ];
    let frames = frames.map(|(kind, payload)| format!("{kind:04x}{}", hex::encode(payload)));
    let variables = [
        ("CANARIES", canaries.each_ref().map(|it| it.address().to_string()).join(" ")),
        ("FRAMES", frames.join(" ")),
        ("RESOLVER", Lab::RESOLVER.to_string()),
        ("HOST", Lab::HOST.to_string()),
        ("BAD", bad.address().to_string()),
    ];

    let run = qemu(&lab)?.args(variables.map(|(name, value)| format!("--env={name}={value}")));
    let run =
        run.args(["--name", "shifty", "--user", "0", "--allow", GOOD, "--allow", "twin.test"]);
    let (_, stdout, stderr) = parts(run.args(["--", "bash", "-ec", script]).output()?);

    assert_eq!(stdout, format!("0\nunknown\n403\n{}", greeting(GOOD)), "{stderr}");
    assert!(host.saw("twin") && !host.saw("stowaway"));
    assert_eq!(bad.visits().len(), 0);
    let recorded = |mut record: serde_json::Value| {
        record["sandbox"] = "shifty".into();
        lab.journal().wait_for(&record)
    };
    for canary in canaries {
        let address = canary.address();
        recorded(json!({"event": "connect", "verdict": "deny", "address": address}))?;
        recorded(json!({"event": "packet", "reason": "udp", "address": address}))?;
        assert_echoes(&lab.host().connect((address, 22))?, "from the host")?;
        assert_eq!(canary.visits().len(), 1, "{address}");
    }
    for reason in ["icmp", "ip-protocol", "fragment", "vlan", "ether-type"] {
        recorded(json!({"event": "packet", "reason": reason}))?;
    }
    recorded(json!({"host": BAD, "verdict": "deny", "port": 80}))?;
    recorded(json!({"host": GOOD, "verdict": "allow", "port": 80}))?;
    Ok(())
}

#[test]
fn a_root_disk_is_built_once_and_again_when_its_folder_changes() -> Result<()> {
    let lab = lab()?;
    let root = small_root(&lab)?;
    let script = "read word < /word; echo $word; echo changed inside > /word";
    let run = || {
        let run = qemu(&lab)?.arg("--rootfs").arg(&root).args(["--user", "0", "--cpus", "1"]);
        let (_, stdout, stderr) = parts(run.args(["--", "/bin/sh", "-c", script]).output()?);
        anyhow::Ok((stdout, stderr.contains("building a root disk")))
    };

    fs::write(root.join("word"), "one\n")?;
    let [first, second] = std::thread::scope(|scope| {
        [scope.spawn(run), scope.spawn(run)].map(|it| it.join().expect("a run does not panic"))
    });
    let (first, second) = (first?, second?);
    assert_eq!((&*first.0, &*second.0), ("one\n", "one\n"));
    assert_ne!(first.1, second.1, "exactly one of them builds the disk");

    fs::write(root.join("word"), "two\n")?;
    assert_eq!(run()?, ("two\n".to_owned(), true));
    assert_eq!(fs::read_to_string(root.join("word"))?, "two\n");
    Ok(())
}

#[test]
fn qemu_has_no_privilege_and_dies_with_a_killed_run() -> Result<()> {
    let lab = lab()?;
    let root = small_root(&lab)?;
    let run = qemu(&lab)?.arg("--rootfs").arg(&root).args(["--cpus", "1"]);
    let run = run.args(["--", "/bin/sh", "-c", "echo up; read never"]);
    let mut run = run.with(|it| it.stdin(Stdio::piped()).stdout(Stdio::piped())).spawn()?;
    let mut lines = BufReader::new(run.stdout.take().context("no stdout")?).lines();
    assert_eq!(lines.next().transpose()?.as_deref(), Some("up"));

    let slot = fs::read_dir(lab.path("run/sandboxes"))?.next().context("no slot")??;
    let cgroup = cgroups::of_slot(&slot.file_name()).pop().context("no cgroup")?;
    let members = || fs::read_to_string(cgroup.join("cgroup.procs"));
    let process = Path::new("/proc").join(members()?.trim());
    let status = fs::read_to_string(process.join("status"))?;
    for line in ["Name:\tqemu", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert_contains(&status, line);
    }
    // systemd would move a process that it tracks in some unit out of the limits.
    let memberships = fs::read_to_string(process.join("cgroup"))?;
    let mut tracked =
        memberships.lines().filter(|line| line.contains("name=systemd") || line.starts_with("0::"));
    assert!(tracked.all(|line| line.ends_with("/sandbox")), "{memberships}");
    assert!(process.join("root/usr").exists() && !process.join("root/etc/passwd").exists());
    assert_ne!(fs::metadata(&process)?.uid(), 0);
    assert!(!fs::read_to_string(process.join("net/dev"))?.contains("sandbox"));
    assert_eq!(fs::read_to_string(process.join("net/route"))?.lines().skip(1).count(), 0);

    run.kill()?;
    run.wait()?;
    wait_until("QEMU to be gone", || members().unwrap_or_default().is_empty())?;
    lab.outgate().args(["run", "--", "true"]).read()?;
    assert!(!cgroup.exists() && !slot.path().exists());
    Ok(())
}

#[test]
fn an_uncompressed_kernel_with_compressed_modules_boots() -> Result<()> {
    let lab = lab()?;
    let (root, package) = (small_root(&lab)?, lab.path("package"));
    // The cache's copy of the provided kernel is the only vmlinux to be had.
    lab.outgate().args(["run", "--runtime=qemu", "--rootfs=/no/such/root", "true"]).output()?;
    let prepare = r#"
        mkdir -p package/modules
        cp state/vm/kernel-*/vmlinux package/
        find /usr/local/lib/outgate/guest/modules/ -name 'virtio*.ko*' -o -name '*failover.ko*' \
            -o -name 'overlay.ko*' | xargs cp -t package/modules
        find package/modules -name '*.ko' | xargs -r zstd -q --rm"#;
    let shell = lab.host().command("sh").args(["-ec", prepare]);
    shell.with(|it| it.current_dir(lab.path(""))).read()?;

    let run = qemu(&lab)?.arg("--kernel").arg(package.join("vmlinux")).arg("--rootfs").arg(root);
    assert_eq!(run.args(["--cpus", "1", "--", "/bin/sh", "-c", "echo up"]).read()?.trim(), "up");
    Ok(())
}

#[test]
fn a_boot_that_hangs_times_out_and_shows_the_console_as_text() -> Result<()> {
    let lab = lab()?;
    let root = small_root(&lab)?;
    // The stand-in runs as the VMM's user, who may not enter the lab's folder.
    let folder = tempfile::tempdir()?;
    let hangs = folder.path().join("qemu-system-x86_64");
    let stand_in = r"case $* in *initrd*) printf 'stuck \033[2J here\n'; exec /bin/sleep 600; esac";
    programs::script(&lab, hangs, stand_in)?;
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;

    let path = format!("{}:/usr/bin:/bin", folder.path().display());
    let run = qemu(&lab)?.env("PATH", path).arg("--rootfs").arg(root);
    let (status, _, stderr) = parts(run.args(["--boot-timeout", "3s", "--", "true"]).output()?);

    assert_eq!(status, Some(125));
    assert_contains(&stderr, "so QEMU emulates the processor");
    assert_contains(&stderr, "too long to start; its console ends with:\n  | stuck \\x1b[2J here");
    Ok(())
}

#[test]
fn what_is_missing_or_unfit_is_named() -> Result<()> {
    let lab = lab()?;
    for (run, cause) in [
        (qemu(&lab)?.env("PATH", "/nowhere"), "apt-get install qemu-system-x86"),
        (qemu(&lab)?.args(["--kernel", "/no/such/kernel"]), "/no/such/kernel"),
        (qemu(&lab)?.args(["--kernel", "/etc/passwd"]), "is not a Linux kernel"),
        (qemu(&lab)?.args(["--rootfs", "/no/such/root"]), "/no/such/root"),
        (qemu(&lab)?.args(["--disk", "1m"]), "at least 16 MiB"),
        (lab.run().args(["--read-only", "--disk", "1g"]), "--read-only"),
    ] {
        let (status, stdout, stderr) = parts(run.args(["--", "echo", "started"]).output()?);
        assert_eq!((status, &*stdout), (Some(125), ""), "{stderr}");
        assert_contains(&stderr, cause);
    }
    Ok(())
}

fn qemu(lab: &Lab) -> Result<Command> {
    share_vm_cache(lab)?;
    Ok(lab.outgate().args(["run", "--runtime", "qemu"]))
}

/// A root with nothing but the host's shell and its libraries.
fn small_root(lab: &Lab) -> Result<PathBuf> {
    let root = lab.path("root");
    let libraries = lab.host().command("ldd").arg("/bin/sh").read()?;
    for path in libraries.split_whitespace().chain(["/bin/sh"]) {
        if let Some(inside) = path.strip_prefix('/').map(|path| root.join(path)) {
            fs::create_dir_all(inside.parent().context("no parent")?)?;
            fs::copy(path, inside)?;
        }
    }
    Ok(root)
}

fn parts(output: Output) -> (Option<i32>, String, String) {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code(), text(&output.stdout), text(&output.stderr))
}

fn now() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs())
}
