//! A guest's disks: the root, which guests share and cannot change, and its writable ones.

use std::fs::File;
use std::io;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process::Command;

use super::cache::VmCache;
use super::root_scan::{BLOCK, DiskUsage, RootScan};
use super::vmm;
use crate::disk::{blank, mke2fs};
use crate::error::During;
use crate::{Error, SandboxSpec, interject, programs, root};

/// The disk with `rootfs`, or the default root. If it must be made, the empty folder `at` is used.
pub(super) fn root(rootfs: Option<&Path>, cache: &VmCache, at: &Path) -> Result<File, Error> {
    let named = rootfs.unwrap_or(Path::new("/usr"));
    let step = format!("use {} as the root", named.display());
    let source = named.canonicalize().during(&step)?;
    let (kind, scan) = match rootfs {
        Some(_) => ("root", RootScan::of_folder(&source)),
        None => ("default-root", root::default_sources().and_then(RootScan::of_host)),
    };
    let RootScan { version, size, omitted, outsized, .. } = scan.during(&step)?;

    let entry = cache.entry(kind, &source, version, |folder| {
        let mke2fs = mke2fs()?;
        interject(&announcement(&source, size, &outsized));
        root::show(rootfs, &omitted, at, |root| {
            fill(mke2fs, &folder.join(DISK), root, size)
                .during(format_args!("make a disk of {}", source.display()))
        })
    })?;
    entry.open(DISK).during(&step)
}

/// An empty disk that the VMM may open.
pub(super) fn scratch(spec: &SandboxSpec) -> Result<File, Error> {
    let disk = blank(spec.disk, &spec.state_dir)?;
    fchown(&disk, Some(vmm::user()), None).during("give the VMM its disk").map(|()| disk)
}

fn fill(mut mke2fs: Command, disk: &Path, root: &Path, size: DiskUsage) -> io::Result<()> {
    // The file is sparse, so room to spare costs nothing.
    let inodes = size.files + size.files / 8 + 1024;
    let bytes = size.bytes + size.bytes / 4 + inodes * BLOCK + (64 << 20);
    File::create_new(disk)?.set_len(bytes)?;
    programs::run(mke2fs.args(["-N", &inodes.to_string(), "-d"]).arg(root).arg(disk)).map(drop)
}

fn announcement(source: &Path, size: DiskUsage, outsized: &[impl AsRef<Path>]) -> String {
    let mut line = format!(
        "outgate: building a root disk from {} ({} MiB), which later runs reuse",
        source.display(),
        size.bytes.div_ceil(1 << 20),
    );
    if !outsized.is_empty() {
        let names: Vec<_> = outsized.iter().map(|path| path.as_ref().to_string_lossy()).collect();
        line += &format!("; left out for their size: {}", names.join(", "));
    }
    line
}

const DISK: &str = "disk";
