//! Advice for a mounted git worktree or submodule, whose repository lies outside the mount.
//!
//! Mounting that repository unasked would hand the sandbox its hooks and its other branches. An
//! earlier sandbox may have written the `.git` file, so it counts only if the repository points back,
//! from outside every mount.

use std::path::{Path, PathBuf};

use outgate_common::{file, text};
use outgate_runner::Mount;

/// What to mount so that git works in `mount`, if it does not as things are.
pub(super) fn advice(mount: &Mount, all: &[Mount]) -> Option<String> {
    let source = mount.source.canonicalize().ok()?;
    let named = PathBuf::from(read(&source.join(".git"))?.strip_prefix("gitdir:")?.trim());
    let (git_dir, inside) =
        (source.join(&named).canonicalize().ok()?, normalise(&mount.destination.join(named)));
    let shows = |it: &Mount| {
        let below = inside.strip_prefix(&it.destination);
        below.is_ok_and(|below| it.source.join(below).canonicalize().is_ok_and(|it| it == git_dir))
    };
    let holds = |it: &Mount| it.source.canonicalize().is_ok_and(|it| git_dir.starts_with(it));
    if all.iter().any(shows) || all.iter().any(holds) {
        return None;
    }
    let (mode, shown) = (if mount.writable { ":rw" } else { "" }, mount.source.display());
    let leads_to = |path: &str, wanted: &Path| {
        git_dir.join(path.trim()).canonicalize().is_ok_and(|it| it == wanted)
    };
    let is_worktree = git_dir.parent().is_some_and(|it| it.ends_with("worktrees"));
    if is_worktree
        && read(&git_dir.join("gitdir")).is_some_and(|back| leads_to(&back, &source.join(".git")))
    {
        let (from, to) =
            (git_dir.ancestors().nth(2)?.display(), inside.ancestors().nth(2)?.display());
        return Some(format!(
            "{shown} is a git worktree, so git also needs --mount {from}:{to}{mode}"
        ));
    }
    let config = read(&git_dir.join("config"))?;
    config.lines().find(|line| {
        line.trim().strip_prefix("worktree =").is_some_and(|it| leads_to(it, &source))
    })?;
    let top = git_dir.ancestors().find(|it| it.ends_with(".git"))?.parent()?;
    let (to, below) = (&mount.destination, source.strip_prefix(top).ok()?);
    Some(format!(
        "{shown} is a git submodule, so git needs the project around it: use --mount {}:{}{mode} --workdir {}",
        top.display(),
        to.display(),
        to.join(below).display()
    ))
}

fn read(path: &Path) -> Option<String> {
    let bytes = file::read_all(file::open_regular(path).ok()?, MAX_FILE_BYTES).ok()?;
    Some(text::decode(&bytes).into_owned())
}

/// Resolves `..` in a path of the sandbox.
fn normalise(path: &Path) -> PathBuf {
    path.iter().fold(PathBuf::new(), |mut path, name| {
        if name == ".." {
            path.pop();
        } else {
            path.push(name);
        }
        path
    })
}

const MAX_FILE_BYTES: usize = 1 << 20;
