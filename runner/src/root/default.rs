//! The default root: the host's programs and libraries, and little else of the host.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use outgate_api::roles::Credentials;

use super::layers::Layers;
use super::{ROOT, etc, packages};
use crate::error::{During, Error};
use crate::thread::in_parallel;
use crate::tree::{Tree, path_of};

/// The folders of programs and libraries. Where `/usr` is merged, all but the first are links.
pub(crate) const SYSTEM: [&str; 7] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// The parts of the host that the default root is made of.
pub(crate) fn sources() -> io::Result<Vec<PathBuf>> {
    let folders = SYSTEM.into_iter().chain([ALTERNATIVES, packages::DATABASE]);
    Ok(folders.map(PathBuf::from).chain(etc::borrowed(true)?).collect())
}

/// Mounts the root, and returns it with the mounts on it. It is ready for a package manager if it
/// `has_packages`.
pub(super) fn plant(
    layers: &Layers,
    has_packages: bool,
    reader: &Credentials,
    account: &str,
) -> Result<(Tree, Vec<OwnedFd>), Error> {
    fs::create_dir(SKELETON).during("make the root")?;
    let (filled, mounts) = in_parallel(
        || fill_skeleton(has_packages, reader, account),
        || show_all(layers, has_packages),
    )
    .during("start a thread")?;
    let mounts = filled.and(mounts)?;
    let root = layers.overlay(SKELETON, ROOT).and_then(|it| Tree::plant(it, ROOT));
    let root = root.during("make the root")?;
    let attach = |(path, mount)| root.mount(mount, path).during(format_args!("mount {path}"));
    let mounts = mounts.into_iter().map(attach).collect::<Result<_, _>>()?;
    Ok((root, mounts))
}

fn fill_skeleton(has_packages: bool, reader: &Credentials, account: &str) -> Result<(), Error> {
    etc::borrow_from_host(SKELETON.as_ref(), has_packages, reader)?;
    if has_packages {
        packages::prepare(SKELETON.as_ref(), account).during("make the root's folders")?;
    }
    Ok(())
}

/// An overlay for each of the host's folders that the root shows, with its path.
fn show_all(layers: &Layers, has_packages: bool) -> Result<Vec<(&'static str, OwnedFd)>, Error> {
    let mut mounts = Vec::new();
    let shown =
        SYSTEM.into_iter().chain([ALTERNATIVES]).chain(has_packages.then_some(packages::DATABASE));
    for path in shown.filter(|path| Path::new(path).exists()) {
        let inside = format!("{SKELETON}{path}");
        let shown = match fs::read_link(path) {
            Ok(target) if SYSTEM.contains(&path) => symlink(target, inside),
            Ok(_) | Err(_) => fs::create_dir_all(inside)
                .and_then(|()| show(layers, path))
                .map(|mount| mounts.push((path, mount))),
        };
        shown.during(format_args!("lay an overlay over the host's {path}"))?;
    }
    Ok(mounts)
}

fn show(layers: &Layers, path: &str) -> io::Result<OwnedFd> {
    let (folder, name) = (File::open(path)?, path.trim_start_matches('/').replace('/', "-"));
    let own = layers.adopt(&folder, &name, SYSTEM.contains(&path))?;
    layers.overlay(&own.unwrap_or(path_of(&folder)), &name)
}

/// The lowest layer of the root, within the bundle.
const SKELETON: &str = "skeleton";
/// Hundreds of links and nothing else, so it is mounted, which is faster than a copy.
const ALTERNATIVES: &str = "/etc/alternatives";
