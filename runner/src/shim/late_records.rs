//! The records of commands that no daemon is there to take.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use outgate_api::actor::Actor;
use outgate_api::client::{self, Client};
use outgate_api::control::{Command, Sandbox};
use outgate_api::record::{Entry, Event, Identity};
use outgate_api::shim::{LATE_RECORDS, LateRecord};
use outgate_common::file::replace_synced;

pub(super) struct LateRecords {
    /// The first that has room is used.
    parents: Vec<PathBuf>,
    sandbox: Identity,
}

impl LateRecords {
    pub(super) fn new(parents: Vec<PathBuf>, sandbox: &Sandbox) -> Self {
        let (name, id) = (sandbox.name.as_str().into(), sandbox.id.as_str().into());
        let sandbox = Identity { name, id, labels: sandbox.labels.clone().into() };
        Self { parents, sandbox }
    }

    /// Records `command` now, or else leaves it for the next gateway. It fails if neither can be.
    pub(super) async fn report(
        &self,
        gateway: &Client,
        command: &Command,
    ) -> Result<(), client::Error> {
        let actor = Actor::of(0, None, gateway.claim().clone());
        match gateway.report(&self.sandbox.name, command).await {
            Err(client::Error::NoDaemon(_))
                if self.parents.iter().any(|it| self.leave(it, command, &actor).is_ok()) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn leave(&self, parent: &Path, command: &Command, actor: &Actor) -> io::Result<()> {
        let folder = parent.join(LATE_RECORDS);
        let now = Timestamp::now();
        let entry = Entry {
            occurred: Some(now),
            ..command.clone().entry(self.sandbox.entry(Event::Command), actor)
        };
        let text = serde_json::to_vec(&LateRecord { version: LateRecord::VERSION, entry })?;
        let name = format!("{:020}-{}.json", now.as_nanosecond(), self.sandbox.id);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        replace_synced(&folder.join(name), &text, 0o600)
    }
}
