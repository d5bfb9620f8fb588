//! The gateway's options: as they are written, and as they are in force.

mod approvals;
mod changes;
mod export;
mod folders;
mod gateway;
mod kubernetes;
mod options;
mod roles;
mod secrets;
mod settings;
mod upstream_proxy;
mod values;
mod webhook;

pub(crate) use self::changes::{ConfigInForce, FixedOptions};
pub use self::export::Export;
pub(crate) use self::gateway::MAX_SERVICES;
pub use self::gateway::{Config, DockerOptions, Listen};
pub use self::kubernetes::Kubernetes;
pub use self::options::Options;
pub(crate) use self::options::{parse_file, without_quotes};
pub(crate) use self::roles::Roles;
pub(crate) use self::secrets::ConfiguredSecret;
pub use self::settings::{GATEWAY_HEADING, Settings};
pub(crate) use self::webhook::{AnswerListener, Webhook};
