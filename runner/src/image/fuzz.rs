//! Unpacking without digests or a cache, for `fuzz/`.

use std::path::Path;

use super::compression::decompress;
use super::error::{During, Error};
use super::layer::{self, UnpackBudget};
use super::root::Root;

/// Applies the layers, as they are stored, to `folder`.
pub fn unpack(layers: &[Vec<u8>], folder: &Path, max_size: u64) -> Result<(), Error> {
    let (root, budget) = (Root::open(folder).during("open the root")?, UnpackBudget::new(max_size));
    let apply = |stored: &Vec<u8>| layer::apply(&root, decompress(&stored[..])?, &budget);
    layers.iter().try_for_each(apply).during("unpack a layer")
}
