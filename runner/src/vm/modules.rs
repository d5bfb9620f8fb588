//! The drivers that a guest needs and its kernel keeps as modules.
//!
//! An unpacked package has no `modules.dep`, so the order comes from the modules themselves.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use memchr::memmem;
use outgate_guest::plan::Transport;

use super::tool;
use crate::Error;
use crate::error::During;

/// A module's name and its uncompressed contents.
pub(super) type Module = (String, Vec<u8>);

/// The modules to load, each after those that it needs. One that is not found is taken to be built
/// in; if it is not, the guest says which device it lacks.
pub(super) fn gather(
    kernel: &Path,
    release: &str,
    transport: Transport,
) -> Result<Vec<Module>, Error> {
    let (mut available, mut modules) = (HashMap::new(), Vec::new());
    if let Some(folder) = folder(kernel, release) {
        index(&folder, &mut available).during(format_args!("list {}", folder.display()))?;
    }
    let stream = match transport {
        Transport::Serial => "virtio_console",
        Transport::Vsock => "vmw_vsock_virtio_transport",
    };
    for name in NEEDED.into_iter().chain([stream]) {
        add(name, &mut available, &mut modules)?;
    }
    Ok(modules)
}

/// `modules` beside the kernel, or else where a package or the system would have them.
fn folder(kernel: &Path, release: &str) -> Option<PathBuf> {
    let packaged = kernel.ancestors().skip(1).flat_map(|root| {
        ["lib/modules", "usr/lib/modules"].map(|folder| root.join(folder).join(release))
    });
    [kernel.with_file_name("modules")].into_iter().chain(packaged).find(|folder| folder.is_dir())
}

fn index(folder: &Path, available: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), available)?;
        } else if let Some((name, "" | ".gz" | ".xz" | ".zst")) =
            entry.file_name().to_string_lossy().split_once(".ko")
        {
            available.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

fn add(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    modules: &mut Vec<Module>,
) -> Result<(), Error> {
    let Some((name, path)) = available.remove_entry(&name.replace('-', "_")) else { return Ok(()) };
    let contents = tool::unpack(fs::read(&path).during(format_args!("read {}", path.display()))?)?;
    for dependency in dependencies(&contents).split(',') {
        add(dependency, available, modules)?;
    }
    modules.push((name, contents));
    Ok(())
}

fn dependencies(module: &[u8]) -> &str {
    const KEY: &[u8] = b"\0depends=";
    let list = memmem::find(module, KEY).and_then(|at| module.get(at + KEY.len()..));
    let list = list.and_then(|list| list.split(|byte| *byte == 0).next());
    list.and_then(|list| str::from_utf8(list).ok()).unwrap_or_default()
}

const NEEDED: [&str; 5] = ["virtio_mmio", "virtio_blk", "virtio_net", "ext4", "overlay"];

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_packages_modules_come_unpacked_and_after_their_dependencies() {
        let package = tempfile::tempdir().unwrap();
        let folder = package.path().join("usr/lib/modules/6.12.0/kernel");
        fs::create_dir_all(&folder).unwrap();
        for (name, depends, packer) in [
            ("virtio_net", "net-failover,virtio", "xz"),
            ("net-failover", "virtio", "zstd"),
            ("virtio", "", "gzip"),
            ("unused", "", "true"),
        ] {
            let path = folder.join(format!("{name}.ko"));
            fs::write(&path, format!("{name}\0depends={depends}\0")).unwrap();
            crate::programs::run(Command::new(packer).arg(&path)).unwrap();
            let _ = fs::remove_file(path);
        }

        let modules =
            gather(&package.path().join("boot/vmlinuz"), "6.12.0", Transport::Serial).unwrap();

        let names: Vec<_> = modules.iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["virtio", "net_failover", "virtio_net"]);
        assert_eq!(modules[0].1, b"virtio\0depends=\0");
    }
}
