//! A blob as one stream of bytes, over however many connections it takes.

use std::io::{self, Read};

use ureq::BodyReader;
use ureq::http::StatusCode;

use super::{RegistryClient, cut_short, header};
use crate::image::error::Result;
use crate::image::retry::{Retries, Retryable};

/// Its reader checks the digest, so a server that resumes with other bytes gains nothing.
pub(super) struct Download<'a> {
    registry: &'a mut RegistryClient,
    path: String,
    body: BodyReader<'static>,
    /// How many bytes have been read.
    offset: u64,
    retries: Retries,
    /// The offset at which `retries` began to count.
    counted_from: u64,
}

impl<'a> Download<'a> {
    pub(super) fn start(registry: &'a mut RegistryClient, path: String) -> Result<Self> {
        let mut retries = registry.retries();
        let body = retries.run(|| open(registry, &path, 0))?;
        Ok(Self { registry, path, body, offset: 0, retries, counted_from: 0 })
    }

    fn resume(&mut self, error: &io::Error) -> Result<()> {
        if self.offset - self.counted_from >= HEADWAY {
            (self.retries, self.counted_from) = (self.registry.retries(), self.offset);
        }
        self.retries.wait(cut_short(error))?;
        self.body = self.retries.run(|| open(self.registry, &self.path, self.offset))?;
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.body.read(buffer) {
                Ok(count) => {
                    self.offset += count as u64;
                    return Ok(count);
                }
                Err(error) => self.resume(&error).map_err(io::Error::other)?,
            }
        }
    }
}

/// The blob from `offset` on. If the server cannot send just that, the start is read and dropped.
fn open(registry: &mut RegistryClient, path: &str, offset: u64) -> Retryable<BodyReader<'static>> {
    let mut response = registry.get(path, offset)?;
    if response.status() != StatusCode::OK && offset > 0 {
        let wanted = format!("bytes {offset}-");
        if header(&response, "content-range").any(|range| range.starts_with(&wanted)) {
            return Ok(response.into_body().into_reader());
        }
        response = registry.get(path, 0)?;
    }
    let mut body = response.into_body().into_reader();
    io::copy(&mut (&mut body).take(offset), &mut io::sink()).map_err(|error| cut_short(&error))?;
    Ok(body)
}

/// After this many bytes earlier failures are forgotten, so a large layer survives a bad link.
const HEADWAY: u64 = 1 << 20;
