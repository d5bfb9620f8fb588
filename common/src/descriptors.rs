//! The descriptors that go with a serialised value to another process. The value names each by its
//! [`Index`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

/// A list of descriptors. Those that nobody takes are closed with it.
#[derive(Default)]
pub struct Descriptors(Vec<Option<OwnedFd>>);

/// A place in a list of [`Descriptors`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Index(usize);

impl Descriptors {
    /// Adds a descriptor.
    pub fn push(&mut self, descriptor: impl Into<OwnedFd>) -> Index {
        self.0.push(Some(descriptor.into()));
        Index(self.0.len() - 1)
    }

    /// Adds a copy of a descriptor.
    pub fn copy(&mut self, descriptor: impl AsFd) -> io::Result<Index> {
        Ok(self.push(descriptor.as_fd().try_clone_to_owned()?))
    }

    /// Removes a descriptor, and leaves the others in their places.
    pub fn take<T: From<OwnedFd>>(&mut self, Index(index): Index) -> io::Result<T> {
        let descriptor = self.0.get_mut(index).and_then(Option::take);
        descriptor.map(T::from).ok_or_else(|| io::Error::other("a descriptor is missing"))
    }

    /// All that have not been taken, in order.
    pub fn all(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().flatten().map(AsFd::as_fd).collect()
    }
}

impl Extend<OwnedFd> for Descriptors {
    fn extend<I: IntoIterator<Item = OwnedFd>>(&mut self, descriptors: I) {
        self.0.extend(descriptors.into_iter().map(Some));
    }
}
