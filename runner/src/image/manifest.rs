//! From an index or a manifest to the configuration and layers for this machine.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::error::{During, Result, invalid};

/// Something that holds an image's parts. Nothing it returns has been checked.
pub(super) trait BlobSource {
    fn manifest(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>>;
    fn blob(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>>;
}

/// The parts of one image.
pub(super) struct Manifest {
    pub(super) config: Digest,
    pub(super) layers: Vec<Descriptor>,
}

/// A pointer to a part.
#[derive(Clone, Deserialize)]
pub(super) struct Descriptor {
    pub(super) digest: Digest,
    pub(super) size: u64,
    pub(super) platform: Option<Platform>,
    pub(super) annotations: Option<BTreeMap<String, String>>,
    /// Whether `digest` is a mere key, as in older archives. The contents are checked all the same.
    #[serde(skip)]
    pub(super) unchecked: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// An index or a manifest, OCI's or Docker's. Their fields tell them apart.
#[derive(Deserialize)]
pub(super) struct Document {
    pub(super) manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl Document {
    /// Follows indexes down to the manifest for this machine.
    pub(super) fn resolve(mut self, source: &mut dyn BlobSource) -> Result<Manifest> {
        for _ in 0..MAX_NESTING {
            let digest = match (self.manifests, self.config) {
                (Some(choices), None) => choose(&choices)?.digest.clone(),
                (None, Some(Descriptor { digest, .. })) => {
                    return Ok(Manifest {
                        config: digest,
                        layers: self.layers.unwrap_or_default(),
                    });
                }
                _ => return Err(invalid("the manifest is neither OCI's nor Docker's schema 2")),
            };
            self =
                parse(&checked(source.manifest(&digest)?, &digest, "the manifest")?, "manifest")?;
        }
        Err(invalid(format_args!("indexes are nested more than {MAX_NESTING} deep")))
    }
}

impl Platform {
    pub(super) fn require_ours(&self) -> Result<()> {
        if self.is_ours() { Ok(()) } else { Err(foreign([self])) }
    }

    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == architecture()
    }
}

/// Reads a small document whole.
pub(super) fn slurp(reader: impl Read, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_DOCUMENT as u64 + 1)
        .read_to_end(&mut bytes)
        .during(format_args!("read {what}"))?;
    if bytes.len() > MAX_DOCUMENT {
        return Err(invalid(format_args!("{what} is larger than {} MiB", MAX_DOCUMENT >> 20)));
    }
    Ok(bytes)
}

/// Reads a small document that must have this digest.
pub(super) fn checked(reader: impl Read, digest: &Digest, what: &str) -> Result<Vec<u8>> {
    let bytes = slurp(reader, what)?;
    digest.check(&Digest::of(&bytes), what).map(|()| bytes)
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8], kind: &str) -> Result<T> {
    serde_json::from_slice(bytes).during(format_args!("understand the {kind}"))
}

/// The lowest variant runs on every processor of its family. An entry without a platform may be
/// another index, so it comes last.
fn choose(choices: &[Descriptor]) -> Result<&Descriptor> {
    let platforms = || choices.iter().filter_map(|it| Some((it, it.platform.as_ref()?)));
    let ours = platforms().filter(|(_, it)| it.is_ours()).min_by_key(|(_, it)| &it.variant);
    ours.map(|(choice, _)| choice)
        .or_else(|| choices.iter().find(|choice| choice.platform.is_none()))
        .ok_or_else(|| foreign(platforms().map(|(_, platform)| platform)))
}

fn foreign<'a>(offered: impl IntoIterator<Item = &'a Platform>) -> super::Error {
    let offered: Vec<_> =
        offered.into_iter().map(|it| format!("{}/{}", it.os, it.architecture)).collect();
    invalid(format_args!(
        "it is built for [{}]; build it with --platform linux/{}",
        offered.join(", "),
        architecture()
    ))
}

/// This machine's architecture, as Go names it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// What registries accept for a manifest.
pub(super) const MAX_DOCUMENT: usize = 4 << 20;
/// A layout's index, a multi-architecture index and a manifest are three.
const MAX_NESTING: usize = 8;
