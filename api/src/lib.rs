//! What crosses a process boundary: audit records, control types and worker messages.

pub mod archive;
pub mod authority;
pub mod chain;
pub mod channel;
pub mod client;
pub mod control;
pub mod denial;
pub mod exporter;
pub mod journal;
pub mod kubernetes;
pub mod record;
pub mod recorder;
pub mod secret;
pub mod worker;
