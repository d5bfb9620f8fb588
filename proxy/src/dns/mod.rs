//! The resolver that sandboxes talk to, on port 53 of any address.
//!
//! It is not a forwarder: nothing of a client's packet goes upstream but an allowed name and type.

mod answer;
mod cache;
mod exchange;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod hosts;
mod message;
mod outcome;
mod servers;
mod upstream;

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use hickory_proto::rr::RecordType;
use outgate_policy::Hostname;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::answer::answer;
use self::cache::Found;
use self::message::Transport;
pub(crate) use self::upstream::Upstream;
use crate::datagrams::Datagrams;
use crate::dial::Failure;
use crate::flow::Flow;
use crate::relay;
use crate::sandbox::Sandbox;
use crate::shard::Shard;

pub(crate) const PORT: u16 = 53;

/// Serves UDP. The datapath has limited each sandbox's rate already.
pub(crate) async fn listen(shard: Rc<Shard>, socket: Datagrams) {
    let socket = Rc::new(socket);
    let mut buffer = vec![0; MAX_QUERY_BYTES];
    loop {
        let (ends, query) = socket.receive(&mut buffer).await;
        let Some(sandbox) = shard.shared.sandbox(ends.source.ip()) else { continue };
        let (shard, socket, query) = (Rc::clone(&shard), Rc::clone(&socket), query.to_vec());
        spawn_local(async move {
            if let Some(reply) = answer(&shard, &sandbox, &query, Transport::Udp).await {
                socket.reply(ends, &reply);
            }
        });
    }
}

/// Serves one TCP connection, a query at a time.
pub(crate) async fn serve(flow: &Flow, client: &mut TcpStream) {
    while let Ok(Some(query)) = timeout(IDLE, read_query(client)).await {
        while !flow.sandbox.admit_tcp_query() {
            sleep(PACE).await;
        }
        flow.shard.journal.keep_pace().await;
        let Some(reply) = answer(&flow.shard, &flow.sandbox, &query, Transport::Tcp).await else {
            return;
        };
        let Ok(size) = u16::try_from(reply.len()) else { return };
        let framed = [&size.to_be_bytes()[..], &reply].concat();
        if !matches!(timeout(IDLE, relay::send(&framed, client)).await, Ok(Ok(()))) {
            return;
        }
    }
    relay::close_gently(client);
}

async fn read_query(client: &mut TcpStream) -> Option<Vec<u8>> {
    let size =
        client.read_u16().await.ok().map(usize::from).filter(|&size| size <= MAX_QUERY_BYTES)?;
    let mut query = vec![0; size];
    client.read_exact(&mut query).await.ok()?;
    Some(query)
}

/// The addresses of one family for a name that the sandbox is allowed. They have yet to be judged.
pub(crate) async fn addresses(
    shard: &Shard,
    sandbox: &Sandbox,
    name: &Hostname,
    v6: bool,
) -> Result<Vec<IpAddr>, Failure> {
    let kind = if v6 { RecordType::AAAA } else { RecordType::A };
    match upstream::look_up(shard, sandbox, name, kind).await? {
        Found::Records { data, .. } => Ok(data.iter().filter_map(|data| data.ip_addr()).collect()),
        Found::NoSuchName => Err(Failure::Unreachable("the name does not exist".into())),
        Found::Fault(cause) => Err(Failure::Unreachable(format!("the resolver failed: {cause}"))),
    }
}

/// A question is under 300 bytes; this leaves room for padding and options.
const MAX_QUERY_BYTES: usize = 4096;
/// How long a TCP client that is over its rate waits.
const PACE: Duration = Duration::from_millis(10);
/// How long a TCP client may take to send a query or to take an answer.
const IDLE: Duration = Duration::from_secs(10);
