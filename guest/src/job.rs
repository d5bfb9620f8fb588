//! One running command, and the copying between its descriptors and its channel.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::protocol::{
    CHUNK, Header, Kind, Launch, OVERDRAFT, Order, Report, STDERR, STDIN, STDOUT, TO_GROUP, WINDOW,
    frame, number,
};
use crate::start::{Failure, Started, low_byte, start};
use crate::sys::{self, Poll};

pub(crate) struct Job {
    channel: u32,
    pid: i32,
    input: Input,
    outputs: [Output; 2],
    terminal: Option<File>,
    expired: bool,
    /// [`memory_kills`] when it started.
    memory_kills: Option<u64>,
}

#[derive(Default)]
struct Input {
    file: Option<File>,
    /// What the command has yet to take; at most the window.
    pending: VecDeque<u8>,
    /// What it has taken since the last credit.
    taken: usize,
    ended: bool,
}

struct Output {
    stdio: u8,
    file: Option<File>,
    credit: usize,
}

impl Job {
    /// Starts the command, or reports at once why it cannot.
    pub(crate) fn start(
        channel: u32,
        launch: &Launch,
        to: &mut Outbox,
    ) -> io::Result<Option<Self>> {
        let memory_kills = memory_kills();
        let Started { pid, stdin, stdout, stderr, terminal } = match start(launch) {
            Ok(started) => started,
            Err(Failure { report, complaint }) => {
                to.send(channel, Kind::Data, STDERR, complaint.as_bytes())?;
                return to.conclude(channel, report).map(|()| None);
            }
        };
        to.send(channel, Kind::Credit, STDIN, &number(WINDOW))?;
        let input = Input { file: Some(stdin), ..Input::default() };
        let outputs = [(STDOUT, Some(stdout)), (STDERR, stderr)];
        let outputs = outputs.map(|(stdio, file)| Output { stdio, file, credit: WINDOW });
        Ok(Some(Self { channel, pid, input, outputs, terminal, expired: false, memory_kills }))
    }

    pub(crate) fn pid(&self) -> i32 {
        self.pid
    }

    /// What to wait for on each stdio stream.
    pub(crate) fn polls(&self) -> [Poll; 3] {
        let input = self.input.file.as_ref().map_or(Poll::NOTHING, |file| {
            if self.input.pending.is_empty() { Poll::closed(file) } else { Poll::write(file) }
        });
        let [stdout, stderr] = self.outputs.each_ref().map(|output| {
            output.file.as_ref().filter(|_| output.credit > 0).map_or(Poll::NOTHING, Poll::read)
        });
        [input, stdout, stderr]
    }

    /// Serves the stdio streams whose [`polls`](Self::polls) are ready.
    pub(crate) fn advance(&mut self, ready: [bool; 3], to: &mut Outbox) -> io::Result<()> {
        let [input, outputs @ ..] = ready;
        if input && !self.write_pending(to)? {
            self.input = Input::default();
            to.send(self.channel, Kind::End, STDIN, &[])?;
        }
        for (output, _) in self.outputs.iter_mut().zip(outputs).filter(|(_, ready)| *ready) {
            output.credit -= output.forward(self.channel, output.credit, to)?;
        }
        Ok(())
    }

    pub(crate) fn feed(&mut self, bytes: &[u8], to: &mut Outbox) -> io::Result<()> {
        if self.input.file.is_some() {
            self.input.pending.extend(bytes);
            self.write_pending(to)?;
        }
        Ok(())
    }

    pub(crate) fn credit(&mut self, stdio: u8, amount: usize) {
        self.outputs.iter_mut().filter(|it| it.stdio == stdio).for_each(|it| it.credit += amount);
    }

    /// Closes a stdio stream: the command reads the end of its input, or gets SIGPIPE when it writes.
    pub(crate) fn end(&mut self, stdio: u8) {
        match self.outputs.iter_mut().find(|output| output.stdio == stdio) {
            Some(output) => output.file = None,
            None if self.input.pending.is_empty() => self.input.file = None,
            None => self.input.ended = true,
        }
        if stdio == STDOUT && self.terminal.take().is_some() {
            // A terminal hangs up only when every copy of its master is closed.
            self.input = Input::default();
        }
    }

    pub(crate) fn obey(&mut self, order: Order) {
        match order {
            Order::Signal(signal) if signal & TO_GROUP == 0 => sys::send_signal(self.pid, signal),
            Order::Signal(signal) => sys::send_signal(-self.pid, signal & !TO_GROUP),
            Order::Resize(size) => self.terminal.iter().for_each(|it| sys::resize(it, size)),
            Order::Expire => {
                self.expired = true;
                sys::send_signal(-self.pid, sys::SIGTERM);
            }
        }
    }

    /// Sends the last output and the report, and gives the pipes that others still write to.
    pub(crate) fn finish(mut self, status: ExitStatus, to: &mut Outbox) -> io::Result<Vec<File>> {
        if self.expired {
            self.obey(Order::KILL);
        }
        for output in &mut self.outputs {
            let mut allowance = OVERDRAFT;
            while allowance > 0
                && let sent @ 1.. = output.forward(self.channel, allowance, to)?
            {
                allowance -= sent;
            }
        }
        let report = match status.signal() {
            _ if self.expired => Report::Expired,
            Some(signal) => Report::Killed(low_byte(Some(signal))),
            None => Report::Exited(low_byte(status.code())),
        };
        let starved = report.is_kill() && memory_kills() > self.memory_kills;
        to.conclude(self.channel, if starved { Report::Starved } else { report })?;
        let open = self.outputs.into_iter().filter_map(|output| output.file);
        Ok(open.filter(|_| self.terminal.is_none()).collect())
    }

    /// After a poll, tells whether the command may still take input.
    fn write_pending(&mut self, to: &mut Outbox) -> io::Result<bool> {
        let input = &mut self.input;
        let written = input.file.as_ref().map(|mut file| file.write(input.pending.as_slices().0));
        let length = match written {
            Some(Ok(length @ 1..)) => length,
            // A full pipe still has its reader. A terminal that polls ready and is full has hung up.
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                return Ok(self.terminal.is_none());
            }
            _ => return Ok(false),
        };
        input.pending.drain(..length);
        input.taken += length;
        if input.taken >= CHUNK {
            to.send(self.channel, Kind::Credit, STDIN, &number(std::mem::take(&mut input.taken)))?;
        }
        input.file.take_if(|_| input.ended && input.pending.is_empty());
        Ok(true)
    }
}

impl Output {
    /// Sends what is there, up to `most` bytes, and gives their number.
    fn forward(&mut self, channel: u32, most: usize, to: &mut Outbox) -> io::Result<usize> {
        let Some(file) = &mut self.file else { return Ok(0) };
        let (header, body) = to.buffer.split_at_mut(Header::SIZE);
        match file.read(&mut body[..most.min(CHUNK)]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            Ok(0) | Err(_) => {
                self.file = None;
                Ok(0)
            }
            Ok(length) => {
                if length == NEW_PIPE {
                    // It was full. Only such pipes grow, as the kernel rations their pages by user.
                    sys::widen(file, CHUNK);
                }
                let data = Header { channel, kind: Kind::Data, stdio: self.stdio, length };
                header.copy_from_slice(&data.encode());
                to.stream.write_all(&to.buffer[..Header::SIZE + length]).map(|()| length)
            }
        }
    }
}

/// The way to the runner. Writes may block, as the runner always reads.
pub(crate) struct Outbox {
    stream: File,
    buffer: Vec<u8>,
}

impl Outbox {
    pub(crate) fn new(stream: File) -> Self {
        Self { stream, buffer: vec![0; Header::SIZE + CHUNK] }
    }

    pub(crate) fn send(
        &mut self,
        channel: u32,
        kind: Kind,
        stdio: u8,
        body: &[u8],
    ) -> io::Result<()> {
        self.stream.write_all(&frame(channel, kind, stdio, body))
    }

    /// Drops what is in a pipe that is ready, and tells whether more may come.
    pub(crate) fn discard(&mut self, mut pipe: &File) -> bool {
        !matches!(pipe.read(&mut self.buffer), Ok(0))
    }

    fn conclude(&mut self, channel: u32, report: Report) -> io::Result<()> {
        let ends = [STDIN, STDOUT, STDERR].map(|stdio| frame(channel, Kind::End, stdio, &[]));
        let report = frame(channel, Kind::Report, 0, &report.encode());
        self.stream.write_all(&[ends.concat(), report].concat())
    }
}

/// How many processes a guest's kernel has killed for want of memory. A container's init, which is
/// never root, would be counting the host's.
fn memory_kills() -> Option<u64> {
    let counters = sys::is_root().then(|| fs::read_to_string("/proc/vmstat"))?.ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// What a pipe holds at first.
const NEW_PIPE: usize = 64 << 10;
