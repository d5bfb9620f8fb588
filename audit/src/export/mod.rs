//! Exporters: each reads the journal behind its own cursor, and delivers it at least once.
//!
//! The cursor passes a line only when the receiver has taken it or it is in the dead letter file, so an
//! exporter may be killed at any moment. `docs/export.md` has the promises.

mod backlog;
mod batch;
mod dead_letters;
mod delivery;
mod sink;
mod supervised;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, mem};

use outgate_api::exporter::{Progress, Spec};
use outgate_common::lock::try_lock;
use tracing::warn;

use self::backlog::{LastSeqs, PendingFiles};
use self::batch::{ExportBatch, Tail};
use self::dead_letters::{DeadLetter, Subject};
pub use self::sink::Error as SinkError;
use self::sink::{Sink, SinkConfig};
pub use self::supervised::export_supervised;
use crate::ReadError;
use crate::cursor::{self, Cursor, Position};
use crate::format::Format;

/// A destination that is ready for use, and needs no more files. Nothing is connected yet.
pub struct ExportTarget {
    sink: Box<dyn Sink>,
    format: Format,
}

/// The only user of its cursor, for as long as it lives.
pub struct Exporter {
    name: String,
    target: ExportTarget,
    journal: PathBuf,
    folder: PathBuf,
    cursor: Cursor,
    backlog: PendingFiles,
    reached: LastSeqs,
    progress: Progress,
    /// When the backlog was last measured, and when the cursor was last synced.
    measured: Instant,
    synced: Instant,
    _lock: File,
}

/// Whoever runs an exporter.
pub trait ProgressHandler {
    /// Hears of each batch, and of each failure.
    fn report(&mut self, progress: &Progress);
    /// Waits for so long, unless it returns false, which asks the exporter to finish.
    fn pause(&mut self, span: Duration) -> bool;
    /// How long to go on trying while nothing gets through; `None` is for ever.
    fn patience(&self) -> Option<Duration>;
}

/// Why an exporter stopped. The next one resumes from its cursor.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The journal's files.
    #[error(transparent)]
    Journal(#[from] ReadError),
    /// The exporter's own files.
    #[error("cannot use {}", .0.display())]
    State(PathBuf, #[source] io::Error),
    /// Another process has the cursor.
    #[error("an exporter named {0} is running already")]
    Busy(String),
    /// The receiver.
    #[error("cannot deliver the journal: {0}")]
    Undelivered(String),
}

impl ExportTarget {
    /// Reads an exporter's files and checks its settings, without contacting the receiver.
    pub fn of(spec: &Spec) -> Result<Self, SinkError> {
        let destination = SinkConfig::read(spec)?;
        Ok(Self { sink: sink::open(&destination)?, format: destination.format })
    }
}

impl Exporter {
    /// Takes the cursor in the folder `name` under `cursors`, which it makes if need be.
    pub fn open(
        journal: &Path,
        cursors: &Path,
        name: &str,
        target: ExportTarget,
    ) -> Result<Self, ExportError> {
        fs::read_dir(journal).map_err(|source| ReadError { path: journal.into(), source })?;
        let folder = cursors.join(name);
        let unusable = |source| ExportError::State(folder.clone(), source);
        let lock = make_folder(&folder).and_then(|()| try_lock(&folder)).map_err(unusable)?;
        let lock = lock.ok_or_else(|| ExportError::Busy(name.into()))?;
        let cursor = Cursor::open(&folder)
            .map_err(|source| ExportError::State(folder.join(cursor::FILE), source))?;
        Ok(Self {
            name: name.into(),
            target,
            journal: journal.into(),
            folder,
            reached: backlog::reached(cursor.positions()),
            cursor,
            backlog: PendingFiles::new(journal),
            progress: Progress::default(),
            measured: Instant::now(),
            synced: Instant::now(),
            _lock: lock,
        })
    }

    /// Delivers what the journal holds. With `follow` it goes on until the handler asks it to
    /// finish, and then delivers the rest.
    pub fn run(
        mut self,
        follow: bool,
        handler: &mut dyn ProgressHandler,
    ) -> Result<(), ExportError> {
        let mut goes_on = follow;
        loop {
            self.catch_up(handler)?;
            if !goes_on {
                return self.cursor.sync().map_err(|error| self.unusable(cursor::FILE, error));
            }
            goes_on = handler.pause(FOLLOW_PAUSE);
        }
    }

    /// The file in which refused lines and holes are noted.
    pub fn dead_letter_file(&self) -> PathBuf {
        self.folder.join(dead_letters::FILE)
    }

    fn catch_up(&mut self, handler: &mut dyn ProgressHandler) -> Result<(), ExportError> {
        // Listing comes first. A stream's next file appears only when the last is complete, so
        // reading in order afterwards cannot skip records.
        self.survey()?;
        let mut batch = ExportBatch::default();
        for file in self.backlog.unfinished() {
            let path = self.journal.join(&file);
            let unreadable = |source| ReadError { path: path.clone(), source };
            let position = self.cursor.positions().get(&file).cloned();
            let position = position.unwrap_or(Position { file, ..Position::default() });
            let Some(mut tail) = Tail::open(&self.journal, position).map_err(unreadable)? else {
                continue;
            };
            let (format, limits) = (self.target.format, self.target.sink.limits());
            while tail.fill(&mut batch, format, &limits, &mut self.reached).map_err(unreadable)? {
                self.settle(mem::take(&mut batch), handler)?;
            }
        }
        self.settle(batch, handler)?;
        self.progress.oldest = None;
        self.measure();
        handler.report(&self.progress);
        Ok(())
    }

    /// Finds new files, and forgets pruned ones.
    fn survey(&mut self) -> Result<(), ExportError> {
        let listed = self.backlog.list();
        listed.map_err(|source| ReadError { path: self.journal.clone(), source })?;
        self.measure();
        let pruned = self.backlog.take_pruned(self.cursor.positions(), &self.reached);
        if pruned.is_empty() {
            return Ok(());
        }
        // A hole with a later file behind it shows when that is read. These have none.
        let streams = self.backlog.streams();
        let cut_short: Vec<_> =
            (pruned.iter().filter_map(|file| self.cursor.positions().get(file)))
                .filter(|it| !it.ended && it.seq > 0 && !streams.contains(&*it.stream))
                .filter(|it| self.reached.get(&it.stream) == Some(&it.seq))
                .map(|it| DeadLetter::hole(&it.stream, it.seq.saturating_add(1), None))
                .collect();
        self.add_dead_letters(&cut_short)?;
        self.cursor.forget(&pruned).map_err(|error| self.unusable(cursor::FILE, error))?;
        self.reached = backlog::reached(self.cursor.positions());
        Ok(())
    }

    fn measure(&mut self) {
        self.progress.lag_bytes = self.backlog.measure(self.cursor.positions());
        self.measured = Instant::now();
    }

    fn settle(
        &mut self,
        mut batch: ExportBatch,
        handler: &mut dyn ProgressHandler,
    ) -> Result<(), ExportError> {
        if batch.moves.is_empty() {
            return Ok(());
        }
        self.deliver(&mut batch, handler)?;
        self.add_dead_letters(&batch.notes)?;
        self.cursor.advance(batch.moves).map_err(|error| self.unusable(cursor::FILE, error))?;
        if self.synced.elapsed() >= SYNC_PERIOD {
            self.cursor.sync().map_err(|error| self.unusable(cursor::FILE, error))?;
            self.synced = Instant::now();
        }
        Ok(())
    }

    fn add_dead_letters(&mut self, notes: &[DeadLetter]) -> Result<(), ExportError> {
        if notes.is_empty() {
            return Ok(());
        }
        let (exporter, file) = (self.name.as_str(), self.dead_letter_file());
        let file = file.display();
        if dead_letters::keep(&self.folder, notes)
            .map_err(|error| self.unusable(dead_letters::FILE, error))?
        {
            warn!(exporter, %file, "the oldest dead letters are deleted for room");
        }
        let (mut count, mut reason) = (0, "");
        for note in notes {
            match *note.subject() {
                Subject::Line { .. } => (count, reason) = (count + 1, note.reason()),
                Subject::Hole { first_seq, last_seq, .. } => {
                    let length = last_seq.map_or(0, |last| last - first_seq + 1);
                    self.progress.missing = self.progress.missing.saturating_add(length);
                    warn!(exporter, hole = note.reason(), "the journal has a hole");
                }
            }
        }
        if count > 0 {
            self.progress.refused += count;
            warn!(exporter, count, reason, %file, "lines go to the dead letters");
        }
        Ok(())
    }

    fn unusable(&self, file: &str, source: io::Error) -> ExportError {
        ExportError::State(self.folder.join(file), source)
    }
}

/// Recorders must be able to look in, whatever the umask.
fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() || folder.as_os_str().is_empty() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_folder)?;
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o2755))
}

/// How long records gather, once the exporter has caught up.
const FOLLOW_PAUSE: Duration = Duration::from_millis(200);

/// What a loss of power takes from the cursor is only sent again.
const SYNC_PERIOD: Duration = Duration::from_secs(1);
