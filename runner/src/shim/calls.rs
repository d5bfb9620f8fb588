//! Hears who is calling a shim, and what they want.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use outgate_api::actor::Claim;
use outgate_api::broker::MAX_MESSAGE_BYTES as MAX_SHORT_BYTES;
use outgate_api::channel;
use outgate_api::roles::Access;
use outgate_api::shim::{INTRODUCTION_VERB, Introduction, Permit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::control::Caller;
use super::requests::{ExecOptions, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, Reply, Request};
use crate::registry::Verb;

/// A call that its caller may make.
pub(super) struct Heard {
    pub(super) claim: Claim,
    pub(super) call: Call,
    /// It may last, and its caller is not root.
    pub(super) is_limited: bool,
}

/// What a client wants.
pub(super) enum Call {
    Command(Verb, ExecOptions, UnixStream),
    Secrets(UnixStream),
    Remove(UnixStream),
    Other(Box<Caller>),
}

impl Call {
    /// Says that the sandbox has [`MAX_CALLS`] already.
    pub(super) async fn turn_away(self) {
        let tell = async {
            match self {
                Self::Command(.., mut stream) => drop(stream.write_u64(NO_ROOM).await),
                Self::Other(mut caller) => {
                    drop(caller.replies.send(&Reply::Refused(no_room()), &[]).await);
                }
                Self::Secrets(_) | Self::Remove(_) => {}
            }
        };
        let _ = timeout(PATIENCE, tell).await;
    }
}

pub(crate) fn no_room() -> String {
    format!(
        "without sudo, a sandbox can have {MAX_CALLS} commands, jobs and forwarded ports at once"
    )
}

/// For each person, the connections on which they have not yet said what they want. Each holds a
/// clone of the token.
#[derive(Default)]
pub(super) struct Unheard(RefCell<HashMap<u32, Rc<()>>>);

impl Unheard {
    fn enter(&self, permit: Permit) -> Option<Rc<()>> {
        let most = if permit.access == Access::Use { MAX_CALLS } else { MAX_UNHEARD };
        let token = Rc::clone(self.0.borrow_mut().entry(permit.uid).or_default());
        // One is the map's.
        (Rc::strong_count(&token) <= most + 1).then_some(token)
    }
}

/// Only root can connect: the folder's mode keeps others out, and this holds even if that is changed.
/// But the daemon may have passed its connection on. `owner` has made the sandbox without sudo.
pub(super) async fn hear(
    mut stream: UnixStream,
    owner: Option<u32>,
    unheard: &Unheard,
) -> Option<Heard> {
    stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
    let first = stream.read_u8().await.ok()?;
    if first != INTRODUCTION_VERB {
        let call = hear_call(stream, first, None).await?;
        return Some(Heard { claim: Claim::default(), call, is_limited: false });
    }
    let (sender, mut receiver) =
        channel::open::<(), _>(stream.into_std().ok()?.into(), MAX_SHORT_BYTES).ok()?;
    let (Introduction { claim, permit }, _) = receiver.recv().await.ok()??;
    let mut stream = adopt(channel::into_socket(sender, receiver).ok()?)?;
    let call = async {
        let verb = stream.read_u8().await.ok()?;
        hear_call(stream, verb, permit).await
    };
    let Some(permit) = permit else {
        return Some(Heard { claim, call: call.await?, is_limited: false });
    };
    let _token = unheard.enter(permit)?;
    let call = timeout(PATIENCE, call).await.ok()??;
    let needed = match &call {
        Call::Command(..) => Access::Use,
        Call::Remove(_) => Access::Manage,
        Call::Other(caller) => caller.request.access()?,
        Call::Secrets(_) => return None,
    };
    let may = needed <= permit.access && (permit.access < Access::Use || owner == Some(permit.uid));
    may.then_some(Heard { claim, call, is_limited: needed == Access::Use })
}

/// Root has no `permit`.
async fn hear_call(stream: UnixStream, verb: u8, permit: Option<Permit>) -> Option<Call> {
    let (is_root, person) = (permit.is_none(), permit.map(|it| it.uid));
    match Verb::decode(verb)? {
        verb @ (Verb::Run | Verb::Exec | Verb::Copy) => {
            Some(Call::Command(verb, ExecOptions::default(), stream))
        }
        Verb::Secrets => Some(Call::Secrets(stream)),
        Verb::Remove => Some(Call::Remove(stream)),
        Verb::Request => {
            let limit = match permit.map(|it| it.access) {
                None => MAX_MESSAGE_BYTES,
                Some(Access::Use) => MAX_REQUEST_BYTES,
                Some(Access::Look | Access::Manage) => MAX_SHORT_BYTES,
            };
            let (replies, mut presence) =
                channel::open(stream.into_std().ok()?.into(), limit).ok()?;
            let (request, mut sockets) = presence.recv().await.ok()??;
            let socket = sockets.pop();
            let Request::Exec(options) = request else {
                let caller = Caller { request, is_root, socket, replies, presence };
                return Some(Call::Other(caller.into()));
            };
            // We write as root, so it must lead to the caller, and not to a service of the host.
            let stream = adopt(socket?)?;
            let peer = stream.peer_cred().ok()?.uid();
            person.is_none_or(|uid| uid == peer).then_some(Call::Command(
                Verb::Exec,
                options,
                stream,
            ))
        }
    }
}

fn adopt(socket: OwnedFd) -> Option<UnixStream> {
    let stream = std::os::unix::net::UnixStream::from(socket);
    stream.set_nonblocking(true).ok()?;
    UnixStream::from_std(stream).ok()
}

/// Each takes threads and memory of the shim, which are outside the sandbox's limits.
pub(super) const MAX_CALLS: usize = 256;
/// For someone who can only look or manage. Each takes a descriptor.
const MAX_UNHEARD: usize = 32;
/// Sent in place of a step's number.
pub(crate) const NO_ROOM: u64 = u64::MAX;
/// A client says what it wants at once.
const PATIENCE: Duration = Duration::from_secs(10);
