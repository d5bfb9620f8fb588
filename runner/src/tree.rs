//! Changes to a root whose contents may be hostile.
//!
//! The kernel resolves every path as the sandbox would, so no link can lead a write out of the root.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use outgate_guest::accounts::MAX_BYTES;
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, fchmod, fstat,
    mkdirat, openat2, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::sys;
use crate::user::User;

/// No file in such a mount gives privilege or reaches a device.
pub(crate) const HARMLESS: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
/// What is there may be a FIFO.
const READING: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK);
/// Far more than the Java runtimes or the browser policies of a root.
const MAX_LISTED: usize = 256;
/// A lookup of `..` gives up when any mount or rename on the machine overlaps it.
const LOOKUP_TRIES: usize = 64;
/// A millisecond apart.
const SEAL_TRIES: usize = 5000;

/// A mounted root.
pub(crate) struct Tree(OwnedFd);

impl Tree {
    /// Attaches `mount` on a new folder of the working directory.
    pub(crate) fn plant(mount: OwnedFd, name: &str) -> io::Result<Self> {
        fs::create_dir(name)?;
        move_mount(&mount, "", CWD, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(Self(mount))
    }

    /// The root in `folder`, for reading.
    pub(crate) fn look_at(folder: &Path) -> io::Result<Self> {
        Ok(Self(File::open(folder)?.into()))
    }

    /// Makes a mount point and attaches `mount` there.
    pub(crate) fn mount(&self, mount: OwnedFd, path: &str) -> io::Result<OwnedFd> {
        self.make_mount_point(&mount, path.as_ref())?;
        self.attach(&mount, path.as_ref()).map(|()| mount)
    }

    /// Makes a folder or a file at `path`, whichever `mount` needs, unless something is there.
    pub(crate) fn make_mount_point(&self, mount: &OwnedFd, path: &Path) -> io::Result<()> {
        if is(mount, FileType::Directory)? {
            self.make_folder(path).map(drop)
        } else if self.open(path, OFlags::PATH).is_err() {
            self.write(path, b"")
        } else {
            Ok(())
        }
    }

    /// Attaches `mount` on the existing `path`.
    pub(crate) fn attach(&self, mount: &OwnedFd, path: &Path) -> io::Result<()> {
        self.attach_on(mount, self.open(path, OFlags::PATH)?, path)
    }

    /// The same for a `path` that has been opened as `target`.
    pub(crate) fn attach_on(
        &self,
        mount: &OwnedFd,
        target: OwnedFd,
        path: &Path,
    ) -> io::Result<()> {
        let identity = |fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        if identity(&target)? == identity(&self.0)? {
            return Err(io::Error::other(format!("{} is a link to the root", path.display())));
        }
        match (is(mount, FileType::Directory)?, is(&target, FileType::Directory)?) {
            (true, false) => return Err(Errno::NOTDIR.into()),
            (false, true) => return Err(Errno::ISDIR.into()),
            _ => {}
        }
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(move_mount(mount, "", target, "", flags)?)
    }

    /// Opens a folder, making it and its parents if need be. Each belongs to the owner of the one above.
    pub(crate) fn make_folder(&self, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
        let (path, flags) = (path.as_ref(), OFlags::PATH | OFlags::DIRECTORY);
        match self.open(path, flags) {
            Err(Errno::NOENT) => {
                let (parent, name) = self.unlink(path)?;
                let above = fstat(&parent)?;
                mkdirat(&parent, name, Mode::from(0o755))?;
                give(&parent, name, User { uid: above.st_uid, gid: above.st_gid })?;
                Ok(self.open(path, flags)?)
            }
            opened => Ok(opened?),
        }
    }

    /// Makes a folder for `owner`, unless something is at `path`.
    pub(crate) fn make_folder_for(&self, path: &Path, owner: User) -> io::Result<()> {
        if self.inode(path).is_some() {
            return Ok(());
        }
        let (parent, name) = self.unlink(path)?;
        mkdirat(&parent, name, 0o755.into())?;
        give(&parent, name, owner)
    }

    /// Sets the mode of a folder.
    pub(crate) fn set_mode(&self, folder: &str, mode: u32) -> io::Result<()> {
        Ok(fchmod(self.open(folder.as_ref(), OFlags::DIRECTORY)?, mode.into())?)
    }

    /// Makes `path` a folder, in place of a link or a file.
    pub(crate) fn force_folder(&self, path: &str) -> io::Result<()> {
        match self.unlink(path.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => Ok(()),
            unlinked => unlinked.and_then(|_| self.make_folder(path)).map(drop),
        }
    }

    /// Writes a new file, in place of a link or a file.
    pub(crate) fn write(&self, path: impl AsRef<Path>, contents: &[u8]) -> io::Result<()> {
        let (parent, name) = self.unlink(path.as_ref())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(rustix::fs::openat(parent, name, flags, Mode::from(0o644))?).write_all(contents)
    }

    /// The text of a regular file, if the root's own mount has one. We are root, so a link must not
    /// lead us to a file of the host in another mount.
    pub(crate) fn read(&self, path: &str) -> Option<String> {
        let file = self.resolve(path.as_ref(), READING, ResolveFlags::NO_XDEV).ok()?;
        read_regular(file, MAX_BYTES).map(|it| String::from_utf8_lossy(&it).into_owned())
    }

    /// The first `most` bytes of a regular file, if there is one.
    pub(crate) fn read_bytes(&self, path: &Path, most: u64) -> Option<Vec<u8>> {
        read_regular(self.open(path, READING).ok()?, most)
    }

    /// The paths in a folder, sorted. There are none if it cannot be read.
    pub(crate) fn list(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = self.open(folder, OFlags::RDONLY | OFlags::DIRECTORY).and_then(Dir::new);
        let entries = entries.into_iter().flatten().take(MAX_LISTED).flatten();
        let mut paths: Vec<_> = entries
            .filter(|entry| ![c".", c".."].contains(&entry.file_name()))
            .map(|entry| folder.join(OsStr::from_bytes(entry.file_name().to_bytes())))
            .collect();
        paths.sort();
        paths
    }

    /// The device and the inode that `path` leads to.
    pub(crate) fn inode(&self, path: &Path) -> Option<(u64, u64)> {
        self.open(path, OFlags::PATH).and_then(fstat).ok().map(|stat| (stat.st_dev, stat.st_ino))
    }

    pub(crate) fn is_link(&self, path: &Path) -> bool {
        let itself = self.open(path, OFlags::PATH | OFlags::NOFOLLOW);
        itself.is_ok_and(|it| is(it, FileType::Symlink).unwrap_or(false))
    }

    /// Whether a file can be written at `path`: it is no folder, and all above it are or can be.
    pub(crate) fn has_room_for(&self, path: &Path) -> bool {
        match self.open(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Ok(found) => is(found, FileType::Directory).is_ok_and(|is_folder| !is_folder),
            Err(errno) => errno == Errno::NOENT,
        }
    }

    /// Makes the root and these of its mounts read-only.
    pub(crate) fn seal(&self, mounts: &[OwnedFd]) -> io::Result<()> {
        mounts.iter().chain([&self.0]).try_for_each(seal)
    }

    /// Frees the name of `path`, and gives its folder and that name.
    fn unlink<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a Path)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let parent = self.make_folder(parent)?;
        match unlinkat(&parent, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok((parent, name.as_ref())),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Opens `path` as a process with this root would.
    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        self.resolve(path, flags, ResolveFlags::empty())
    }

    /// Like [`Self::open`], with further limits on the way.
    pub(crate) fn resolve(
        &self,
        path: &Path,
        flags: OFlags,
        more: ResolveFlags,
    ) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | more;
        let open = |_| openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
        let mut tries = (0..LOOKUP_TRIES).map(open);
        tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }
}

/// Makes a mount read-only and [`HARMLESS`].
pub(crate) fn seal(mount: &OwnedFd) -> io::Result<()> {
    let seal = || sys::restrict_mount(mount, HARMLESS | MOUNT_ATTR_RDONLY, false);
    // A child that another thread has just forked holds our writable files until it executes.
    let is_busy = |error: io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    for _ in (0..SEAL_TRIES).take_while(|_| seal().is_err_and(is_busy)) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    seal()
}

/// A new file system, attached nowhere yet. An option with an empty value is a flag.
///
/// Only a devpts holds devices that work, and only an overlay setuid programs.
pub(crate) fn new_mount(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    let source = options.iter().all(|(key, _)| *key != "source").then_some(("source", kind));
    for (key, value) in source.iter().chain(options) {
        match *value {
            "" => fsconfig_set_flag(&context, *key)?,
            value => fsconfig_set_string(&context, *key, value)?,
        }
    }
    fsconfig_create(&context)?;
    let mut flags = MountAttrFlags::empty();
    flags.set(MountAttrFlags::MOUNT_ATTR_NOSUID, kind != "overlay");
    flags.set(MountAttrFlags::MOUNT_ATTR_NODEV, kind != "devpts");
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

/// A bind mount of `path`, attached nowhere yet.
pub(crate) fn clone_mount(path: impl AsRef<Path>, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(open_tree(CWD, path.as_ref(), flags)?)
}

/// A path that leads to `file`, for calls that take no descriptor.
pub(crate) fn path_of(file: impl AsFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd())
}

fn read_regular(file: OwnedFd, most: u64) -> Option<Vec<u8>> {
    is(&file, FileType::RegularFile).ok().filter(|regular| *regular)?;
    let mut bytes = Vec::new();
    File::from(file).take(most).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn give(folder: &OwnedFd, name: &Path, User { uid, gid }: User) -> io::Result<()> {
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    Ok(chownat(folder, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn is(file: impl AsFd, kind: FileType) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode) == kind)
}
