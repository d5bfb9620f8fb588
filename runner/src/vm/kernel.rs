//! Finding the guest's kernel, and unpacking it once so that no boot has to.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use memchr::memmem;

use super::cache::{SourceDigest, VmCache};
use super::tool;
use crate::Error;
use crate::error::During;

/// Where `make setup` puts a kernel, with its modules beside it.
pub(crate) const PROVIDED: &str = "/usr/local/lib/outgate/guest/vmlinuz";

/// A Linux kernel for x86-64.
pub(super) struct Kernel {
    pub(super) path: PathBuf,
    /// What `uname -r` says in the guest.
    pub(super) release: String,
    /// The file as it was given.
    pub(super) image: File,
    /// The uncompressed kernel, unless it is packed in a way that we cannot undo.
    pub(super) elf: Option<File>,
    /// Whether `elf` has the entry point that QEMU needs.
    pub(super) has_pvh: bool,
}

/// The kernel that a microVM boots: `chosen`, or else the one that `make setup` provides.
pub fn find_kernel(chosen: Option<&Path>) -> Result<PathBuf, Error> {
    match chosen {
        Some(path) => path.canonicalize().during(format_args!("use the kernel {}", path.display())),
        None => Path::new(PROVIDED).canonicalize().map_err(|_| Error::NoKernel(PROVIDED)),
    }
}

impl Kernel {
    pub(super) fn open(path: PathBuf, cache: &VmCache) -> Result<Self, Error> {
        let step = format!("use the kernel {}", path.display());
        let metadata = fs::metadata(&path).during(&step)?;
        if !metadata.is_file() || metadata.len() > MAX_SIZE {
            return Err(not_a_kernel(&path));
        }
        let mut version = SourceDigest::default();
        version.note(&metadata);
        let entry = cache.entry("kernel", &path, version, |folder| {
            let parts = take_apart(fs::read(&path).during(&step)?);
            let mut parts = parts.ok_or_else(|| not_a_kernel(&path))?.into_iter();
            parts.try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes)).during(&step)
        })?;

        let mut release = String::new();
        entry.open("release").and_then(|mut it| it.read_to_string(&mut release)).during(&step)?;
        Ok(Self {
            image: entry.open("image").during(&step)?,
            elf: entry.open("vmlinux").ok(),
            has_pvh: entry.open("pvh").is_ok(),
            release,
            path,
        })
    }
}

/// The files of a kernel's entry in the cache. The image is among them because the original may be
/// for root's eyes only.
fn take_apart(image: Vec<u8>) -> Option<Vec<(&'static str, Vec<u8>)>> {
    let (release, elf) = if image.starts_with(ELF) {
        let mut banners = memmem::find_iter(&image, BANNER).map(|at| at + BANNER.len());
        (banners.find_map(|at| release_at(&image, at))?, Some(image.clone()))
    } else {
        // The offsets are those of the x86 boot protocol's header.
        image.get(0x202..)?.starts_with(b"HdrS").then_some(())?;
        let elf = payload(&image).and_then(|packed| tool::unpack(packed.to_vec()).ok());
        let release = release_at(&image, 0x200 + number(&image, 0x20e, 2)?)?;
        (release, elf.filter(|elf| elf.starts_with(ELF)))
    };
    let mut parts = vec![("release", release), ("image", image)];
    if let Some(elf) = elf {
        parts.extend(memmem::find(&elf, PVH_NOTE).map(|_| ("pvh", Vec::new())));
        parts.push(("vmlinux", elf));
    }
    Some(parts)
}

/// The compressed kernel within a bzImage.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let start = (number(image, 0x1f1, 1)? + 1) * 512 + number(image, 0x248, 4)?;
    let packed = image.get(start..)?.get(..number(image, 0x24c, 4)?)?;
    // The unpacked size follows the stream, except in gzip, whose own last field that is.
    if packed.starts_with(b"\x1f\x8b") {
        Some(packed)
    } else {
        packed.split_last_chunk::<4>().map(|(stream, _)| stream)
    }
}

fn release_at(image: &[u8], at: usize) -> Option<Vec<u8>> {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_+~".contains(byte);
    let release: Vec<u8> = image.get(at..)?.iter().copied().take_while(plain).collect();
    release.first()?.is_ascii_digit().then_some(release)
}

/// The little-endian number of `size` bytes at `at`.
fn number(image: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(image.get(at..at + size)?.iter().rfold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

fn not_a_kernel(path: &Path) -> Error {
    Error::Invalid(format!(
        "{} is not a Linux kernel for x86-64; --kernel takes a vmlinuz or a vmlinux",
        path.display()
    ))
}

const ELF: &[u8] = b"\x7fELF";
const BANNER: &[u8] = b"Linux version ";
/// The type and the owner of the ELF note `XEN_ELFNOTE_PHYS32_ENTRY`.
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";
/// Above a kernel with all its debugging information. The file is read whole.
const MAX_SIZE: u64 = 2 << 30;
