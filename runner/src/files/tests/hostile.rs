//! Archives that no honest init writes.

use std::ffi::OsStr;

use outgate_guest::archive::{Entry, Kind, LIMITS, Limits, Writer};

use super::{ROOT, Yard};
use crate::files::Manifest;
use crate::files::place::Place;
use crate::files::stage::Stage;

/// A root folder with these entries, each inside the last folder before it, and all setuid.
fn forge(entries: &[(&str, Kind)]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut to = Writer::new(&mut archive).unwrap();
    let entries = [&[("../chosen", Kind::Folder)], entries].concat();
    for (name, kind) in &entries {
        let entry = Entry { kind: kind.clone(), mode: 0o7755, modified: i64::MIN };
        to.entry(OsStr::new(name), &entry).unwrap();
        if *kind == Kind::File {
            to.content(&b"evil\n"[..], |_| ()).unwrap();
        }
    }
    entries.iter().filter(|it| it.1 == Kind::Folder).for_each(|_| to.close().unwrap());
    to.finish().unwrap();
    archive
}

#[test]
fn nothing_is_written_outside_the_destination() {
    let yard =
        Yard::with("mkdir to out; echo safe >out/f; ln -s ../out to/was; ln -s ../out/f to/f");
    let (long, file) = ("n".repeat(256), ("f", Kind::File));
    for (entries, complaint) in [
        (vec![("../out/f", Kind::File)], "cannot be a name"),
        (vec![("..", Kind::Folder), file.clone()], "cannot be a name"),
        (vec![("", Kind::File)], "cannot be a name"),
        (vec![("a\0", Kind::File)], "cannot be a name"),
        (vec![(&long, Kind::File)], "longer than 255 bytes"),
        (vec![("d", Kind::Folder); 129], "more than 128 deep"),
        (vec![(&long[1..], Kind::Folder); 17], "longer than 4095 bytes"),
        (vec![("l", Kind::Link("../out".into())), ("l", Kind::Folder), file.clone()], "twice"),
        (vec![("was", Kind::Folder), file.clone()], "not a directory"),
    ] {
        let error = yard.receive(&forge(&entries), ".", "to", ROOT).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    let archive = forge(&[file]);
    assert!(yard.receive(&archive, ".", "to/was", ROOT).unwrap_err().contains("symbolic link"));
    assert!(yard.receive(&archive, "was", "to", ROOT).unwrap_err().contains("not a directory"));

    // A link in the way of a file is replaced, not written through.
    yard.receive(&archive, ".", "to", ROOT).unwrap();
    assert_eq!(yard.files("."), "out/f:safe to/f:evil");
    assert_eq!(yard.sh("ls -A . to"), ".:\nout\nto\n\nto:\nf\nwas\n");
}

#[test]
fn no_special_bit_is_set_and_a_folder_that_was_there_keeps_its_mode() {
    let yard = Yard::with("mkdir -m 700 to");
    yard.receive(&forge(&[("d", Kind::Folder), ("f", Kind::File)]), ".", "to", ROOT).unwrap();
    assert_eq!(yard.sh("stat -c %a to to/d to/d/f"), "700\n755\n755\n");
}

#[test]
fn each_limit_holds_to_the_unit() {
    let yard = Yard::with("mkdir to");
    let place = Place::of(&yard.path("to")).unwrap();
    let archive = forge(&[("a", Kind::File), ("b", Kind::File)]);
    let fits = |limits| Stage::receive(&archive[..], &place, limits, &Manifest::new()).is_ok();
    assert!(fits(Limits { bytes: 10, entries: 3, text: 2 }));
    assert!(!fits(Limits { bytes: 9, ..LIMITS }));
    assert!(!fits(Limits { entries: 2, ..LIMITS }));
    assert!(!fits(Limits { text: 1, ..LIMITS }));
    assert_eq!(yard.sh("ls -A to"), "");
}

#[test]
fn no_damaged_byte_reaches_a_panic_or_the_outside() {
    let yard = Yard::with("mkdir to");
    let archive = forge(&[("d", Kind::Folder), ("l", Kind::Link("..".into())), ("f", Kind::File)]);
    for index in 0..archive.len() {
        for byte in [0, b'.', b'/', b')', b'd', 0xff] {
            let mut damaged = archive.clone();
            damaged[index] = byte;
            let _ = yard.receive(&damaged, &format!("{index}-{byte}"), "to", ROOT);
        }
    }
    assert_eq!(yard.sh("ls -A; find . -name '.outgate-*'"), "to\n");
}
