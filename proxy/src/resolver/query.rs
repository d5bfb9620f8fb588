//! Sends one question to one upstream server.
//!
//! Like the C library, it asks without EDNS, which some servers and middleboxes refuse or drop.

use std::io;
use std::net::SocketAddr;
use std::sync::Weak;
use std::time::Duration;

use futures_util::future::{FutureExt, select_ok};
use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, sleep, timeout_at};

use super::{HEADER_BYTES, IS_RESPONSE, MAX_UDP_BYTES};
use crate::socket;

pub(super) struct ServerQuery {
    pub(super) server: SocketAddr,
    pub(super) question: Query,
    /// Once the caller has dropped this, the query is not sent again and only waits for a reply.
    pub(super) caller: Weak<()>,
}

/// Why a server gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub(super) enum ServerError {
    #[error("cannot be reached: {}", .0.kind())]
    Unreachable(#[from] io::Error),
    #[error("sent a malformed answer")]
    Malformed,
    #[error("sent a truncated answer")]
    Truncated,
    #[error("does not offer recursion")]
    NoRecursion,
    #[error("answered with the error \"{0}\"")]
    Code(ResponseCode),
}

impl ServerQuery {
    /// Returns an answer with NOERROR or NXDOMAIN. It waits for ever for a silent server.
    pub(super) async fn run(self) -> Result<Message, ServerError> {
        match self.over_udp(None).await {
            Err(ServerError::Truncated) if self.is_wanted() => {
                // Some networks let no TCP through to their resolver.
                let larger = async {
                    sleep(TCP_HEAD_START).await;
                    let mut edns = Edns::new();
                    edns.set_max_payload(MAX_UDP_BYTES);
                    self.over_udp(Some(edns)).await
                };
                select_ok([self.over_tcp().boxed(), larger.boxed()]).await.map(|(reply, _)| reply)
            }
            outcome => outcome,
        }
    }

    /// Each query has a port and an id of its own, both random, which a forger must guess.
    async fn over_udp(&self, edns: Option<Edns>) -> Result<Message, ServerError> {
        let (id, query) = self.query(edns)?;
        let socket = UdpSocket::bind(socket::any_local(self.server)).await?;
        socket.connect(self.server).await?;
        let (mut datagram, mut pause) = (vec![0; MAX_DATAGRAM_BYTES], FIRST_RESEND);
        loop {
            if self.is_wanted() {
                socket.send(&query).await?;
            }
            let resend = Instant::now() + pause;
            pause *= 2;
            while let Ok(size) = timeout_at(resend, socket.recv(&mut datagram)).await {
                if let Some(reply) = self.read(id, datagram.get(..size?).unwrap_or_default())? {
                    return Ok(reply);
                }
            }
        }
    }

    async fn over_tcp(&self) -> Result<Message, ServerError> {
        let (id, query) = self.query(None)?;
        let size = u16::try_from(query.len()).map_err(io::Error::other)?;
        let mut stream = TcpStream::connect(self.server).await?;
        stream.write_all(&[&size.to_be_bytes()[..], &query].concat()).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        self.read(id, &reply)?.ok_or(ServerError::Malformed)
    }

    fn query(&self, edns: Option<Edns>) -> io::Result<(u16, Vec<u8>)> {
        let mut query = Message::query();
        query.metadata.recursion_desired = true;
        query.queries.push(self.question.clone());
        query.edns = edns;
        Ok((query.metadata.id, query.to_vec().map_err(io::Error::other)?))
    }

    /// Parses a reply. Returns `None` if it answers some other query.
    fn read(&self, id: u16, bytes: &[u8]) -> Result<Option<Message>, ServerError> {
        let &[high, low, flags, ..] =
            bytes.first_chunk::<HEADER_BYTES>().ok_or(ServerError::Malformed)?;
        if u16::from_be_bytes([high, low]) != id {
            return Ok(None);
        }
        if flags & IS_RESPONSE == 0 {
            return Err(ServerError::Malformed);
        }
        // A truncated reply may end in the middle of a record, so it is not parsed.
        if flags & IS_TRUNCATED != 0
            || bytes.len() == MAX_DATAGRAM_BYTES && Message::from_vec(bytes).is_err()
        {
            return Err(ServerError::Truncated);
        }
        let reply = Message::from_vec(bytes).map_err(|_| ServerError::Malformed)?;
        let header = &reply.metadata;
        let is_referral =
            reply.answers.is_empty() && !header.authoritative && !header.recursion_available;
        match header.response_code {
            ResponseCode::NoError if is_referral => Err(ServerError::NoRecursion),
            ResponseCode::NoError | ResponseCode::NXDomain => {
                Ok(Some(reply).filter(|reply| reply.queries.first() == Some(&self.question)))
            }
            code => Err(ServerError::Code(code)),
        }
    }

    fn is_wanted(&self) -> bool {
        self.caller.strong_count() > 0
    }
}

const IS_TRUNCATED: u8 = 0x02;
/// Some servers send more than they were offered. What overflows this is fetched over TCP.
const MAX_DATAGRAM_BYTES: usize = 4096;
/// A query is sent again after this long, and then after twice as long each time.
const FIRST_RESEND: Duration = Duration::from_secs(1);
/// How long TCP has before a truncated answer is also asked for with EDNS.
const TCP_HEAD_START: Duration = Duration::from_millis(300);
