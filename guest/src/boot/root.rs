//! The guest's files: the read-only first disk, a snapshot's layers, and a writable one on the second disk.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::mount::{MountFlags, mount_bind, mount_bind_recursive, mount_move, mount_remount};

use super::{During, list, patiently, sys};
use crate::plan::{DISK, FILES, Plan};

/// Leaves the initramfs for the sandbox's root, and furnishes that.
pub(super) fn enter(plan: &Plan) -> io::Result<()> {
    mount("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    fs::copy("/init", "/dev/init")?;
    let files = read_all(FILES)?;

    mount_layers(plan)?;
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
    for folder in [&plan.home, &plan.workdir].into_iter().filter(|it| !it.exists()) {
        make_folders(folder)
            .and_then(|()| chown(folder, Some(plan.uid), Some(plan.gid)))
            .during(format_args!("make {}", folder.display()))?;
    }
    for (number, path) in plan.mounts.iter().enumerate() {
        make_mount(number, path, plan).during(format_args!("make {}", path.display()))?;
    }
    if plan.read_only {
        seal(plan).during("make the root read-only")?;
    }
    Ok(())
}

/// Mounts the disks, and the overlay of them on `/new`.
fn mount_layers(plan: &Plan) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create("/dev/outgate")?;
    mount_disk(0, "/lower", MountFlags::RDONLY, "")?;
    mount_disk(1, DISK, MountFlags::empty(), SCRATCH)?;
    let mut lower = "/lower".to_owned();
    for layer in 0..plan.layers {
        mount_disk(2 + layer, &format!("/layer{layer}"), MountFlags::RDONLY, "")?;
        lower.insert_str(0, &format!("/layer{layer}/upper:"));
    }
    if !plan.mounts.is_empty() {
        mount_disk(2 + plan.layers, MOUNTS, HARMLESS, SCRATCH)?;
    }
    fs::create_dir(format!("{DISK}/upper"))?;
    fs::create_dir(format!("{DISK}/work"))?;
    let layers = format!("lowerdir={lower},upperdir={DISK}/upper,workdir={DISK}/work");
    mount("overlay", "/new", MountFlags::NODEV, &format!("{layers},redirect_dir=on,index=off"))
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

/// Makes an empty file or folder for the user, which hides what the root has at `path`.
fn make_mount(number: usize, path: &Path, plan: &Plan) -> io::Result<()> {
    let make = |at: &Path| match path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        true => fs::create_dir_all(at),
        false => fs::File::options().append(true).create(true).open(at).map(drop),
    };
    make_parents(path)?;
    make(path)?;
    // One inside another mount is on that one's disk already.
    if !plan.mounts.iter().take(number).any(|outer| path.starts_with(outer)) {
        let own = Path::new(MOUNTS).join(number.to_string());
        make(&own)?;
        mount_bind(&own, path)?;
    }
    chown(path, Some(plan.uid), Some(plan.gid))
}

/// Makes the folders above `path`. Each belongs to the owner of the folder that it is made in.
fn make_parents(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().skip(1).take_while(|it| !it.exists()));
    for folder in missing.into_iter().rev() {
        let above = folder.parent().unwrap_or(folder).metadata()?;
        fs::create_dir(folder)?;
        chown(folder, Some(above.uid()), Some(above.gid()))?;
    }
    Ok(())
}

/// Makes the root's own mount read-only. Those on it stay as they are.
fn seal(plan: &Plan) -> io::Result<()> {
    for writable in [Path::new("/tmp"), &plan.home] {
        mount_bind_recursive(writable, writable)?;
    }
    Ok(mount_remount("/", MountFlags::BIND | MountFlags::RDONLY | HARMLESS, "")?)
}

fn mount_disk(number: u8, path: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    let device = &format!("/dev/vd{}", char::from(b'a' + number));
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

/// The mounts have a disk of their own, so that no snapshot holds them.
const MOUNTS: &str = "/dev/outgate/mounts";
/// For a disk that ends with the machine, where nothing is gained by flushing or tidying it.
const SCRATCH: &str = "nobarrier,noinit_itable";
const HARMLESS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
