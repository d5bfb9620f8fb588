//! Firecracker's configuration file.

use serde_json::{Value, json};

use crate::vm::TAP;
use crate::vm::guest::{COMMAND_LINE, MAC};

pub(super) const CONFIG: &str = "vm.json";
pub(super) const KERNEL: &str = "vmlinux";
pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const ROOT: &str = "root.ext4";
pub(super) const SCRATCH: &str = "scratch.ext4";
pub(super) const VSOCK: &str = "vsock";

/// The configuration for a VMM that sees its jail as `folder`.
///
/// There is no `mmds-config`, which leaves the metadata service off: it would answer inside the
/// VMM, where neither the policy nor the journal sees it.
pub(super) fn render(folder: &str, cpus: u32, memory_mib: u64) -> Value {
    let path = |name| format!("{folder}/{name}");
    let drive = |id, name, read_only| {
        json!({
            "drive_id": id,
            "path_on_host": path(name),
            "is_read_only": read_only,
            // The initramfs mounts the root, so the kernel must not be told to.
            "is_root_device": false,
        })
    };
    json!({
        "boot-source": {
            "kernel_image_path": path(KERNEL),
            "initrd_path": path(INITRAMFS),
            "boot_args": format!("{COMMAND_LINE} {ARGUMENTS}"),
        },
        "drives": [drive("root", ROOT, true), drive("scratch", SCRATCH, false)],
        "machine-config": {"vcpu_count": cpus, "mem_size_mib": memory_mib},
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": MAC}],
        "vsock": {"guest_cid": GUEST_CID, "uds_path": path(VSOCK)},
    })
}

/// Firecracker exits when the guest resets through the keyboard controller. It has no PCI bus.
const ARGUMENTS: &str = "reboot=k pci=off";
/// The lowest that a guest may have. It is private to each VMM.
const GUEST_CID: u32 = 3;
