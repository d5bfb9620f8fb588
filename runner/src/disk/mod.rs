//! A sandbox's writable disk: a sparse file with ext4 in it, whose size is the sandbox's quota.

mod free_blocks;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::process::Command;

use outgate_common::file::{if_present, replace_synced};
use rustix::fs::{SeekFrom, ioctl_ficlone, seek, statvfs};
use rustix::io::Errno;

use crate::error::{During, Error};
use crate::programs;

/// An empty disk in the state folder. It has no name, so it goes with the last process that holds it.
///
/// Formatting takes longer than all the rest of a start. So it is done once for each size, and the
/// few blocks that it writes are kept, each after its offset.
pub(crate) fn blank(size: Option<u64>, state_dir: &Path) -> Result<File, Error> {
    let folder = state_dir.join(FOLDER);
    let step = format!("make a disk in {}", folder.display());
    fs::create_dir_all(state_dir).during(&step)?;
    let size = size.unwrap_or(default_size(room(state_dir).during(&step)?));
    let path = folder.join(format!("blank-{size}"));
    let blocks = match if_present(fs::read(&path)).during(&step)? {
        Some(blocks) => blocks,
        None => format(mke2fs()?, size, state_dir, &path).during(&step)?,
    };
    let make = || {
        let disk = tempfile::tempfile_in(&folder)?;
        disk.set_len(size)?;
        for (offset, block) in
            blocks.chunks(8 + BLOCK as usize).filter_map(<[u8]>::split_first_chunk)
        {
            disk.write_all_at(block, u64::from_le_bytes(*offset))?;
        }
        io::Result::Ok(disk)
    };
    make().during(&step)
}

/// Copies a disk that is written out and stands still, without what was deleted on it.
pub(crate) fn save(from: &File, to: &File) -> io::Result<()> {
    copy(from, to).and_then(|()| free_blocks::erase(to))
}

/// Copies a disk into an empty file. Its holes stay holes, and its blocks are shared if they can be.
pub(crate) fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    to.set_len(from.metadata()?.len())?;
    for_each_extent(from, |start, length| {
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(length), &mut to).map(drop)
    })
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

/// The journal shares the file system, and all new connections stop if that is full. So no one
/// sandbox can fill it by default: this is what it may take.
pub(crate) fn room(state_dir: &Path) -> io::Result<u64> {
    let found = statvfs(state_dir)?;
    Ok(spare(found.f_bavail.saturating_mul(found.f_frsize)))
}

fn spare(free: u64) -> u64 {
    free - SPARE.min(free / 2)
}

/// The size of a disk in `state_dir` for which none is given.
pub fn default_disk_size(state_dir: &Path) -> io::Result<u64> {
    room(state_dir.ancestors().find(|it| it.exists()).unwrap_or(state_dir)).map(default_size)
}

/// Powers of two keep the sizes few.
pub(crate) fn default_size(room: u64) -> u64 {
    1 << room.clamp(MIN_DISK, DEFAULT_SIZE).ilog2()
}

fn format(mut mke2fs: Command, size: u64, state_dir: &Path, path: &Path) -> io::Result<Vec<u8>> {
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir.join(FOLDER))?;
    let disk = tempfile::tempfile_in(state_dir.join(FOLDER))?;
    disk.set_len(size)?;
    mke2fs.args(["-i", "8192", "-G", "1024"]);
    programs::run(mke2fs.arg(format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd())))?;
    let (mut blocks, mut block, whole) = (Vec::new(), [0; BLOCK as usize], u64::from(BLOCK));
    for_each_extent(&disk, |start, length| {
        for offset in
            (start / whole..(start + length).div_ceil(whole).min(size / whole)).map(|it| it * whole)
        {
            disk.read_exact_at(&mut block, offset)?;
            if block.iter().any(|byte| *byte != 0) {
                blocks.extend(offset.to_le_bytes().into_iter().chain(block));
            }
        }
        Ok(())
    })?;
    replace_synced(path, &blocks, 0o600).map(|()| blocks)
}

/// Calls `visit` with the start and the length of each part of `file` that is no hole.
fn for_each_extent(
    file: &File,
    mut visit: impl FnMut(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        visit(start, end - start)?;
    }
}

pub(crate) const BLOCK: u32 = 4096;
pub(crate) const MIN_DISK: u64 = 16 << 20;
/// The file is sparse: the host gives only what the sandbox writes.
const DEFAULT_SIZE: u64 = 16 << 30;
/// The journal's default size.
const SPARE: u64 = 2_000_000_000;
/// In the state folder. Another way of formatting needs another version.
const FOLDER: &str = "disks/v1";

#[cfg(test)]
mod tests {
    use super::{default_size, spare};

    #[test]
    fn the_default_disk_leaves_room_for_the_journal() {
        let mebibytes = [1 << 20, 18 << 10, 17 << 10, 5 << 10, 1 << 10, 0];
        let sizes = mebibytes.map(|free| default_size(spare(free << 20)) >> 20);
        assert_eq!(sizes, [16 << 10, 16 << 10, 8 << 10, 2 << 10, 512, 16]);
    }
}
