//! TLS that we terminate, for the hosts that have rules for requests or a secret.
//!
//! One client connection has one origin connection at a time, and shares it with nothing. The
//! origin is greeted first, so that the client can be offered the version of HTTP that it chose.

mod http2;
mod origin;
mod session;
mod tasks;
mod tls;
mod translate;

use std::io;
use std::time::Duration;

use outgate_api::record::{Ending, Event};
use outgate_policy::{Hostname, Reason};
use rustls::server::Acceptor;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use self::origin::Origin;
use self::session::Session;
use self::tasks::Tasks;
use self::tls::{Offer, Secured};
use crate::dial::Failure;
use crate::flow::Flow;
use crate::http::wire::Wire;
use crate::route::Route;
use crate::{identity, relay, tcp};

/// Serves a client whose `hello`, which names `name`, has been read already.
pub(crate) async fn serve(
    flow: &Flow,
    client: &TcpStream,
    hello: Vec<u8>,
    name: &Hostname,
    route: &Route,
) {
    flow.handle().inspection().is_read = true;
    let (spawner, tasks) = Tasks::new();
    let work = async {
        let wire = Wire::to_sandbox(flow, client, hello);
        let accept = LazyConfigAcceptor::new(Acceptor::default(), wire);
        let start = match within_deadline(accept).await {
            Ok(start) => start,
            Err(error) => return refuse_hello(flow, client, &error).await,
        };
        let offer = Offer::of(&start.client_hello());
        let origin = match Origin::connect(flow, name, route, offer, spawner).await {
            Ok(origin) => Ok(origin),
            // The client learns why from the answer to its first request.
            Err(Failure::Unreachable(cause)) => Err(cause),
            Err(Failure::Denied(decision)) => {
                flow.deny(&decision);
                return tcp::part_with(client, tcp::ACCESS_DENIED).await;
            }
        };
        let handshake = async {
            let key = identity::certified_key(flow.shared(), &flow.sandbox, name).await;
            let prefers_h2 = origin.as_ref().is_ok_and(Origin::began_with_h2);
            let config = tls::towards_client(key.map_err(io::Error::other)?, prefers_h2)?;
            start.into_stream(config).await
        };
        let stream = match within_deadline(handshake).await {
            Ok(stream) => stream,
            Err(error) => {
                flow.finish(Ending::Reset, Some(tls::blame_client(&error)));
                return tcp::part_with(client, &[]).await;
            }
        };

        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(tls::H2);
        let session = Session::new(flow, name, origin);
        match session.serve(Secured(stream), is_h2).await {
            Ok(()) => {
                session.hang_up();
                flow.finish(Ending::Closed, None);
                relay::drain(client).await;
                tcp::part_with(client, &[]).await;
            }
            Err(error) => flow.finish(Ending::Reset, Some(error.to_string())),
        }
    };
    // A client that we have stopped reading, for want of room, may still reset.
    tokio::select! {
        biased;
        () = tasks.beside(work) => {}
        _ = client.ready(Interest::ERROR) => flow.finish(Ending::Reset, None),
    }
}

/// For a hello that names its host well enough, but that rustls cannot answer.
async fn refuse_hello(flow: &Flow, client: &TcpStream, error: &io::Error) {
    let mut entry = flow.entry(Event::Connect, &Reason::MalformedHello.into());
    entry.detail = Some(outgate_api::tls::describe(error));
    flow.shard.record_denial(&flow.sandbox, entry);
    tcp::part_with(client, tcp::ACCESS_DENIED).await;
}

async fn within_deadline<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(HANDSHAKE_DEADLINE, step).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
}

/// For each side's handshake, which takes two round trips at most.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
