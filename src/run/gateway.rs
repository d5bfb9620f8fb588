//! The gateway that a run gets.

use std::time::Duration;

use outgate_api::client::{self, Client};
use outgate_daemon::{Config, PrivateGateway};

use crate::options::Options;

pub(crate) enum Gateway {
    Daemon(Client),
    Private(PrivateGateway),
}

impl Gateway {
    /// Only a daemon that is not there gives way to a private gateway. One that fails or turns us
    /// away is an error, or its ceiling could be had off by stalling it.
    ///
    /// A private gateway's CA is good for the sandbox's `life`, and little more.
    pub(crate) async fn find_or_start(options: &Options, life: Duration) -> anyhow::Result<Self> {
        let client = options.client();
        match client.gateway().await {
            Ok(daemon) => options.check_against(&daemon).map(|()| Self::Daemon(client)),
            Err(client::Error::NoDaemon(_)) => {
                let ca_lifetime = life.saturating_add(CA_MARGIN);
                let config = Config { max_sandboxes: 1, ca_lifetime, ..options.gateway.clone() };
                Ok(Self::Private(PrivateGateway::start(config).await?))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn client(&self) -> Client {
        match self {
            Self::Daemon(client) => client.clone(),
            Self::Private(gateway) => gateway.client(),
        }
    }

    pub(crate) async fn stop(self) {
        if let Self::Private(gateway) = self {
            gateway.stop().await;
        }
    }
}

/// For the start, and for a guest whose clock runs fast.
const CA_MARGIN: Duration = Duration::from_hours(24);
