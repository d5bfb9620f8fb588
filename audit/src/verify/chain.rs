//! Follows one stream line by line, and gives each break its simplest explanation.

use std::mem;

use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::report::{BreakKind as Kind, ChainBreak, Head, StreamReport};

pub(super) struct ChainVerifier<'a> {
    stream: &'a str,
    report: StreamReport,
    here: FileLine<'a>,
    file_number: u64,
    /// A file number was passed over since the last record.
    skipped_file: bool,
    /// Lines since the last record that are none. Each may once have been one.
    damaged: u64,
    /// The record with the highest `seq` so far.
    head: Option<SeenRecord<'a>>,
    /// A second record in the head's position. The next `prev` tells which one belongs.
    rival: Option<SeenRecord<'a>>,
    /// The head is known to be edited, so nothing can be expected of the next record.
    in_doubt: bool,
}

#[derive(Clone, Copy)]
struct FileLine<'a> {
    file: &'a str,
    line: u64,
}

#[derive(Clone, Copy)]
struct SeenRecord<'a> {
    place: FileLine<'a>,
    seq: u64,
    time: Timestamp,
    prev: Hash,
    hash: Hash,
}

type Hash = [u8; 32];

#[derive(Deserialize)]
struct ChainFields<'a> {
    time: Timestamp,
    stream: &'a str,
    seq: u64,
    prev: &'a str,
}

impl<'a> ChainVerifier<'a> {
    pub(super) fn new(stream: &'a str) -> Self {
        Self {
            stream,
            report: StreamReport { stream: Some(stream.into()), intact: true, ..<_>::default() },
            here: FileLine { file: "", line: 0 },
            file_number: 0,
            skipped_file: false,
            damaged: 0,
            head: None,
            rival: None,
            in_doubt: false,
        }
    }

    pub(super) fn begin_file(&mut self, file: &'a str, number: u64) {
        // Alone that means nothing: a recorder deletes a file that it could write nothing to.
        self.skipped_file |= number.saturating_sub(self.file_number) > 1;
        self.file_number = number;
        self.here = FileLine { file, line: 0 };
    }

    pub(super) fn set_live(&mut self, live: bool) {
        self.report.live = live;
    }

    /// Goes on as if the stream began with the next file.
    pub(super) fn restart(&mut self) {
        self.settle_rival(None);
        self.head = None;
    }

    pub(super) fn line(&mut self, line: &[u8]) {
        self.here.line += 1;
        let mut prev = Hash::default();
        let stored = serde_json::from_slice::<ChainFields>(line).ok().filter(|stored| {
            stored.seq > 0 && hex::decode_to_slice(stored.prev, &mut prev).is_ok()
        });
        match stored {
            Some(ChainFields { time, stream, seq, .. }) if stream == self.stream => {
                self.report.records += 1;
                let hash = Sha256::digest(line).into();
                self.record(SeenRecord { place: self.here, seq, time, prev, hash });
            }
            other => {
                self.damaged += 1;
                let kind = if other.is_some() { Kind::Inserted } else { Kind::Damaged };
                self.find(kind, self.here, None);
            }
        }
    }

    /// Takes what follows a file's last newline.
    pub(super) fn tail(&mut self, bytes: &[u8]) {
        self.here.line += 1;
        // After a power cut, blocks that were never written read as zeros.
        let written = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        let is_torn = written.iter().zip(br#"{"v":"#).all(|(found, wanted)| found == wanted);
        self.find(if is_torn { Kind::Torn } else { Kind::Damaged }, self.here, None);
    }

    pub(super) fn finish(mut self) -> StreamReport {
        self.settle_rival(None);
        let head = self.head.map(|SeenRecord { seq, time, prev, hash, .. }| Head {
            seq,
            time,
            prev: hex::encode(prev),
            hash: hex::encode(hash),
        });
        StreamReport { head, ..self.report }
    }

    fn record(&mut self, link: SeenRecord<'a>) {
        self.settle_rival(Some(link.prev));
        let (seq, hash) = self.head.map_or((0, Hash::default()), |head| (head.seq, head.hash));
        let (follows, is_next) = (link.prev == hash, link.seq - 1 == seq);
        let skipped_file = mem::take(&mut self.skipped_file);
        let damaged = mem::take(&mut self.damaged);

        if mem::take(&mut self.in_doubt) || (follows && is_next) {
            // Nothing to report.
        } else if follows || (is_next && self.head.is_none()) {
            // Its own `seq` or `prev` was changed.
            self.find(Kind::Edited, link.place, Some((link.seq, link.seq)));
            self.in_doubt = true;
        } else if let (true, Some(head)) = (is_next, self.head) {
            self.find(Kind::Edited, head.place, Some((seq, seq)));
        } else if link.seq == seq {
            return self.rival = Some(link);
        } else if link.seq < seq {
            return self.late(link);
        } else if link.seq - 1 - seq > damaged {
            let kind = match (skipped_file, self.head) {
                (true, None) => Kind::Pruned,
                (true, Some(_)) => Kind::MissingFile,
                (false, _) => Kind::Removed,
            };
            self.find(kind, link.place, Some((seq + 1, link.seq - 1)));
        }
        self.head = Some(link);
    }

    fn settle_rival(&mut self, next_prev: Option<Hash>) {
        let (Some(mut rival), Some(head)) = (self.rival.take(), &mut self.head) else { return };
        if next_prev == Some(rival.hash) && rival.hash != head.hash {
            mem::swap(head, &mut rival);
        }
        self.find(Kind::Inserted, rival.place, Some((rival.seq, rival.seq)));
    }

    /// A record from before the head was moved if it had been missed, and is a copy if not.
    fn late(&mut self, SeenRecord { seq, place, .. }: SeenRecord<'a>) {
        let findings = &mut self.report.findings;
        let hole = findings.iter().enumerate().find_map(|(index, finding)| {
            let (first, last) = finding.seqs?;
            let is_hole = matches!(finding.kind, Kind::Removed | Kind::MissingFile);
            (is_hole && (first..=last).contains(&seq)).then_some((index, first, last))
        });
        let Some((index, first, last)) = hole else {
            return self.find(Kind::Inserted, place, Some((seq, seq)));
        };
        let ChainBreak { kind, file, line, .. } = findings.remove(index);
        for (first, last) in [(seq + 1, last), (first, seq - 1)] {
            if first <= last {
                let rest = ChainBreak { kind, file: file.clone(), line, seqs: Some((first, last)) };
                findings.insert(index, rest);
            }
        }
        self.find(Kind::Reordered, place, Some((seq, seq)));
        if self.report.findings.len() > MAX_FINDINGS {
            self.report.findings.pop();
            self.report.unlisted += 1;
        }
    }

    fn find(&mut self, kind: Kind, place: FileLine, seqs: Option<(u64, u64)>) {
        let report = &mut self.report;
        report.intact &= kind.is_harmless();
        // A run of records with the same fault is one finding.
        if let Some(ChainBreak { kind: earlier, seqs: Some((_, last)), .. }) =
            report.findings.last_mut()
            && let Some((first, new_last)) = seqs
            && (*earlier, *last) == (kind, first - 1)
        {
            *last = new_last;
        } else if report.findings.len() < MAX_FINDINGS {
            report.findings.push(ChainBreak {
                kind,
                file: place.file.into(),
                line: place.line,
                seqs,
            });
        } else {
            report.unlisted += 1;
        }
    }
}

/// Keeps memory constant, however much of a stream is ruined.
const MAX_FINDINGS: usize = 100;
