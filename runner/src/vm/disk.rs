//! A guest's two disks: the root, which guests share and cannot change, and the writable layer.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::process::Command;

use super::cache::VmCache;
use super::root_scan::{BLOCK, DiskUsage, RootScan};
use super::{tool, vmm};
use crate::error::During;
use crate::{Error, interject, root};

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

/// An empty disk of `size` bytes. It has no name, so it goes with the last process that holds it.
pub(super) fn scratch(size: u64, cache: &VmCache) -> Result<File, Error> {
    let mut mke2fs = mke2fs()?;
    let mut make = || {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let disk = options.open(cache.path())?;
        disk.set_len(size)?;
        mke2fs.args(["-i", "16384"]);
        tool::run(mke2fs.arg(format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd())))?;
        fchown(&disk, Some(vmm::user()), None)?;
        io::Result::Ok(disk)
    };
    make().during(format_args!("make the writable disk in {}", cache.path().display()))
}

fn fill(mut mke2fs: Command, disk: &Path, root: &Path, size: DiskUsage) -> io::Result<()> {
    // The file is sparse, so room to spare costs nothing.
    let inodes = size.files + size.files / 8 + 1024;
    let bytes = size.bytes + size.bytes / 4 + inodes * BLOCK + (64 << 20);
    File::create_new(disk)?.set_len(bytes)?;
    tool::run(mke2fs.args(["-N", &inodes.to_string(), "-d"]).arg(root).arg(disk)).map(drop)
}

fn mke2fs() -> Result<Command, Error> {
    let mut command = Command::new(tool::find("mke2fs", "e2fsprogs")?);
    command.args(["-q", "-F", "-t", "ext4", "-m", "0", "-I", "256", "-b", &BLOCK.to_string()]);
    // Listed in full, since the host's defaults may be too new for the guest's kernel.
    command.args(["-O", "none,dir_index,ext_attr,extent,filetype,flex_bg,huge_file,large_file"]);
    command.args(["-O", "dir_nlink,sparse_super,uninit_bg", "-E", "lazy_itable_init=1,nodiscard"]);
    Ok(command)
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
