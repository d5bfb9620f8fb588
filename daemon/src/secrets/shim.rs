//! Gets back the values that a restart has lost, from the shim of a sandbox that `run` or `create` made.

use std::io;
use std::path::Path;
use std::time::Duration;

use outgate_api::shim::{FOLDER, SECRETS_VERB, SOCKET, Secrets};
use outgate_common::socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

/// Returns `None` if the sandbox has no shim, or one that does not remember. It fails if the shim
/// may answer later.
pub(crate) async fn ask(runtime_dir: &Path, name: &str) -> io::Result<Option<Secrets>> {
    let stream = match socket::connect(&runtime_dir.join(FOLDER).join(name), SOCKET) {
        Err(error) if socket::is_absent(&error) => return Ok(None),
        stream => stream?,
    };
    stream.set_nonblocking(true)?;
    let (mut stream, mut answer) = (UnixStream::from_std(stream)?, Vec::new());
    stream.write_u8(SECRETS_VERB).await?;
    timeout(PATIENCE, stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)).await??;
    Ok(serde_json::from_slice(&answer).ok())
}

/// A shim answers within a millisecond, unless its sandbox is still booting.
const PATIENCE: Duration = Duration::from_millis(500);
/// Ample for the most secrets, each with the longest value and placeholder.
const MAX_ANSWER_BYTES: u64 = 8 << 20;
