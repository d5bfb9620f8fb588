//! Where targets run, so that a parser which does escape, as root, finds nothing of the machine.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::unix::fs::{MetadataExt, chroot, lchown};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::thread::UnshareFlags;

/// The folder that a target is given to write in.
pub(crate) const INSIDE: &str = "/in";
/// The owner of every file in the jail, so that no escape fails for want of rights.
pub(crate) const OWNER: u32 = 4321;

pub(crate) fn leave_network() -> io::Result<()> {
    unshare(UnshareFlags::NEWNET)
}

/// Makes a small, empty file system this thread's root.
pub(crate) fn enter(keep_working_folder: bool) -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let mount_new = |kind: &str, at: &Path, options: &CStr| {
        mount(kind, at, kind, MountFlags::NODEV | MountFlags::NOSUID, options)
    };
    let root = env::temp_dir();
    mount_new("tmpfs", &root, c"size=64m")?;
    let [proc, work] = MOUNTS.map(|name| root.join(name));
    fs::create_dir(&proc)?;
    mount_new("proc", &proc, c"subset=pid")?;
    fs::create_dir(&work)?;
    if keep_working_folder {
        mount_bind(".", &work)?;
    }
    env::set_current_dir(work)?;
    chroot(root)?;

    for folder in [INSIDE, "/out", "/out/b"] {
        fs::create_dir(folder)?;
        lchown(folder, Some(OWNER), Some(OWNER))?;
    }
    ["/a", "/out/a", "/out/b/a"].into_iter().try_for_each(|file| {
        fs::write(file, "canary")?;
        lchown(file, Some(OWNER), Some(OWNER))
    })
}

/// Empties [`INSIDE`], and gives it.
pub(crate) fn empty_folder() -> &'static Path {
    fs::remove_dir_all(INSIDE).expect("the folder is still one");
    fs::create_dir(INSIDE).expect("the jail has room");
    lchown(INSIDE, Some(OWNER), Some(OWNER)).expect("we are root");
    Path::new(INSIDE)
}

/// Runs `work`, which may change nothing outside [`INSIDE`] and leave no device in it.
pub(crate) fn watch<T>(work: impl FnOnce() -> T) -> T {
    let outside = || {
        let mut tree = tree(Path::new("/"));
        tree.retain(|path, _| !path.starts_with(INSIDE));
        let traits = |it: fs::Metadata| {
            let times = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
            (it.ino(), it.mode(), it.uid(), it.nlink(), it.len(), times)
        };
        Vec::from_iter(tree.into_iter().map(|(path, metadata)| (path, traits(metadata))))
    };
    let before = outside();
    let outcome = work();
    assert_eq!(outside(), before, "something outside has changed");
    for (path, metadata) in tree(Path::new(INSIDE)) {
        assert_eq!(metadata.rdev(), 0, "{path:?} is a device");
    }
    outcome
}

/// All that is below `root` and has a path short enough to be asked about. No link is followed.
pub(crate) fn tree(root: &Path) -> BTreeMap<PathBuf, fs::Metadata> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).into_iter().flatten() {
            let entry = entry.expect("the folder can be listed");
            if folder == Path::new("/") && MOUNTS.iter().any(|name| entry.file_name() == *name) {
                continue;
            }
            let metadata = entry.metadata().expect("the entry is there");
            folders.extend(metadata.is_dir().then(|| entry.path()));
            found.insert(entry.path(), metadata);
        }
    }
    found
}

#[allow(unsafe_code)]
fn unshare(namespace: UnshareFlags) -> io::Result<()> {
    // SAFETY: only the descriptor table is unsafe to unshare, and no caller asks for that.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespace) }?)
}

const MOUNTS: [&str; 2] = ["proc", "working-folder"];
