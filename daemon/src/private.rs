//! A gateway for the length of one run.

use std::os::unix::net::UnixStream;

use outgate_api::client::{self, Client};

use crate::config::Config;
use crate::error::Error;
use crate::handle::Handle;
use crate::http;

/// The daemon's own code, with nothing saved and no socket that another process could reach.
pub struct PrivateGateway(Handle);

impl PrivateGateway {
    /// Starts it on the current tokio runtime.
    pub async fn start(config: Config) -> Result<Self, Error> {
        Handle::start(config, None).await.map(Self)
    }

    /// A client of its API.
    pub fn client(&self) -> Client {
        let api = http::api(self.0.clone());
        Client::with(move || {
            let connect = || {
                let (ours, theirs) = UnixStream::pair()?;
                ours.set_nonblocking(true)?;
                tokio::spawn(http::serve_caller(
                    api.clone(),
                    tokio::net::UnixStream::from_std(ours)?,
                ));
                std::io::Result::Ok(theirs)
            };
            connect().map_err(|error| client::Error::Broken(error.into()))
        })
    }

    /// Returns once every record is on disk.
    pub async fn stop(self) {
        self.0.stop().await;
    }
}
