//! Erases what was deleted on a disk, by the bitmaps in which ext4 marks its used blocks.
//!
//! `FITRIM` is not enough: it skips blocks that are preallocated, and Firecracker has no discard. The
//! layout is the one that [`super::mke2fs`] asks for. A guest that changes it spoils only its own files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

/// Makes a hole of every free block. The file system must have been written out.
pub(super) fn erase(disk: &File) -> io::Result<()> {
    let (mut descriptor, mut bitmap) = ([0; DESCRIPTOR], [0; super::BLOCK as usize]);
    for group in 0..disk.metadata()?.len().div_ceil(GROUP * BLOCK) {
        disk.read_exact_at(&mut descriptor, BLOCK + group * DESCRIPTOR as u64)?;
        let [a, b, c, d, ..] = descriptor;
        let place = u64::from(u32::from_le_bytes([a, b, c, d]));
        // mke2fs leaves out a last group that is too small, and its descriptor is then empty.
        if place == 0 || descriptor[FLAGS] & NEVER_USED != 0 {
            continue;
        }
        disk.read_exact_at(&mut bitmap, place * BLOCK)?;
        let used =
            Vec::from_iter(bitmap.iter().flat_map(|it| (0..8).map(move |n| it >> n & 1 != 0)));
        let mut start = group * GROUP * BLOCK;
        for run in used.chunk_by(bool::eq) {
            let length = run.len() as u64 * BLOCK;
            if !run[0] {
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(disk, hole, start, length)?;
            }
            start += length;
        }
    }
    Ok(())
}

const BLOCK: u64 = super::BLOCK as u64;
/// The blocks of a group: one for each bit of its bitmap.
const GROUP: u64 = 8 * BLOCK;
/// The bytes of a group's descriptor, which starts with the number of its bitmap's block. The
/// descriptors follow the first block.
const DESCRIPTOR: usize = 32;
/// Where a descriptor has its flags.
const FLAGS: usize = 0x12;
/// `EXT4_BG_BLOCK_UNINIT`: the group has no bitmap yet.
const NEVER_USED: u8 = 2;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;
    use crate::{disk, programs};

    fn e2fsprogs(program: &'static str, arguments: &[&str]) -> Vec<u8> {
        let mut command = Command::new(programs::find(program, "e2fsprogs").unwrap());
        programs::run(command.args(arguments)).unwrap()
    }

    #[test]
    fn a_deleted_file_is_erased_in_every_group_and_all_else_stays() {
        // One whose last group is partial, and one whose last is too small to be made.
        for size in [2 * GROUP + 5000, 2 * GROUP + 10].map(|blocks| blocks * BLOCK) {
            let folder = tempfile::tempdir().unwrap();
            let [image, kept, gone] = ["image", "kept", "gone"].map(|it| folder.path().join(it));
            let file = File::create_new(&image).unwrap();
            disk::copy(&disk::blank(Some(size), folder.path()).unwrap(), &file).unwrap();
            fs::write(&kept, b"kept".repeat(5000)).unwrap();
            fs::write(&gone, b"gone".repeat(5000)).unwrap();
            let (image, kept, gone) = (image.to_str().unwrap(), kept.display(), gone.display());
            let steps = [
                format!("write {kept} a\nwrite {gone} b"),
                // The rest of the first group is taken, so that the next files lie in the second.
                format!("write /dev/null filler\nfallocate filler 0 {GROUP}"),
                format!("write {gone} c\nwrite {kept} d\nrm b\nrm c\n"),
            ];
            let script = folder.path().join("script");
            fs::write(&script, steps.join("\n")).unwrap();
            e2fsprogs("debugfs", &["-w", "-f", script.to_str().unwrap(), image]);
            let groups_with_it = || {
                let (mut groups, mut word) = (Vec::new(), [0; 4]);
                for block in 0..size / BLOCK {
                    file.read_exact_at(&mut word, block * BLOCK).unwrap();
                    groups.extend((&word == b"gone").then_some(block / GROUP));
                }
                groups.dedup();
                groups
            };
            assert_eq!(groups_with_it(), [0, 1]);

            erase(&file).unwrap();

            assert!(groups_with_it().is_empty());
            e2fsprogs("e2fsck", &["-fn", image]);
            for name in ["cat a", "cat d"] {
                assert_eq!(e2fsprogs("debugfs", &["-R", name, image]), b"kept".repeat(5000));
            }
        }
    }
}
