//! One running command, and the copying between its descriptors and its channel.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::descendants::Descendants;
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
    descendants: Descendants,
    expired: bool,
    /// Whether its client has sent it SIGTERM, which its descendants get once it has ended.
    terminated: bool,
    /// Present once the command has ended.
    ending: Option<Ending>,
    /// [`memory_kills`] when it started, or when we killed it.
    memory_kills: Option<u64>,
}

/// A command that has ended, while other processes may still write to its output, as `tee` does.
struct Ending {
    report: Report,
    /// How much longer they are waited for.
    patience: Duration,
    /// When that was last brought up to date, unless the reader has been holding them up since.
    since: Option<Instant>,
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
    /// What may be sent, the [`OVERDRAFT`] included.
    allowance: usize,
}

impl Job {
    /// Starts the command, or reports at once why it cannot.
    pub(crate) fn start(
        channel: u32,
        launch: &Launch,
        step_limit: Option<u64>,
        to: &mut Outbox,
    ) -> io::Result<Option<Self>> {
        let memory_kills = memory_kills();
        let Started { pid, stdin, stdout, stderr, terminal } = match start(launch, step_limit) {
            Ok(started) => started,
            Err(Failure { report, complaint }) => {
                to.send(channel, Kind::Data, STDERR, complaint.as_bytes())?;
                return to.conclude(channel, report).map(|()| None);
            }
        };
        to.send(channel, Kind::Started, 0, &pid.to_le_bytes())?;
        to.send(channel, Kind::Credit, STDIN, &number(WINDOW))?;
        let input = Input { file: Some(stdin), ..Input::default() };
        let outputs = [(STDOUT, Some(stdout)), (STDERR, stderr)];
        let outputs =
            outputs.map(|(stdio, file)| Output { stdio, file, allowance: WINDOW + OVERDRAFT });
        let (descendants, expired, ending) = (Descendants::of(pid), false, None);
        Ok(Some(Self {
            channel,
            pid,
            input,
            outputs,
            terminal,
            descendants,
            expired,
            terminated: false,
            ending,
            memory_kills,
        }))
    }

    pub(crate) fn is_process(&self, pid: i32) -> bool {
        self.ending.is_none() && self.pid == pid
    }

    /// What to wait for on each stdio stream.
    pub(crate) fn polls(&self) -> [Poll; 3] {
        let input = self.input.file.as_ref().map_or(Poll::NOTHING, |file| {
            if self.input.pending.is_empty() { Poll::closed(file) } else { Poll::write(file) }
        });
        let [stdout, stderr] = self.outputs.each_ref().map(|output| {
            output.file.as_ref().filter(|_| output.credit() > 0).map_or(Poll::NOTHING, Poll::read)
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
            output.forward(self.channel, output.credit(), to)?;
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
        self.outputs
            .iter_mut()
            .filter(|it| it.stdio == stdio)
            .for_each(|it| it.allowance += amount);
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
        match (order, &mut self.ending) {
            (Order::Resize(size), _) => self.terminal.iter().for_each(|it| sys::resize(it, size)),
            (Order::Signal(signal), Some(_)) if i32::from(signal & !TO_GROUP) == libc::SIGWINCH => {
            }
            (_, Some(ending)) => {
                ending.patience = Duration::ZERO;
                if order == Order::KILL {
                    self.descendants.signal(sys::SIGKILL);
                }
            }
            (Order::KILL, None) => {
                // So the kill is not put down to another command's want of memory.
                self.memory_kills = memory_kills();
                self.descendants.signal(sys::SIGKILL);
            }
            (Order::Signal(signal), None) if signal & TO_GROUP == 0 => {
                self.terminated |= signal == sys::SIGTERM;
                sys::send_signal(self.pid, signal);
            }
            (Order::Signal(signal), None) => sys::send_signal(-self.pid, signal & !TO_GROUP),
            (Order::Expire, None) => {
                self.expired = true;
                self.descendants.signal(sys::SIGTERM);
            }
        }
    }

    /// Notes that the command has ended, and sends what it has left in its pipes.
    pub(crate) fn exit(&mut self, status: ExitStatus, to: &mut Outbox) -> io::Result<()> {
        if self.expired {
            self.obey(Order::KILL);
        } else if self.terminated {
            self.descendants.signal(sys::SIGTERM);
        }
        let report = match status.signal() {
            _ if self.expired => Report::Expired,
            Some(signal) => Report::Killed(low_byte(Some(signal))),
            None => Report::Exited(low_byte(status.code())),
        };
        let starved = report.is_kill() && memory_kills() > self.memory_kills;
        let patience = if self.expired || report.is_kill() { Duration::ZERO } else { PATIENCE };
        let report = if starved { Report::Starved } else { report };
        self.ending = Some(Ending { report, patience, since: None });
        self.flush(to)
    }

    /// How much longer to wait for its output, once the command has ended. A reader that is slow
    /// does not use that time up.
    pub(crate) fn patience(&mut self) -> Option<Duration> {
        let ending = self.ending.as_mut()?;
        let mut open = self.outputs.iter().filter(|output| output.file.is_some()).peekable();
        let is_closed = open.peek().is_none();
        let now = open.all(|output| output.credit() > 0).then(Instant::now);
        let waited = std::mem::replace(&mut ending.since, now).map(|since| since.elapsed());
        ending.patience = ending.patience.saturating_sub(waited.unwrap_or_default());
        Some(if is_closed { Duration::ZERO } else { ending.patience })
    }

    /// Sends the last output and the report, and gives the pipes that others still write to.
    pub(crate) fn finish(mut self, to: &mut Outbox) -> io::Result<Vec<File>> {
        self.flush(to)?;
        self.ending.iter().try_for_each(|ending| to.conclude(self.channel, ending.report))?;
        let open = self.outputs.into_iter().filter_map(|output| output.file);
        Ok(open.filter(|_| self.terminal.is_none()).collect())
    }

    fn flush(&mut self, to: &mut Outbox) -> io::Result<()> {
        for output in &mut self.outputs {
            while output.forward(self.channel, output.allowance, to)? {}
        }
        Ok(())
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
    fn credit(&self) -> usize {
        self.allowance.saturating_sub(OVERDRAFT)
    }

    /// Sends what is there, up to `most` bytes, and tells whether there was any.
    fn forward(&mut self, channel: u32, most: usize, to: &mut Outbox) -> io::Result<bool> {
        let Some(file) = self.file.as_mut().filter(|_| most > 0) else { return Ok(false) };
        let (header, body) = to.buffer.split_at_mut(Header::SIZE);
        match file.read(&mut body[..most.min(CHUNK)]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Ok(0) => {
                self.file = None;
                to.send(channel, Kind::End, self.stdio, &[]).map(|()| false)
            }
            // No process has the terminal open. An end would make the reader hang it up.
            Err(_) => {
                self.file = None;
                Ok(false)
            }
            Ok(length) => {
                self.allowance -= length;
                if length == NEW_PIPE {
                    // It was full. Only such pipes grow, as the kernel rations their pages by user.
                    sys::widen(file, CHUNK);
                }
                let data = Header { channel, kind: Kind::Data, stdio: self.stdio, length };
                header.copy_from_slice(&data.encode());
                to.stream.write_all(&to.buffer[..Header::SIZE + length]).map(|()| true)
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

/// How many processes a guest's kernel has killed for want of memory. A container's init would be
/// counting the host's.
fn memory_kills() -> Option<u64> {
    let counters = crate::boot::is_guest().then(|| fs::read_to_string("/proc/vmstat"))?.ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// How long output is awaited after a command has ended. Docker waits as long.
const PATIENCE: Duration = Duration::from_secs(2);
/// What a pipe holds at first.
const NEW_PIPE: usize = 64 << 10;
