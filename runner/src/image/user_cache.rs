//! The image cache of a person who is not root: both ends of their talk with a launcher.
//!
//! The person's own process reads the files and talks to the registry, with their rights and their
//! login. The launcher gets only bytes, which it checks and unpacks into a cache that is theirs alone.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use outgate_api::broker;
use outgate_common::text::{self, error_chain};
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::error::{During, Error, Result, invalid};
use super::manifest::{BlobSource, Descriptor, Manifest};
use super::pull::{find_parts, may_be_cached};
use super::{Cache, Image, Progress, Pull, Reference, Summary};

/// Has the methods of a [`Cache`].
pub struct UserCache(pub(crate) Box<Launch>);

/// Starts a launcher, and gives it the task.
type Launch = dyn Fn(ImageTask) -> std::result::Result<UnixStream, crate::Error> + Send + Sync;

#[derive(Serialize, Deserialize)]
pub(crate) struct ImageTask(Request);

#[derive(Serialize, Deserialize)]
enum Request {
    Find(String),
    /// Each layer has its digest, its size, and whether the digest is a mere key.
    Store {
        name: String,
        config: Digest,
        layers: Vec<(Digest, u64, bool)>,
        max_size: u64,
    },
    List,
    /// With the ids.
    Prune(Vec<String>),
}

#[derive(Serialize, Deserialize)]
enum Reply {
    /// The client sends this part in chunks, each after its length. An empty one is the last.
    Wants(Digest),
    Image(Option<Image>),
    Images(Vec<Summary>),
    Failed(String),
}

impl UserCache {
    /// See [`Cache::list`].
    pub fn list(&self) -> Result<Vec<Summary>> {
        self.ask_for_list(Request::List)
    }

    /// See [`Cache::prune`].
    pub fn prune(&self, unwanted: impl Fn(&Summary) -> bool) -> Result<Vec<Summary>> {
        let ids = self.list()?.into_iter().filter(unwanted).map(|image| image.id);
        self.ask_for_list(Request::Prune(ids.collect()))
    }

    /// See [`Cache::pull`].
    pub fn pull(
        &self,
        reference: &Reference,
        how: &Pull,
        report: &mut dyn FnMut(Progress),
    ) -> Result<Image> {
        let name = reference.to_string();
        // It is asked in any case, so that someone without the role hears so before any download.
        let cached = hear(&self.send(Request::Find(name.clone()))?)?;
        if let (Reply::Image(Some(image)), true) = (cached, may_be_cached(reference, how)) {
            return Ok(image);
        }
        let (Manifest { config, layers }, mut source) =
            find_parts(reference, how, &std::env::temp_dir())?;
        let total = layers.iter().fold(0, |sum, it| it.size.saturating_add(sum));
        let layers = layers.into_iter().map(|it| (it.digest, it.size, it.unchecked)).collect();
        let launcher =
            self.send(Request::Store { name, config, layers, max_size: how.max_size })?;
        let (mut fetched, mut chunk) = (0, vec![0; CHUNK_BYTES]);
        loop {
            let digest = match hear(&launcher)? {
                Reply::Wants(digest) => digest,
                Reply::Image(Some(image)) => return Ok(image),
                _ => return Err(unexpected()),
            };
            let (mut blob, unpacked) = (source.blob(&digest)?, fetched);
            loop {
                let count = blob.read(&mut chunk).during(format_args!("fetch {digest}"))?;
                let length = u32::try_from(count).unwrap_or_default().to_le_bytes();
                let sent = (&launcher).write_all(&[&length, &chunk[..count]].concat());
                fetched = total.min(fetched + count as u64);
                report(Progress { fetched, unpacked, total });
                // A launcher that stops listening has said why.
                if count == 0 || sent.is_err() {
                    break;
                }
            }
        }
    }

    fn ask_for_list(&self, request: Request) -> Result<Vec<Summary>> {
        match hear(&self.send(request)?)? {
            Reply::Images(images) => Ok(images),
            _ => Err(unexpected()),
        }
    }

    fn send(&self, request: Request) -> Result<UnixStream> {
        self.0(ImageTask(request)).map_err(|error| match error {
            crate::Error::Unprivileged => Error::Unprivileged,
            error => invalid(error_chain(&error)),
        })
    }
}

impl ImageTask {
    /// Serves it from the cache in `folder`, which may hold `limit` bytes.
    pub(crate) fn serve(self, client: &UnixStream, folder: &Path, limit: u64) -> io::Result<()> {
        client.set_read_timeout(Some(PATIENCE))?;
        client.set_write_timeout(Some(PATIENCE))?;
        let answer = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)
                .during("make your cache")?;
            let cache = Cache::open(folder)?;
            match self.0 {
                Request::Find(name) => cache.find(&name).map(Reply::Image),
                Request::List => cache.list().map(Reply::Images),
                Request::Prune(ids) => cache.prune(|it| ids.contains(&it.id)).map(Reply::Images),
                Request::Store { name, config, layers, max_size } => {
                    // One at a time, so that the limit holds.
                    let turn = File::open(folder).and_then(|it| it.lock().map(|()| it));
                    let _turn = turn.during("lock your cache")?;
                    let layer = |(digest, size, unchecked)| Descriptor {
                        digest,
                        size,
                        unchecked,
                        platform: None,
                        annotations: None,
                    };
                    let manifest =
                        Manifest { config, layers: layers.into_iter().map(layer).collect() };
                    store(&cache, client, (&name, &manifest), max_size, limit)
                        .map(|image| Reply::Image(Some(image)))
                }
            }
        };
        broker::write(client, &answer().unwrap_or_else(|error| Reply::Failed(error.to_string())))
    }
}

fn store(
    cache: &Cache,
    client: &UnixStream,
    (name, manifest): (&str, &Manifest),
    max_size: u64,
    limit: u64,
) -> Result<Image> {
    // This removes what failed pulls have left.
    cache.prune(|_| false)?;
    let images = cache.list()?;
    let others = images.iter().flat_map(|it| &it.names).filter(|other| *other != name);
    if others.count().max(images.len()) >= MAX_NAMES || name.len() > MAX_NAME_BYTES {
        return Err(invalid(format_args!(
            "your cache can have {MAX_NAMES} images, with names of {MAX_NAME_BYTES} bytes; \
             `outgate image prune` makes room"
        )));
    }
    let room = limit.saturating_sub(images.iter().map(|it| it.size).sum());
    let how = Pull { max_size: max_size.min(room), ..Pull::default() };
    let stored = cache.store(name, manifest, &mut Sent(client), &how, &mut |_| {});
    stored.map_err(|error| match error.to_string().split_once(super::layer::TOO_LARGE) {
        Some(_) if room < max_size => invalid(format_args!(
            "it is larger than the {} that the operator's `user_limits.images` leaves you; \
             `outgate image prune` makes room",
            text::size(room)
        )),
        Some(_) | None => error,
    })
}

/// The parts that a client sends.
struct Sent<'a>(&'a UnixStream);

impl BlobSource for Sent<'_> {
    fn manifest(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.blob(digest)
    }

    fn blob(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        broker::write(self.0, &Reply::Wants(digest.clone())).during("ask for a part")?;
        Ok(Box::new(Chunks { chunk: self.0.take(0), has_ended: false }))
    }
}

struct Chunks<'a> {
    chunk: io::Take<&'a UnixStream>,
    has_ended: bool,
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.limit() == 0 && !self.has_ended {
            let mut length = [0; 4];
            self.chunk.get_mut().read_exact(&mut length)?;
            self.chunk.set_limit(u32::from_le_bytes(length).into());
            self.has_ended = self.chunk.limit() == 0;
        }
        self.chunk.read(buffer)
    }
}

impl Drop for Chunks<'_> {
    /// The next part follows the end of this one.
    fn drop(&mut self) {
        let _ = io::copy(self, &mut io::sink());
    }
}

fn hear(launcher: &UnixStream) -> Result<Reply> {
    match broker::read(launcher, MAX_REPLY_BYTES).during("hear from your cache")? {
        Reply::Failed(why) => Err(Error::Invalid(why)),
        reply => Ok(reply),
    }
}

fn unexpected() -> Error {
    invalid("the cache gave an answer to another question")
}

const CHUNK_BYTES: usize = 128 << 10;
/// Above the longest `Retry-After` that a client obeys.
const PATIENCE: Duration = Duration::from_mins(20);
const MAX_NAMES: usize = 64;
/// Room for a path.
const MAX_NAME_BYTES: usize = 4096;
/// Far above the list of a full cache, and an image's configuration.
const MAX_REPLY_BYTES: usize = 8 << 20;
