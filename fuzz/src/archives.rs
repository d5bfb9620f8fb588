//! A guest's archives, copied out and merged back into a folder that has links to the outside.

use std::error::Error;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use outgate_runner::User;
use outgate_runner::files::fuzz::{bring_back, copy_out};
use rustix::process::Uid;
use rustix::thread::set_thread_res_uid;

use crate::{Target, assert_harmless, jail, prefixed};

pub(crate) const TARGET: Target =
    Target { name: "archives", check, seeds, max_bytes: 512, uses_files: true };

/// The input is a byte that says whether this is a mount, and the archive.
fn check(input: &[u8]) -> Option<()> {
    let (mode, archive) = input.split_first()?;
    let (is_mount, folder) = (mode % 2 == 1, jail::empty_folder());
    let edit = || fs::write(folder.join("b/a"), EDIT).expect("it is ours");
    let owner = User { uid: jail::OWNER, gid: jail::OWNER };
    let outcome = jail::watch(|| {
        // Root would start a thread to do the same.
        set_thread_res_uid(None, Uid::from_raw(owner.uid), None).expect("we are root");
        furnish(folder).expect("the jail has room");
        let outcome = match is_mount {
            true => bring_back(archive, folder, owner, edit),
            false => copy_out(archive, folder, owner),
        };
        set_thread_res_uid(None, Uid::ROOT, None).expect("we were root");
        outcome
    });

    if is_mount {
        let kept = fs::read_to_string(folder.join("b/a")).ok();
        assert_eq!(kept.as_deref(), Some(EDIT), "the host's work is lost");
    }
    let is_stage = |path: &Path| path.to_string_lossy().starts_with("/in/.outgate-");
    let names_one = archive.windows(8).any(|name| name == b"outgate-");
    for (path, metadata) in jail::tree(folder) {
        assert_eq!(metadata.mode() & 0o6000, 0, "{path:?} is setuid or setgid");
    }
    assert!(names_one || !jail::tree(folder).keys().any(|path| is_stage(path)), "a stage is left");
    let explain = |error: &outgate_runner::Error| {
        assert_harmless(&format!("{error} {}", error.source().expect("it has a cause")));
    };
    outcome.inspect_err(explain).ok()?.notes.iter().for_each(|note| assert_harmless(note));
    Some(())
}

fn furnish(folder: &Path) -> std::io::Result<()> {
    fs::create_dir(folder.join("b"))?;
    fs::write(folder.join("a"), "sent")?;
    fs::write(folder.join("b/a"), "sent")?;
    symlink("../out", folder.join("c"))?;
    symlink("/out/a", folder.join("d"))
}

fn seeds() -> Vec<Vec<u8>> {
    let entry = |tag: u8, name: &str| {
        [&[tag][..], &prefixed(4, name.as_bytes()), &0o6755u32.to_be_bytes(), &[0; 8]].concat()
    };
    let file = |name| [entry(b'f', name), prefixed(4, b"new"), prefixed(4, b"")].concat();
    let link = |name, to: &str| [entry(b'l', name), prefixed(4, to.as_bytes())].concat();
    let folder =
        |name, inner: &[Vec<u8>]| [entry(b'd', name), inner.concat(), b")".into()].concat();
    let archive =
        |mode, inner: &[Vec<u8>]| [&[mode], &b"outgate\x01"[..], &folder("", inner)].concat();
    let usual = [file("d"), folder("b", &[file("a"), link("e", "../../out")]), entry(b's', "f")];
    let swapped = [link("b", "/out/b"), folder("c", &[file("a")]), entry(b'u', "a")];
    vec![archive(0, &usual), archive(1, &usual), archive(1, &swapped)]
}

const EDIT: &str = "the host's own work";
