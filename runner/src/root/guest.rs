//! The same root as a container has, as the makings of a guest's disk.

use std::path::{Path, PathBuf};
use std::{io, panic, thread};

use super::{ROOT, SYSTEM, enter_bundle, etc, leave_host_mounts, open_rootfs, plant_root};
use crate::error::During;
use crate::tree::{Tree, new_mount};
use crate::{Error, SandboxSpec};

/// The parts of the host that the default root is made of.
pub(crate) fn default_sources() -> io::Result<Vec<PathBuf>> {
    Ok([SYSTEM.map(PathBuf::from).into(), etc::borrowed()?, vec![etc::ALTERNATIVES.into()]]
        .concat())
}

/// Shows `rootfs` or the default root to `read` and its children, with all in `omitted` empty. The
/// empty folder `at` is mounted on, where only they can see it.
pub(crate) fn show(
    rootfs: Option<&Path>,
    omitted: &[PathBuf],
    at: &Path,
    read: impl FnOnce(&Path) -> Result<(), Error> + Send,
) -> Result<(), Error> {
    let assemble = || {
        leave_host_mounts().during("make a mount namespace")?;
        let rootfs = rootfs.map(open_rootfs).transpose()?;
        enter_bundle(at).during(format_args!("lay the root out in {}", at.display()))?;
        let (root, _) = plant_root(rootfs)?;
        // What is private in /etc was never copied.
        for path in omitted.iter().filter(|path| !path.starts_with("/etc")) {
            empty(&root, path).during(format_args!("leave {} out of the root", path.display()))?;
        }
        read(&at.join(ROOT))
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().spawn_scoped(scope, assemble);
        builder.during("start a thread")?.join().unwrap_or_else(|e| panic::resume_unwind(e))
    })
}

/// The files of `/etc` that tell a guest who it is.
pub(crate) fn identity(spec: &SandboxSpec) -> io::Result<[(&'static str, String); 4]> {
    let root = spec.rootfs.as_deref().map(Tree::look_at).transpose()?;
    Ok(etc::identity(spec, |path| root.as_ref()?.read(path)))
}

fn empty(root: &Tree, path: &Path) -> io::Result<()> {
    if path.is_dir() {
        root.attach(&new_mount("tmpfs", &[("mode", "755")])?, path)
    } else {
        root.write(path, b"")
    }
}
