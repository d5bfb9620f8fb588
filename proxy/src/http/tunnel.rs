//! A connection after its origin has agreed to switch protocols, as for a WebSocket.

use std::io;

use hyper::body::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};

use super::layer::Io;
use crate::secrets::{MaskedReader, WebSocketMasker};

/// Both streams, each with the bytes of the new protocol that were read along with the HTTP.
pub(crate) struct Tunnel<C, O> {
    pub(super) client: (C, Bytes),
    pub(super) origin: (O, Bytes),
    /// The origin's bytes must pass through this if its host has a secret.
    pub(super) masker: Option<Box<WebSocketMasker>>,
}

/// How a session, or the tunnel that it became, has ended.
pub(crate) enum SessionEnd {
    /// Both connections are to be closed cleanly.
    Closed,
    /// Both connections are to be reset. The text is the `detail` of the `close` record.
    Reset(Option<String>),
    /// The relay has recorded the end, and has chosen how the sockets close.
    Relayed,
}

impl<C: Io, O: Io> Tunnel<C, O> {
    /// Copies in both directions until both have ended. `on_origin_end` is called when the client has
    /// been sent the origin's last byte.
    pub(super) async fn copy(
        self,
        on_origin_end: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let ((from_client, mut to_client), (from_origin, mut to_origin)) =
            (split(self.client.0), split(self.origin.0));
        let out = async {
            copy(&mut (&*self.client.1).chain(from_client), &mut to_origin).await?;
            to_origin.shutdown().await
        };
        let back = async {
            let mut from_origin =
                MaskedReader::new((&*self.origin.1).chain(from_origin), self.masker);
            copy(&mut from_origin, &mut to_client).await?;
            to_client.shutdown().await?;
            on_origin_end()
        };
        tokio::try_join!(out, back).map(drop)
    }
}
