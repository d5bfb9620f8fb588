//! From a reference to an image in the cache.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::compression::decompress;
use super::config::ImageConfig;
use super::digest::Hashing;
use super::error::{During, Result, invalid};
use super::layer::{self, UnpackBudget};
use super::local::Local;
use super::manifest::{BlobSource, Descriptor, Manifest, checked, parse};
use super::reference::ImageLocation;
use super::registry::RegistryClient;
use super::root::Root;
use super::{Cache, Image, Pull, Reference};

/// How far a pull has come, in bytes of the layers as they are stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// How many have arrived.
    pub fetched: u64,
    /// How many have been unpacked.
    pub unpacked: u64,
    /// How many there are.
    pub total: u64,
}

impl Cache {
    /// The image that `reference` names, fetched if need be. A path is looked at every time.
    pub fn pull(
        &self,
        reference: &Reference,
        how: &Pull,
        report: &mut dyn FnMut(Progress),
    ) -> Result<Image> {
        let name = reference.to_string();
        if may_be_cached(reference, how)
            && let Some(image) = self.find(&name)?
        {
            return Ok(image);
        }
        let (manifest, mut source) = find_parts(reference, how, &self.folder)?;
        self.store(&name, &manifest, &mut *source, how, report)
    }

    /// Unpacks the image of `manifest` unless it is here, and has `name` lead to it.
    pub(super) fn store(
        &self,
        name: &str,
        manifest: &Manifest,
        source: &mut dyn BlobSource,
        how: &Pull,
        report: &mut dyn FnMut(Progress),
    ) -> Result<Image> {
        let image = self.obtain(&manifest.config, |root| {
            let progress = Progress::default();
            Puller { source, scratch: &self.folder, progress, report }.fill(root, manifest, how)
        })?;
        self.remember(name, &image).map(|()| image)
    }
}

/// Whether the image that this name led to last time will do.
pub(super) fn may_be_cached(reference: &Reference, how: &Pull) -> bool {
    matches!(reference.0, ImageLocation::Remote(_)) && !how.refresh
}

/// What `reference` stands for now, and where its parts come from.
pub(super) fn find_parts(
    reference: &Reference,
    how: &Pull,
    scratch: &Path,
) -> Result<(Manifest, Box<dyn BlobSource>)> {
    Ok(match &reference.0 {
        ImageLocation::Remote(remote) => {
            let mut registry = RegistryClient::new(remote, how)?;
            (registry.resolve()?, Box::new(registry))
        }
        ImageLocation::Local { path, name, .. } => {
            let mut local = Local::open(path, scratch, how.max_size)?;
            (local.resolve(name.as_deref())?, Box::new(local))
        }
    })
}

struct Puller<'a> {
    source: &'a mut dyn BlobSource,
    scratch: &'a Path,
    progress: Progress,
    report: &'a mut dyn FnMut(Progress),
}

impl Puller<'_> {
    fn fill(&mut self, root: &Path, manifest: &Manifest, how: &Pull) -> Result<(Vec<u8>, u64)> {
        let text = self.source.blob(&manifest.config)?;
        let text = checked(text, &manifest.config, "the configuration")?;
        let config: ImageConfig = parse(&text, "image's configuration")?;
        config.platform.require_ours()?;
        let contents = config.rootfs.diff_ids.as_deref().unwrap_or_default();
        if contents.len() != manifest.layers.len() {
            return Err(invalid("the manifest and the configuration list different layers"));
        }
        if contents.len() > MAX_LAYERS {
            return Err(invalid(format_args!("it has over {MAX_LAYERS} layers")));
        }
        self.progress.total = manifest.layers.iter().fold(0, |sum, it| it.size.saturating_add(sum));
        UnpackBudget::new(how.max_size).spend(self.progress.total).during("fetch the layers")?;

        let root = fs::set_permissions(root, Permissions::from_mode(0o755))
            .and_then(|()| Root::open(root))
            .during("make the image's root")?;
        let budget = UnpackBudget::new(how.max_size);
        for (number, (layer, contents)) in (1..).zip(manifest.layers.iter().zip(contents)) {
            let what = format!("layer {number}");
            let step = format_args!("unpack {what}");
            let stored = Watched(self.fetch(layer, &what)?, |count| {
                self.progress.unpacked += count;
                (self.report)(self.progress);
            });
            let mut tar = Hashing::new(decompress(stored).during(step)?);
            layer::apply(&root, &mut tar, &budget).during(step)?;
            contents.check(&tar.finish(), &what)?;
        }
        if let Some(workdir) = config.process().workdir() {
            layer::confine(workdir)
                .and_then(|path| root.make_folders(&path, |_, _, _| Ok(())))
                .during("make the image's working directory")?;
        }
        Ok((text, budget.used()))
    }

    /// Copies a layer to a nameless file, so that no parser sees it before its digest is checked.
    fn fetch(&mut self, layer: &Descriptor, what: &str) -> Result<File> {
        let step = format_args!("fetch {what}");
        let mut file = tempfile::tempfile_in(self.scratch).during(step)?;
        let mut blob = Hashing::new(Watched(self.source.blob(&layer.digest)?, |count| {
            self.progress.fetched += count;
            (self.report)(self.progress);
        }));
        let mut limited = BufReader::with_capacity(BUFFER, (&mut blob).take(layer.size));
        io::copy(&mut limited, &mut file).and_then(|_| file.rewind()).during(step)?;
        if !layer.unchecked {
            layer.digest.check(&blob.finish(), what)?;
        }
        Ok(file)
    }
}

/// A reader that tells how many bytes pass.
struct Watched<R, F: FnMut(u64)>(R, F);

impl<R: Read, F: FnMut(u64)> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| (self.1)(*count as u64))
    }
}

/// Twice what Docker can mount.
const MAX_LAYERS: usize = 256;
/// Large enough that system calls do not show.
const BUFFER: usize = 128 << 10;
