//! Firecracker's configuration file.

use serde_json::{Value, json};

use crate::vm::TAP;
use crate::vm::guest::{COMMAND_LINE, MAC};

pub(super) const CONFIG: &str = "vm.json";
pub(super) const KERNEL: &str = "vmlinux";
pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const VSOCK: &str = "vsock";

pub(super) fn drive_file(name: &str) -> String {
    format!("{name}.ext4")
}

/// The configuration for a VMM that sees its jail as `folder`. Each of `drives` is a name, and
/// whether it is writable.
///
/// There is no `mmds-config`, which leaves the metadata service off: it would answer inside the
/// VMM, where neither the policy nor the journal sees it.
pub(super) fn render<'a>(
    folder: &str,
    drives: impl IntoIterator<Item = (&'a str, bool)>,
    cpus: u32,
    memory_mib: u64,
) -> Value {
    let path = |name: &str| format!("{folder}/{name}");
    let drive = |(name, is_writable): (&str, bool)| {
        json!({
            "drive_id": name,
            "path_on_host": path(&drive_file(name)),
            "is_read_only": !is_writable,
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
        "drives": Vec::from_iter(drives.into_iter().map(drive)),
        "machine-config": {"vcpu_count": cpus, "mem_size_mib": memory_mib},
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": MAC}],
        "vsock": {"guest_cid": GUEST_CID, "uds_path": path(VSOCK)},
    })
}

/// Firecracker exits when the guest resets through the keyboard controller. It has no PCI bus.
const ARGUMENTS: &str = "reboot=k pci=off";
/// The lowest that a guest may have. It is private to each VMM.
const GUEST_CID: u32 = 3;
