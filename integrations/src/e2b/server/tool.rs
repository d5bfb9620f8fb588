//! One of the init's tools at work in a sandbox. What it writes is the sandbox's word, and so is hostile.

use axum::body::Bytes;
use bytes::BytesMut;
use outgate_guest::protocol::CHUNK;
use outgate_guest::records::{self, FileInfo};
use outgate_runner::requests::{Reply, Request, Tool};
use outgate_runner::{Call, Exit};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::sandbox::{Sandbox, hear, unexpected};
use crate::e2b::problem::{Kind, Problem};

/// Dropping it ends the tool.
pub(super) struct Running {
    socket: BufReader<UnixStream>,
    call: Call,
}

impl Running {
    pub(super) async fn start(sandbox: &Sandbox, tool: Tool) -> Result<Self, Problem> {
        let mut call = sandbox.call(&Request::Tool(tool)).await?;
        let socket = hear(&mut call).await?.1.ok_or_else(unexpected)?;
        rustix::io::ioctl_fionbio(&socket, true).map_err(std::io::Error::from)?;
        Ok(Self { socket: BufReader::new(UnixStream::from_std(socket.into())?), call })
    }

    /// An operation on a file, for `user` or else the sandbox's own.
    pub(super) async fn on_file(
        sandbox: &Sandbox,
        user: Option<&str>,
        [verb, path, argument]: [&str; 3],
    ) -> Result<Self, Problem> {
        let (verb, path, argument) = (verb.into(), path.into(), argument.into());
        Self::start(sandbox, Tool::Files { verb, user: user.map(Into::into), path, argument }).await
    }

    /// Writes to its stdin. If it has stopped reading, the error is its own.
    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<(), Problem> {
        match self.socket.write_all(bytes).await {
            Ok(()) => Ok(()),
            Err(_) => self.finish().await.and(Err(unexpected())),
        }
    }

    /// The next of its bytes, or `None` at their end.
    pub(super) async fn read(&mut self) -> Option<Bytes> {
        let mut bytes = BytesMut::with_capacity(CHUNK);
        self.socket
            .read_buf(&mut bytes)
            .await
            .ok()
            .filter(|count| *count > 0)
            .map(|_| bytes.freeze())
    }

    /// The next record, or `None` once it has ended well.
    pub(super) async fn record<T>(
        &mut self,
        decode: fn(&[u8]) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        match read_record(&mut self.socket).await? {
            Some(body) => decode(&body).map(Some).ok_or_else(unexpected),
            None => self.finish().await.map(|_| None),
        }
    }

    /// The next record, which must be a file's.
    pub(super) async fn info(&mut self) -> Result<FileInfo, Problem> {
        self.record(FileInfo::decode).await?.ok_or_else(unexpected)
    }

    /// The one record that it writes, once it has ended well.
    pub(super) async fn outcome(mut self) -> Result<FileInfo, Problem> {
        let info = self.info().await?;
        self.finish().await.map(|_| info)
    }

    /// Waits for its end, and returns its stderr.
    pub(super) async fn finish(&mut self) -> Result<String, Problem> {
        let Reply::Finished(exit, said) = hear(&mut self.call).await?.0 else {
            return Err(unexpected());
        };
        let kind = match exit {
            Exit::Code(0) => return Ok(said),
            Exit::Removed | Exit::TtlExpired => return Err(Problem::gone()),
            Exit::Code(status) => kind_of(status),
            Exit::Signal(_) | Exit::TimedOut | Exit::OutOfMemory => Kind::Failed,
        };
        let said = Some(said.trim()).filter(|it| !it.is_empty());
        Err(kind
            .because(said.map_or(format!("it ended with status {}", exit.status()), Into::into)))
    }
}

/// Returns `None` if the stream ends before a whole record.
pub(super) async fn read_record(
    from: &mut (impl AsyncRead + Unpin),
) -> Result<Option<Vec<u8>>, Problem> {
    let Ok(length) = from.read_u32_le().await else { return Ok(None) };
    if length as usize > records::MAX_BYTES {
        return Err(unexpected());
    }
    let mut body = vec![0; length as usize];
    Ok(from.read_exact(&mut body).await.ok().map(|_| body))
}

/// A tool's exit status is an error number.
fn kind_of(status: u8) -> Kind {
    match Errno::from_raw_os_error(status.into()) {
        Errno::NOENT => Kind::NotFound,
        Errno::EXIST => Kind::Conflict,
        Errno::ACCESS | Errno::PERM | Errno::ROFS => Kind::Forbidden,
        Errno::NOSPC | Errno::DQUOT => Kind::DiskFull,
        Errno::INVAL
        | Errno::ISDIR
        | Errno::NOTDIR
        | Errno::NOTEMPTY
        | Errno::NAMETOOLONG
        | Errno::LOOP
        | Errno::NXIO => Kind::Invalid,
        _ => Kind::Failed,
    }
}
