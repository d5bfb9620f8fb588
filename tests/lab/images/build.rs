//! Images made from nothing, in each form that Outgate reads.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::{env, fs};

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::support::*;

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const OURS: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A tar whose names are written as given, however odd.
pub(crate) struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub(crate) fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// A shell and its tools.
    pub(crate) fn busybox() -> Result<Self> {
        let path = env::var_os("PATH").context("there is no PATH")?;
        let program = env::split_paths(&path).find_map(|it| fs::read(it.join("busybox")).ok());
        let tar = Self::new().file("bin/busybox", program.context("run `make setup`")?);
        let tools = ["sh", "cat", "echo", "id", "stat", "find", "sort"];
        Ok(tools.iter().fold(tar, |tar, tool| tar.symlink(&format!("bin/{tool}"), "busybox")))
    }

    pub(crate) fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, contents.as_ref(), |_| {})
    }

    pub(crate) fn symlink(self, path: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, path, target)
    }

    pub(crate) fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, b"", |it| it.set_link_name_literal(target).expect("a short name"))
    }

    pub(crate) fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        contents: &[u8],
        edit: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, contents).expect("memory takes anything");
        self
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        self.0.into_inner().expect("memory takes anything")
    }
}

/// An image whose layers are stored plain, with gzip and with zstd, in turn.
pub(crate) struct Image {
    pub(crate) config: Vec<u8>,
    pub(crate) plain: Vec<Vec<u8>>,
    pub(crate) stored: Vec<Vec<u8>>,
    pub(crate) manifest: Vec<u8>,
}

impl Image {
    pub(crate) fn new(process: Value, layers: impl IntoIterator<Item = Tar>) -> Self {
        let plain: Vec<_> = layers.into_iter().map(Tar::bytes).collect();
        let ids: Vec<_> = plain.iter().map(|it| digest(it)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": ids});
        let config =
            json!({"os": "linux", "architecture": OURS, "config": process, "rootfs": rootfs});
        let config = config.to_string().into_bytes();
        let (mut stored, mut layers) = (Vec::new(), Vec::new());
        for (tar, suffix) in plain.iter().zip(["", "+gzip", "+zstd"].into_iter().cycle()) {
            let blob = match suffix {
                "+gzip" => gzip(tar),
                "+zstd" => compress_to_vec(&tar[..], CompressionLevel::Fastest),
                _ => tar.clone(),
            };
            layers.push(descriptor(
                &format!("application/vnd.oci.image.layer.v1.tar{suffix}"),
                &blob,
            ));
            stored.push(blob);
        }
        let pointer = descriptor("application/vnd.oci.image.config.v1+json", &config);
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": pointer, "layers": layers});
        Self { config, plain, stored, manifest: manifest.to_string().into() }
    }

    /// One that prints `text` when it is given no command.
    pub(crate) fn saying(text: &str) -> Result<Self> {
        let layers = [Tar::busybox()?, Tar::new().file("a", text), Tar::new().file("b", "\n")];
        Ok(Self::new(json!({"Cmd": ["cat", "/a", "/b"]}), layers))
    }

    /// The files of an OCI layout in which it has the tag `1`.
    pub(crate) fn layout(&self) -> BTreeMap<String, Vec<u8>> {
        let mut entry = descriptor(MANIFEST, &self.manifest);
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": "1"});
        let index = json!({"schemaVersion": 2, "manifests": [entry]}).to_string();
        let blobs = self.stored.iter().chain([&self.config, &self.manifest]);
        let rest = [("index.json", &*index), ("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)];
        let rest = rest.map(|(path, text)| (path.into(), text.into()));
        blobs.map(|blob| (blob_path(blob), blob.clone())).chain(rest).collect()
    }

    /// Writes a layout, and gives its reference.
    pub(crate) fn write(&self, folder: &Path) -> Result<String> {
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        self.layout().iter().try_for_each(|(path, bytes)| fs::write(folder.join(path), bytes))?;
        Ok(format!("oci:{}", folder.display()))
    }
}

pub(crate) fn descriptor(kind: &str, blob: &[u8]) -> Value {
    json!({"mediaType": kind, "digest": digest(blob), "size": blob.len()})
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub(crate) fn blob_path(bytes: &[u8]) -> String {
    format!("blobs/{}", digest(bytes).replace(':', "/"))
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("memory takes anything")
}
