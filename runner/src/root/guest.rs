//! The same root as a container has, as the makings of a guest's disk.

use std::io;
use std::path::{Path, PathBuf};

use super::layers::Layers;
use super::{ROOT, enter_bundle, leave_host_mounts, open_rootfs, plant_root};
use crate::error::{During, Error};
use crate::thread::on_new_thread;
use crate::tree::{Tree, new_mount};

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
        let rootfs = rootfs.map(|it| open_rootfs(it, None)).transpose()?;
        enter_bundle(at).during(format_args!("lay the root out in {}", at.display()))?;
        // Guests share this root, whichever of the two they add.
        let (reader, accounts) = (crate::unprivileged::reader(None), "sandbox, user");
        let (root, _) = plant_root(&Layers::default(), rootfs, true, &reader, accounts)?;
        // What is private in /etc was never copied.
        for path in omitted.iter().filter(|path| !path.starts_with("/etc")) {
            empty(&root, path).during(format_args!("leave {} out of the root", path.display()))?;
        }
        read(&at.join(ROOT))
    };
    on_new_thread(assemble).during("start a thread")?
}

fn empty(root: &Tree, path: &Path) -> io::Result<()> {
    if path.is_dir() {
        root.attach(&new_mount("tmpfs", &[("mode", "755")])?, path)
    } else {
        root.write(path, b"")
    }
}
