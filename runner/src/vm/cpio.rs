//! The archive format of an initramfs, "newc".

/// An archive in the making. All that it holds belongs to root.
#[derive(Clone, Default)]
pub(super) struct Cpio(Vec<u8>);

impl Cpio {
    pub(super) fn folder(&mut self, path: &str) {
        self.add(path, libc::S_IFDIR | 0o755, b"");
    }

    pub(super) fn file(&mut self, path: &str, contents: &[u8]) {
        self.add(path, libc::S_IFREG | 0o555, contents);
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", 0, b"");
        // QEMU loads the archive at a page's start, as high as it fits below the last byte of memory.
        // A part of a page would land on the ACPI tables in the last one, and the kernel would hang.
        self.0.resize(self.0.len().next_multiple_of(PAGE), 0);
        self.0
    }

    fn add(&mut self, path: &str, mode: u32, contents: &[u8]) {
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let fields = [0, mode as usize, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, path.len() + 1, 0];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{fields}{path}\0").as_bytes(), contents] {
            self.0.extend_from_slice(part);
            self.0.resize(self.0.len().next_multiple_of(4), 0);
        }
    }
}

const PAGE: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_ends_with_a_page() {
        let mut archive = Cpio::default();
        archive.file("/init", &[1; 3500]);
        assert_eq!(archive.finish().len(), PAGE);
    }
}
