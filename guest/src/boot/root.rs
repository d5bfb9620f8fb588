//! The guest's files: the read-only first disk under a writable layer on the second.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::mount::{MountFlags, mount_move};

use super::{During, list, patiently, sys};
use crate::plan::{FILES, Plan};

/// Leaves the initramfs for the sandbox's root, and furnishes that.
pub(super) fn enter(plan: &Plan) -> io::Result<()> {
    mount("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    fs::copy("/init", "/dev/init")?;
    let files = read_all(FILES)?;

    mount_disk("/dev/vda", "/lower", MountFlags::RDONLY, "")?;
    // The disk ends with the machine, so nothing is gained by flushing or tidying it.
    mount_disk("/dev/vdb", "/layer", MountFlags::empty(), "nobarrier,noinit_itable")?;
    fs::create_dir("/layer/upper")?;
    fs::create_dir("/layer/work")?;
    let layers = "lowerdir=/lower,upperdir=/layer/upper,workdir=/layer/work";
    mount("overlay", "/new", HARMLESS, layers)?;
    force_folder("/new/dev")?;
    mount_move("/dev", "/new/dev")?;
    env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    chroot(".")?;

    mount_kernel_folders(plan)?;
    for (contents, path) in files {
        let path = Path::new("/").join(path.strip_prefix(FILES).unwrap_or(&path));
        // It is often a link to a file that only a running system has.
        let _ = fs::remove_file(&path);
        let folder = path.parent().map_or(Ok(()), make_folders);
        let written = folder.and_then(|()| fs::write(&path, contents));
        written.during(format_args!("write {}", path.display()))?;
    }
    force_folder("/tmp")?;
    fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    plan.owned
        .iter()
        .try_for_each(|path| give(path, plan).during(format_args!("make {}", path.display())))
}

/// The contents and the path of every file below `folder`.
fn read_all(folder: &str) -> io::Result<Vec<(Vec<u8>, PathBuf)>> {
    let mut files = Vec::new();
    for path in list(folder)? {
        if path.is_dir() {
            files.extend(read_all(&path.to_string_lossy())?);
        } else {
            files.push((fs::read(&path)?, path));
        }
    }
    Ok(files)
}

fn mount_kernel_folders(plan: &Plan) -> io::Result<()> {
    mount("proc", "/proc", HARMLESS, "")?;
    mount("sysfs", "/sys", HARMLESS, "")?;
    mount("cgroup2", "/sys/fs/cgroup", HARMLESS, "")?;
    mount("devpts", "/dev/pts", MountFlags::NOSUID, "ptmxmode=666,mode=600")?;
    mount("tmpfs", "/dev/shm", HARMLESS, &format!("mode=1777,size={}", plan.memory / 4))?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn give(path: &Path, plan: &Plan) -> io::Result<()> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        // A mount hides what the root has there.
        let _ = fs::remove_dir_all(path);
        fs::create_dir_all(path)?;
    } else {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, "")?;
    }
    chown(path, Some(plan.uid), Some(plan.gid))
}

fn mount_disk(device: &str, path: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    force_folder(path)?;
    patiently(|| fs::metadata(device))
        .and_then(|_| sys::mount(device, path, "ext4", flags, options))
        .during(format_args!("mount the disk {device}"))
}

fn mount(kind: &str, path: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    force_folder(path)
        .and_then(|()| sys::mount(kind, path, kind, flags, options))
        .during(format_args!("mount {kind} on {path}"))
}

/// Makes `path` and the folders above it, in place of any link that leads nowhere.
fn make_folders(path: &Path) -> io::Result<()> {
    for missing in path.ancestors().take_while(|it| !it.exists()) {
        let _ = fs::remove_file(missing);
    }
    fs::create_dir_all(path)
}

/// Makes `path` a folder, in place of a link or a file.
fn force_folder(path: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_dir()) {
        fs::remove_file(path)?;
    }
    fs::create_dir_all(path)
}

const HARMLESS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
