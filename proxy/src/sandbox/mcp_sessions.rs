//! The sessions of MCP's oldest transport. Its client posts to one URL, and reads every response from
//! an event stream, so that is where a refusal must go.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use outgate_policy::Hostname;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::SandboxState;
use crate::lock;

/// The host and the id of each session, with the way into its stream.
#[derive(Default)]
pub(crate) struct McpSessions(Mutex<Vec<(Hostname, String, Sender<String>)>>);

/// The refusals for one stream.
pub(crate) struct McpSession(Receiver<String>);

impl McpSessions {
    /// Sends a JSON-RPC message down the stream whose client posts to `url`, if there is one.
    pub(crate) fn send(&self, host: &Hostname, url: &str, message: String) -> bool {
        let sessions = lock(&self.0);
        let found = sessions.iter().rfind(|(name, id, _)| name == host && id == id_in(url));
        found.is_some_and(|(.., stream)| stream.try_send(message).is_ok())
    }
}

impl McpSession {
    /// `url` is where the server has told its client to post. Past the limits, a refusal is the
    /// response to its own request, as in later revisions.
    pub(crate) fn open(sandbox: &Arc<SandboxState>, host: &Hostname, url: &str) -> Option<Self> {
        let (mut sessions, id) = (lock(&sandbox.mcp_sessions.0), id_in(url));
        sessions.retain(|(.., stream)| !stream.is_closed());
        (sessions.len() < MAX_SESSIONS && id.len() <= MAX_ID_BYTES).then(|| {
            let (stream, refusals) = mpsc::channel(MAX_WAITING);
            sessions.push((host.clone(), id.into(), stream));
            Self(refusals)
        })
    }

    pub(crate) fn poll(&mut self, cx: &mut Context) -> Poll<Option<String>> {
        self.0.poll_recv(cx)
    }
}

/// The query or else the last segment, which is the same however a client resolves the URL.
fn id_in(url: &str) -> &str {
    url.split_once('?').or_else(|| url.rsplit_once('/')).map_or(url, |(_, id)| id)
}

const MAX_SESSIONS: usize = 64;
const MAX_ID_BYTES: usize = 1024;
/// The refusals that wait for a client to read its stream.
const MAX_WAITING: usize = 16;
