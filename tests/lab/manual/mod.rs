//! The manual says what is true: its references lead somewhere, and its examples work.
//!
//! The pages are read when the tests run, so an edit needs no build. `docs/testing.md` says how to
//! write an example.

mod examples;
mod guides;
mod help;
mod page;
mod project;
mod references;
mod scenes;
mod snapshots;
mod stage;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const GUIDES: &str = "docs/guides/";

/// Fails with every fault at once, a line or more each.
#[track_caller]
fn assert_no_faults(faults: &[String]) {
    assert!(faults.is_empty(), "the manual has faults:\n{}", faults.join("\n"));
}
