//! `/dev/init pack PATH` and `/dev/init unpack PATH`: the sandbox's end of a transfer.
//!
//! Both are ordinary commands with the rights of the sandbox's user, so plain paths will do.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::archive::{Entry, Kind, LIMITS, Reader, Writer, check_path, make_parents, name_of};

pub(crate) fn pack(source: &Path) -> io::Result<()> {
    fs::symlink_metadata(source).map_err(at(source))?;
    // Rust's own stdout would flush at every newline in the data.
    let mut to = Writer::new(File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    send(&mut to, source, Path::new(""), name_of(source).unwrap_or_default())?;
    to.finish()
}

fn send(to: &mut Writer<File>, path: &Path, relative: &Path, name: &OsStr) -> io::Result<()> {
    check_path(relative)?;
    let (entry, file, names) = match open(path) {
        Ok(opened) => opened,
        // Other commands may be at work in the folder.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return to.entry(name, &Entry { kind: Kind::Unreadable, mode: 0, modified: 0 });
        }
        Err(error) => return Err(at(path)(error)),
    };
    to.entry(name, &entry)?;
    if let Some(file) = file {
        to.content(file, |_| ()).map_err(at(path))?;
    }
    for name in names {
        send(to, &path.join(&name), &relative.join(&name), name.as_os_str())?;
    }
    if entry.kind == Kind::Folder { to.close() } else { Ok(()) }
}

/// An entry, with its content if it is a file and its names if it is a folder.
fn open(path: &Path) -> io::Result<(Entry, Option<File>, Vec<PathBuf>)> {
    let metadata = fs::symlink_metadata(path)?;
    let (mut file, mut names) = (None, Vec::new());
    let kind = if metadata.is_file() {
        file = Some(File::open(path)?);
        Kind::File
    } else if metadata.is_dir() {
        for child in fs::read_dir(path)? {
            names.push(child?.file_name().into());
        }
        names.sort();
        Kind::Folder
    } else if metadata.is_symlink() {
        Kind::Link(fs::read_link(path)?)
    } else {
        Kind::Special
    };
    Ok((Entry::new(kind, &metadata), file, names))
}

pub(crate) fn unpack(destination: &Path) -> io::Result<()> {
    let (mut from, entry) = Reader::open(io::stdin().lock(), LIMITS)?;
    make_parents(destination).map_err(at(destination))?;
    let into = destination.is_dir() && !from.name.is_empty();
    let root = if into { destination.join(&from.name) } else { destination.to_owned() };

    let mut made = Vec::new();
    let mut next = Some((root.clone(), entry));
    while let Some((path, entry)) = next {
        if entry.kind != Kind::Folder {
            receive(&mut from, &path, &entry).map_err(at(&path))?;
        } else if !path.is_dir() {
            fs::create_dir(&path).map_err(at(&path))?;
            made.push((path, entry));
        }
        next = from.next_entry()?.map(|(path, entry)| (root.join(path), entry));
    }
    // Last, since filling a folder changes its time, and its mode may forbid that.
    made.iter().rev().try_for_each(|(path, entry)| stamp(&File::open(path)?, entry))
}

fn receive(from: &mut Reader<impl Read>, path: &Path, entry: &Entry) -> io::Result<()> {
    let partial = path.with_file_name(format!(".outgate-{}", std::process::id()));
    let mut fill = |mut file: File| {
        from.content(|chunk| file.write_all(chunk)).and_then(|()| stamp(&file, entry))
    };
    let written = match &entry.kind {
        // Nothing can be renamed onto it.
        Kind::File if is_mount_point(path) => return fill(File::create(path)?),
        Kind::File => match File::create_new(&partial) {
            Ok(file) => fill(file),
            // A file may be the user's to write in a folder that is not.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return fill(File::create(path)?);
            }
            Err(error) => return Err(error),
        },
        Kind::Link(target) => symlink(target, &partial),
        Kind::Folder | Kind::Special | Kind::Unreadable => return Ok(()),
    };
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}

fn is_mount_point(path: &Path) -> bool {
    let found = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn stamp(file: &File, entry: &Entry) -> io::Result<()> {
    file.set_modified(entry.time())?;
    file.set_permissions(Permissions::from_mode(entry.mode))
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
