//! Guards the sandboxes of other systems. Each integration is a client of the control API, for which it
//! finds or makes a container's veth, or of the runner.

pub mod cni;
pub mod docker;
pub mod e2b;
pub mod oci_hook;
pub mod podman;
