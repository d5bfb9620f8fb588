//! MicroVMs: one design of guest, one driver, and a launcher for each VMM.
//!
//! A guest is a distribution's kernel, an initramfs with our init, a read-only root disk from the
//! cache, a writable disk of its own, and a tap that is already guarded.

mod cache;
mod console;
mod cpio;
mod disk;
mod driver;
mod firecracker;
mod guest;
mod jail;
mod kernel;
mod modules;
mod qemu;
mod root_scan;
#[allow(unsafe_code)]
mod sys;
mod tool;
mod vmm;

pub(crate) use self::firecracker::Firecracker;
pub use self::firecracker::find_firecracker;
pub use self::kernel::find_kernel;
pub(crate) use self::qemu::Qemu;
pub use self::qemu::find_qemu;

/// The tap's name in [`Network::namespace`](crate::Network::namespace).
const TAP: &str = "sandbox";
