//! Container images: from a registry, a layout or an archive to a cached folder that can be a root.
//!
//! An image is hostile input. Its id is the digest of its configuration, which lists the digest of
//! every layer's contents; all are checked, so whoever supplies an id supplies the same files.

mod cache;
mod cached;
mod compression;
mod config;
mod credentials;
mod digest;
mod error;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod layer;
mod local;
mod manifest;
mod options;
mod pull;
mod reference;
mod registry;
mod retry;
mod root;
mod transport;
mod user_cache;

pub use self::cached::Image;
pub use cache::{Cache, Summary};
pub use error::Error;
pub use options::Pull;
pub use pull::Progress;
pub use reference::Reference;
pub(crate) use user_cache::ImageTask;
pub use user_cache::UserCache;
