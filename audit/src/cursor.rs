//! An exporter's place in the journal, which recorders read too before they prune.
//!
//! It has a position for each file, since no single time or name divides the delivered from the
//! rest: streams overlap and clocks step back. So that thousands of them cost a batch nothing, it is
//! a log in which a file's last line counts, rewritten when most lines are stale.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use outgate_common::file::if_present;
use serde::{Deserialize, Serialize};

/// How far one file is dealt with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) file: String,
    pub(crate) offset: u64,
    /// The file had no recorder any more, and ended at `offset`.
    pub(crate) ended: bool,
    /// The id of the last record before `offset`; `seq` is 0 if there is none.
    pub(crate) stream: String,
    pub(crate) seq: u64,
}

/// By the file's name.
pub(crate) type Positions = HashMap<String, Position>;

/// The cursor, as its exporter writes it.
pub(crate) struct Cursor {
    folder: PathBuf,
    positions: Positions,
    log: File,
    lines: usize,
}

impl Position {
    pub(crate) fn finishes(&self, length: u64) -> bool {
        self.ended && self.offset >= length
    }
}

impl Cursor {
    /// The caller holds the folder's lock.
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        let positions = read(folder)?;
        // Nothing may follow a torn line, so each run begins with a clean copy.
        let log = rewrite(folder, &positions)?;
        Ok(Self { folder: folder.into(), lines: positions.len(), positions, log })
    }

    pub(crate) fn positions(&self) -> &Positions {
        &self.positions
    }

    /// A crash keeps the first so many of the moves, each of which is true by itself.
    pub(crate) fn advance(&mut self, moves: Vec<Position>) -> io::Result<()> {
        let mut text = Vec::new();
        moves.iter().try_for_each(|position| write_line(&mut text, position))?;
        self.log.write_all(&text)?;
        self.lines += moves.len();
        self.positions.extend(moves.into_iter().map(|position| (position.file.clone(), position)));
        if self.lines > 2 * self.positions.len() + STALE_LINES { self.compact() } else { Ok(()) }
    }

    pub(crate) fn forget(&mut self, files: &[String]) -> io::Result<()> {
        files.iter().for_each(|file| drop(self.positions.remove(file)));
        self.compact()
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.log.sync_data()
    }

    fn compact(&mut self) -> io::Result<()> {
        self.log = rewrite(&self.folder, &self.positions)?;
        self.lines = self.positions.len();
        Ok(())
    }
}

/// Reads an exporter's cursor. A line that is lost or damaged only makes it send records again.
pub(crate) fn read(folder: &Path) -> io::Result<Positions> {
    let Some(file) = if_present(File::open(folder.join(FILE)))? else {
        return Ok(Positions::new());
    };
    let mut lines = BufReader::new(file).split(b'\n');
    let header = lines.next().transpose()?.unwrap_or_default();
    match serde_json::from_slice(&header) {
        Ok(CursorHeader { v: VERSION }) => {}
        Ok(CursorHeader { v }) => {
            return Err(io::Error::other(format!("this Outgate reads version {VERSION}, not {v}")));
        }
        Err(_) => {
            return Err(io::Error::other("it is damaged; delete it to send the journal anew"));
        }
    }
    let mut positions = Positions::new();
    for line in lines {
        if let Ok(position) = serde_json::from_slice::<Position>(&line?) {
            positions.insert(position.file.clone(), position);
        }
    }
    Ok(positions)
}

#[derive(Serialize, Deserialize)]
struct CursorHeader {
    v: u32,
}

fn rewrite(folder: &Path, positions: &Positions) -> io::Result<File> {
    let draft = folder.join(DRAFT);
    let mut out = BufWriter::new(File::create(&draft)?);
    write_line(&mut out, &CursorHeader { v: VERSION })?;
    positions.values().try_for_each(|position| write_line(&mut out, position))?;
    let file = out.into_inner()?;
    // Recorders have another uid. The journal's folder keeps strangers out.
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.sync_data()?;
    fs::rename(draft, folder.join(FILE))?;
    File::open(folder)?.sync_all()?;
    Ok(file)
}

fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

pub(crate) const FILE: &str = "cursor";
const DRAFT: &str = "cursor.new";
const VERSION: u32 = 1;

/// Spares a short cursor from being rewritten every few batches.
const STALE_LINES: usize = 1024;
