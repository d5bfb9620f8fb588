//! Guards the containers of other systems. Each integration finds or makes a container's veth, and
//! is a client of the control API.

pub mod cni;
pub mod docker;
pub mod oci_hook;
pub mod podman;
