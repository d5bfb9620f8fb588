//! Reads the journal's files into batches.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take};
use std::path::Path;

use super::backlog::LastSeqs;
use super::dead_letters::DeadLetter;
use super::sink::BatchLimits;
use crate::cursor::Position;
use crate::format::{Format, RenderedEvent};
use crate::reader::MAX_LINE_BYTES;
use crate::segment;

/// What one delivery settles.
#[derive(Default)]
pub(super) struct ExportBatch {
    pub(super) events: Vec<RenderedEvent>,
    /// The line that each event came from.
    pub(super) lines: Vec<Vec<u8>>,
    pub(super) notes: Vec<DeadLetter>,
    /// Where the cursor stands afterwards.
    pub(super) moves: Vec<Position>,
    bytes: usize,
}

/// The unread part of one file, as long as it was when it was opened.
pub(super) struct Tail {
    bytes: BufReader<Take<File>>,
    is_live: bool,
    position: Position,
}

impl ExportBatch {
    fn is_full(&self, limits: &BatchLimits) -> bool {
        self.events.len() + self.notes.len() >= limits.events || self.bytes >= limits.bytes
    }

    fn add_dead_letters(&mut self, line: &[u8], reason: &str) {
        self.bytes += line.len();
        self.notes.push(DeadLetter::line(line, reason));
    }
}

impl Tail {
    /// Returns `None` if the file was pruned, or has nothing new to say.
    pub(super) fn open(dir: &Path, mut position: Position) -> io::Result<Option<Self>> {
        let mut file = match File::open(dir.join(&position.file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // In this order, the length of a file without a recorder is final.
        let (is_live, length) = (segment::is_live(&file), file.metadata()?.len());
        // An empty file may be so new that its recorder waits for the lock, which we now hold.
        if length == 0 || (is_live && length <= position.offset) {
            return Ok(None);
        }
        position.ended = false;
        file.seek(SeekFrom::Start(position.offset))?;
        let unread = file.take(length.saturating_sub(position.offset));
        Ok(Some(Self { bytes: BufReader::with_capacity(READ_BYTES, unread), is_live, position }))
    }

    /// Adds lines to the batch. Returns true if it is full, and false at the file's end.
    pub(super) fn fill(
        &mut self,
        batch: &mut ExportBatch,
        format: Format,
        limits: &BatchLimits,
        reached: &mut LastSeqs,
    ) -> io::Result<bool> {
        let mut has_more = true;
        while has_more && !batch.is_full(limits) {
            has_more = self.take_line(batch, format, reached)?;
        }
        self.position.ended = !has_more && !self.is_live;
        batch.moves.push(self.position.clone());
        Ok(has_more)
    }

    fn take_line(
        &mut self,
        batch: &mut ExportBatch,
        format: Format,
        reached: &mut LastSeqs,
    ) -> io::Result<bool> {
        let mut line = Vec::new();
        let mut length =
            (&mut self.bytes).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        if line.pop_if(|last| *last == b'\n').is_some() {
            match str::from_utf8(&line).ok().and_then(|text| format.render(text).ok()) {
                Some(event) => {
                    self.follow_sequence(&event.id, batch, reached);
                    batch.bytes += event.text.len();
                    batch.events.push(event);
                    batch.lines.push(line);
                }
                None => batch.add_dead_letters(&line, "the line is not a record"),
            }
        } else if length == MAX_LINE_BYTES {
            length += self.bytes.skip_until(b'\n')?;
            batch.add_dead_letters(&line, "the line is too long for a record; this is its start");
        } else if length == 0 || self.is_live {
            // A recorder finishes half a line, or cuts it off.
            return Ok(false);
        } else {
            batch.add_dead_letters(&line, "the line was torn by a crash");
        }
        self.position.offset += length as u64;
        Ok(true)
    }

    fn follow_sequence(&mut self, id: &str, batch: &mut ExportBatch, reached: &mut LastSeqs) {
        let Some((stream, Ok(seq))) = id.rsplit_once('-').map(|(it, seq)| (it, seq.parse::<u64>()))
        else {
            return;
        };
        let last = match reached.get_mut(stream) {
            Some(last) => last,
            None => reached.entry(stream.into()).or_default(),
        };
        if seq.saturating_sub(*last) > 1 {
            batch.notes.push(DeadLetter::hole(stream, *last + 1, Some(seq - 1)));
        }
        *last = seq.max(*last);
        stream.clone_into(&mut self.position.stream);
        self.position.seq = *last;
    }
}

const READ_BYTES: usize = 64 << 10;
