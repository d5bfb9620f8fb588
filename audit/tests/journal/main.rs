//! The real recorder, real writers and the reader, on folders of their own.

#![expect(clippy::unwrap_used, reason = "a helper's failure is the test's failure")]

mod followers;
mod format;
mod reading;
mod recording;
mod rendering;
mod retention;
mod rig;
mod verifying;
