//! What `/dev/init fs` reads and writes: records, each of which is a length and a list of fields.

use std::io::{self, Read, Write};

use crate::protocol::{number, take_number};

/// The most bytes in one record. Two paths and two names fit with ease.
pub const MAX_BYTES: usize = 16 << 10;

/// A file, a folder or a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileInfo {
    /// Its absolute path.
    pub path: String,
    /// Its type and permissions, as `stat` has them. For a link, they are its target's if that exists.
    pub mode: u32,
    /// Its length in bytes.
    pub size: u64,
    /// Its owner's name, or else their number.
    pub owner: String,
    /// The same for its group.
    pub group: String,
    /// When it was last written, in nanoseconds since 1970.
    pub modified: i128,
    /// If it is a link, where that leads.
    pub target: Option<String>,
}

/// Something that has happened below a folder that is watched.
#[derive(Clone, Debug, PartialEq)]
pub struct FileEvent {
    /// What it was.
    pub change: Change,
    /// The path from that folder.
    pub name: String,
}

/// What has happened to a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// It was made, or moved here.
    Create,
    /// Its contents changed.
    Write,
    /// It was removed.
    Remove,
    /// It was moved away.
    Rename,
    /// Its mode, owner or times changed.
    Chmod,
}

impl FileInfo {
    /// Its record.
    pub fn encode(&self) -> Vec<u8> {
        let Self { path, mode, size, owner, group, modified, target } = self;
        let target = target.as_deref().unwrap_or_default();
        record(&format!("{path}\0{mode}\0{size}\0{owner}\0{group}\0{modified}\0{target}"))
    }

    /// Reads a record, less its length.
    pub fn decode(body: &[u8]) -> Option<Self> {
        let [path, mode, size, owner, group, modified, target] = fields(body)?;
        Some(Self {
            path: path.into(),
            mode: mode.parse().ok()?,
            size: size.parse().ok()?,
            owner: owner.into(),
            group: group.into(),
            modified: modified.parse().ok()?,
            target: Some(target.into()).filter(|_| !target.is_empty()),
        })
    }
}

impl FileEvent {
    /// Its record.
    pub fn encode(&self) -> Vec<u8> {
        record(&format!("{}\0{}", self.change as u8, self.name))
    }

    /// Reads a record, less its length.
    pub fn decode(body: &[u8]) -> Option<Self> {
        use Change::*;
        let [change, name] = fields(body)?;
        let is_it = |known: &Change| change.parse() == Ok(*known as u8);
        Some(Self {
            change: [Create, Write, Remove, Rename, Chmod].into_iter().find(is_it)?,
            name: name.into(),
        })
    }
}

/// A piece of a file that is being written. An empty one is the last, so that a cut shows.
pub fn piece(bytes: &[u8]) -> Vec<u8> {
    [&number(bytes.len()), bytes].concat()
}

/// Copies the contents of [`piece`]s, and fails unless the last one comes.
pub(crate) fn copy_pieces(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        buffer.resize(take_number(&mut &length[..]).ok_or(io::ErrorKind::InvalidData)?, 0);
        if buffer.is_empty() {
            return Ok(());
        }
        from.read_exact(&mut buffer)?;
        to.write_all(&buffer)?;
    }
}

fn record(text: &str) -> Vec<u8> {
    piece(text.as_bytes())
}

fn fields<const N: usize>(body: &[u8]) -> Option<[&str; N]> {
    Vec::from_iter(str::from_utf8(body).ok()?.split('\0')).try_into().ok()
}
