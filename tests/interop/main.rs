//! The real binary against real servers that `scripts/setup-interop` installs, one module for each.

mod kubernetes;
mod opensearch;
mod server;
