//! A sandbox's writable disk: a sparse file with ext4 in it, whose size is the sandbox's quota.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;

use outgate_common::file::if_present;
use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use crate::error::{During, Error};
use crate::programs;

/// An empty disk in the state folder. It has no name, so it goes with the last process that holds it.
///
/// Formatting takes longer than all the rest of a start, so it is done once for each size.
pub(crate) fn blank(size: u64, state_dir: &Path) -> Result<File, Error> {
    let folder = state_dir.join(FOLDER);
    let (path, step) =
        (folder.join(format!("blank-{size}")), format!("make a disk in {}", folder.display()));
    let template = match if_present(File::open(&path)).during(&step)? {
        Some(template) => template,
        None => format(mke2fs()?, size, state_dir, &path).during(&step)?,
    };
    let disk = tempfile::tempfile_in(&folder).during(&step)?;
    copy(&template, &disk).during(&step).map(|()| disk)
}

/// Copies a disk into an empty file. Its holes stay holes, and its blocks are shared if they can be.
pub(crate) fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    to.set_len(from.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
}

/// The command that makes a file system, but for its size and contents.
pub(crate) fn mke2fs() -> Result<Command, Error> {
    let mut command = Command::new(programs::find("mke2fs", "e2fsprogs")?);
    command.args(["-q", "-F", "-t", "ext4", "-m", "0", "-I", "256", "-b", &BLOCK.to_string()]);
    // Listed in full, since the host's defaults may be too new for a guest's kernel.
    command.args(["-O", "none,dir_index,ext_attr,extent,filetype,flex_bg,huge_file,large_file"]);
    command.args(["-O", "dir_nlink,sparse_super2,uninit_bg"]);
    command.args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"]);
    Ok(command)
}

fn format(mut mke2fs: Command, size: u64, state_dir: &Path, path: &Path) -> io::Result<File> {
    std::fs::create_dir_all(state_dir)?;
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir.join(FOLDER))?;
    let draft = NamedTempFile::new_in(state_dir.join(FOLDER))?;
    draft.as_file().set_len(size)?;
    programs::run(mke2fs.args(["-i", "8192", "-G", "1024"]).arg(draft.path()))?;
    // A template must not have its name before it has its blocks.
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?)
}

pub(crate) const BLOCK: u32 = 4096;
/// In the state folder. Another way of formatting needs another version.
const FOLDER: &str = "disks/v1";
