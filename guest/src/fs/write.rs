//! Writes a file from stdin. An upload that breaks off leaves it as it was.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::fchown;
use std::path::Path;

use super::{Caller, open_regular};
use crate::records::copy_pieces;

/// How the name of a file that is still arriving starts.
pub(super) const PARTIAL: &str = ".outgate-upload-";

pub(super) fn write(caller: &Caller, path: &Path) -> io::Result<()> {
    caller.make_parents(path)?;
    let own = |file: &File| fchown(file, Some(caller.user.uid), Some(caller.user.gid));
    match File::create_new(path) {
        Ok(mut file) => own(&file)
            .and_then(|()| copy_pieces(&mut io::stdin().lock(), &mut file))
            .inspect_err(|_| drop(fs::remove_file(path))),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // It is written in place, and so keeps its owner, its mode and its links.
            let mut file = open_regular(File::options().write(true).create(true), path)?;
            let mut whole = receive(path)?;
            file.set_len(0)?;
            io::copy(&mut whole, &mut file).map(drop)
        }
        Err(error) => Err(error),
    }
}

/// All of stdin, in a file without a name on the file system of `path`.
fn receive(path: &Path) -> io::Result<File> {
    let partial = path.with_file_name(format!("{PARTIAL}{}", std::process::id()));
    let mut file = File::options().read(true).write(true).create_new(true).open(&partial)?;
    fs::remove_file(&partial)?;
    copy_pieces(&mut io::stdin().lock(), &mut file)?;
    file.rewind().map(|()| file)
}
