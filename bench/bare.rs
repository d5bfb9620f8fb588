//! Each runtime by itself, doing the least that shows it has started.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result};
use outgate_lab::{Command, Lab};
use serde_json::json;

/// What a sandbox prints to show that it is up.
pub(crate) const LINE: &str = "up";

/// Runs what [`write_bundle`] wrote.
pub(crate) fn runc(lab: &Lab) -> Command {
    run_bundle(lab, "runc", &[])
}

/// Likewise, with the flags that Outgate gives it.
pub(crate) fn runsc(lab: &Lab) -> Command {
    run_bundle(lab, "runsc", &["--network=host", "--overlay2=none"])
}

/// Boots what [`write_guest`] wrote.
pub(crate) fn qemu(lab: &Lab) -> Command {
    lab.host().command("sh").arg(lab.path("guest/boot"))
}

/// The least container that is like ours: the host's `/usr`, and namespaces of its own. It has no
/// limits, no seccomp filter and no link, so all of those count against Outgate.
pub(crate) fn write_bundle(lab: &Lab, command: &[&str]) -> Result<()> {
    let bundle = lab.path("bundle");
    fs::create_dir_all(bundle.join("root"))?;
    for folder in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{folder}"), bundle.join("root").join(folder))?;
    }
    let namespaces = ["cgroup", "ipc", "mount", "network", "pid", "uts"];
    let config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": "root", "readonly": true },
        "process": {
            "args": command,
            "cwd": "/",
            "env": ["PATH=/usr/bin", "HOME=/"],
            "user": { "uid": 65532, "gid": 65532 },
            "noNewPrivileges": true,
        },
        "mounts": [
            { "destination": "/proc", "type": "proc", "source": "proc" },
            { "destination": "/dev", "type": "tmpfs", "source": "tmpfs" },
            { "destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"] },
        ],
        "linux": { "namespaces": namespaces.map(|kind| json!({ "type": kind })) },
    });
    Ok(fs::write(bundle.join("config.json"), config.to_string())?)
}

/// The least guest that is like ours: the same unpacked kernel, processors, memory and accelerator,
/// learnt from one run of Outgate's. It has no disk, link or module, and prints from its initramfs.
pub(crate) fn write_guest(lab: &Lab) -> Result<()> {
    let ours = lab.outgate().args(["run", "--runtime", "qemu", "--", "cat", "/proc/cmdline"]);
    let ours = ours.output()?;
    let arguments = String::from_utf8(ours.stdout)?;
    let arguments = arguments.lines().next().context("Outgate's guest did not boot")?;
    let emulated = String::from_utf8(ours.stderr)?.contains("emulates");
    let engine = if emulated { "tcg -cpu max,la57=off" } else { "kvm -cpu host" };

    let guest = lab.path("guest");
    fs::create_dir_all(guest.join("root"))?;
    let init = format!("#!/busybox sh\n/busybox echo {LINE}\n/busybox reboot -f\n");
    fs::write(guest.join("root/init"), init)?;
    let pack = r#"cp "$(find ../../state -name vmlinux)" ..; cp "$(command -v busybox)" .
        chmod +x init; find . | ./busybox cpio -o -H newc >../initramfs"#;
    let shell = lab.host().command("sh").args(["-ec", pack]);
    shell.with(|shell| shell.current_dir(guest.join("root"))).read()?;

    let boot = format!(
        r#"cd "${{0%/*}}" && exec qemu-system-x86_64 -M microvm,acpi=on,rtc=on,pic=off -accel {engine} \
        -smp 2 -m 2240 -nodefaults -no-user-config -no-reboot -display none -serial stdio \
        -kernel vmlinux -initrd initramfs -append '{arguments} loglevel=0'"#
    );
    Ok(fs::write(guest.join("boot"), boot)?)
}

fn run_bundle(lab: &Lab, program: &str, flags: &[&str]) -> Command {
    let runtime = lab.host().command(program).arg("--root").arg(lab.path(program)).args(flags);
    let name = format!("bench-{}", std::process::id());
    runtime.args(["run", "--bundle"]).arg(lab.path("bundle")).arg(name)
}
