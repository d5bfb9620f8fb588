//! The new daemon's side of a take-over.

use std::io;
use std::path::Path;

use outgate_common::descriptors::Descriptors;
use outgate_common::socket;
use outgate_common::text::error_chain;

use super::handles::Handles;
use super::protocol::{Conversation, FromSuccessor, SOCKET, ToSuccessor, VERSION};
use crate::error::{Error, Step};
use crate::supervisor::{Handover, Offer};

/// The running daemon.
pub(super) struct Predecessor(Conversation<FromSuccessor, ToSuccessor>);

/// What it answers to a hello.
pub(super) enum Answer {
    Offer(Box<Offer>, Handles, Descriptors),
    /// It has had this program take over inside its systemd unit.
    Delegated,
}

impl Predecessor {
    /// Returns `None` if no daemon listens for a successor.
    pub(super) fn connect(runtime_dir: &Path) -> Result<Option<Self>, Error> {
        let stream = match socket::connect(runtime_dir, SOCKET) {
            Err(error) if socket::is_absent(&error) => return Ok(None),
            stream => stream.and_then(|stream| Conversation::open(stream.into())),
        };
        stream.map(|conversation| Some(Self(conversation))).step(REACH)
    }

    pub(super) async fn greet(&mut self) -> Result<Answer, Error> {
        let program = std::env::current_exe().step("find this program")?;
        self.0.send(FromSuccessor::Hello { version: VERSION, program }).await.step(REACH)?;
        match self.0.receive().await.step(REACH)? {
            (ToSuccessor::Offer(offer, shared), mut descriptors) => {
                let handles = Handles::inherit(shared, &mut descriptors).step(REACH)?;
                Ok(Answer::Offer(offer, handles, descriptors))
            }
            (ToSuccessor::Delegated, _) => Ok(Answer::Delegated),
            (other, _) => Err(refusal(other)),
        }
    }

    /// Resolves if it gives up on us, or exits, while we prepare.
    pub(super) async fn gave_up(&mut self) -> Error {
        self.0
            .receive()
            .await
            .step(REACH)
            .map_or_else(|error| error, |(message, _)| refusal(message))
    }

    /// Says that we are ready, and returns once the gateway is ours.
    pub(super) async fn ask_for_handover(&mut self) -> Result<(Handover, Descriptors), Error> {
        self.0.send(FromSuccessor::Ready).await.step(REACH)?;
        match self.0.receive().await.step(REACH)? {
            (ToSuccessor::Handover(handover), descriptors) => Ok((*handover, descriptors)),
            (other, _) => Err(refusal(other)),
        }
    }

    /// Says why we cannot start, for its log and for whoever asked it to start us.
    pub(super) async fn report(&mut self, error: &Error) {
        let _ = self.0.send(FromSuccessor::Failed(error_chain(error))).await;
    }

    /// Says that our worker has started, and returns once it has exited.
    pub(super) async fn await_exit(mut self) {
        let _ = self.0.send(FromSuccessor::Started).await;
        let _ = self.0.receive().await;
    }
}

fn refusal(message: ToSuccessor) -> Error {
    match message {
        ToSuccessor::Incompatible(theirs) => Error::NoHandover(format!(
            "it speaks version {theirs} of the take-over, and this build {VERSION}"
        )),
        ToSuccessor::Refused(why) => Error::Step("take over".into(), io::Error::other(why)),
        ToSuccessor::Delegated | ToSuccessor::Offer(..) | ToSuccessor::Handover(_) => {
            Error::Step(REACH.into(), io::Error::other("it answered out of turn"))
        }
    }
}

const REACH: &str = "talk to the running daemon";
