//! What a shim and the command that started it say to each other, on the shim's standard input.
//!
//! The command closes its end to abort the sandbox: while it starts, or at any time under `run`.

use std::ffi::OsString;
use std::path::PathBuf;

use outgate_api::actor::Claim;
use outgate_api::control::Sandbox;
use serde::{Deserialize, Serialize};

use crate::raw_path;
use crate::spec::SandboxSpec;

/// The only message to the shim.
#[derive(Serialize, Deserialize)]
pub(crate) struct Create {
    pub(crate) spec: SandboxSpec,
    pub(crate) gateway: GatewayChoice,
    #[serde(with = "raw_path")]
    pub(crate) runtime_dir: PathBuf,
    /// Who makes the sandbox, and why.
    pub(crate) claim: Claim,
}

/// Which gateway is to guard a new sandbox.
#[derive(Serialize, Deserialize)]
pub enum GatewayChoice {
    /// The daemon of the runtime folder.
    Daemon {
        /// Its state folder.
        state_dir: PathBuf,
    },
    /// An on-demand gateway, which is started unless one is running.
    OnDemand {
        /// Sandboxes with the same key share a gateway.
        key: String,
        /// The options that a new gateway is given.
        config: serde_json::Value,
        /// Its whole environment.
        env: Vec<(OsString, OsString)>,
    },
}

/// From the shim.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// A launcher's first. It comes with both ends of the pipe that is the shim's stderr.
    Warnings,
    /// The sandbox is guarded, and takes commands.
    Ready(Box<Sandbox>),
    /// It is gone, and its records are written. The error says why it failed to start or to end.
    Ended(Result<(), String>),
}

/// Above the largest policy and the largest environment.
pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The shim's name for itself, which is how it knows that it is one.
pub(crate) const PROGRAM: &str = "outgate-shim";
