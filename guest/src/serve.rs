//! The init's one loop. It has no threads, since each would count against the process limit.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use crate::job::{Job, Outbox};
use crate::protocol::{CHUNK, Header, Kind, Launch, MAX_LAUNCH, Order, take_number};
use crate::sys::{self, Poll};

/// Does what the runner asks until it hangs up.
pub(crate) fn serve(stream: File) -> io::Result<()> {
    // Commands may run as the same user, and must neither trace us nor reach the stream.
    sys::set_traceable(false)?;
    let mut server = Server {
        deaths: sys::watch_children()?,
        outbox: Outbox::new(stream.try_clone()?),
        stream,
        inbox: vec![0; Header::SIZE + CHUNK],
        received: 0,
        jobs: BTreeMap::new(),
        strays: Vec::new(),
    };
    server.outbox.send(0, Kind::Ready, 0, &[])?;
    loop {
        match server.turn() {
            Err(error) if HUNG_UP.contains(&error.kind()) => return Ok(()),
            turned => turned?,
        }
    }
}

struct Server {
    stream: File,
    deaths: File,
    outbox: Outbox,
    /// Its first `received` bytes are the start of a frame.
    inbox: Vec<u8>,
    received: usize,
    jobs: BTreeMap<u32, Job>,
    /// Pipes that ended commands left to processes in the background, whose output is dropped.
    strays: Vec<File>,
}

impl Server {
    fn turn(&mut self) -> io::Result<()> {
        let mut polls = vec![Poll::read(&self.stream), Poll::read(&self.deaths)];
        polls.extend(self.strays.iter().map(Poll::read));
        polls.extend(self.jobs.values().flat_map(Job::polls));
        sys::wait(&mut polls, self.jobs.values_mut().filter_map(Job::patience).min())?;

        let mut ready = polls.iter().map(Poll::is_ready);
        let mut next = || ready.next().unwrap_or_default();
        let (ordered, bereaved) = (next(), next());
        self.strays.retain(|pipe| !next() || self.outbox.discard(pipe));
        for job in self.jobs.values_mut() {
            job.advance([next(), next(), next()], &mut self.outbox)?;
        }
        if ordered {
            self.receive()?;
        }
        if bereaved {
            self.reap()?;
        }
        for (_, job) in self.jobs.extract_if(.., |_, job| job.patience() == Some(Duration::ZERO)) {
            self.strays.extend(job.finish(&mut self.outbox)?);
        }
        self.strays.drain(..self.strays.len().saturating_sub(MAX_STRAYS));
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        let mut inbox = std::mem::take(&mut self.inbox);
        match self.stream.read(&mut inbox[self.received..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => self.received += length,
        }
        let mut done = 0;
        while let Some((header, rest)) = inbox[done..self.received].split_first_chunk() {
            let header = understood(Header::decode(*header).filter(|it| it.length <= MAX_LAUNCH))?;
            let Some(body) = rest.get(..header.length) else {
                inbox.resize(inbox.len().max(Header::SIZE + header.length), 0);
                break;
            };
            self.obey(header, body)?;
            done += Header::SIZE + header.length;
        }
        inbox.copy_within(done..self.received, 0);
        (self.inbox, self.received) = (inbox, self.received - done);
        Ok(())
    }

    fn obey(&mut self, Header { channel, kind, stdio, .. }: Header, body: &[u8]) -> io::Result<()> {
        match (kind, self.jobs.get_mut(&channel)) {
            (Kind::Confine, _) => sys::install_filter(body)?,
            (Kind::Capabilities, _) => {
                sys::bound_capabilities(u64::from_le_bytes(understood(body.try_into().ok())?))?;
            }
            (Kind::Launch, None) => self.launch(channel, body, None)?,
            (Kind::LaunchStep, None) => {
                let (limit, launch) = understood(body.split_first_chunk())?;
                self.launch(channel, launch, Some(u64::from_le_bytes(*limit)))?;
            }
            (Kind::Data, Some(job)) => job.feed(body, &mut self.outbox)?,
            (Kind::Credit, Some(job)) => job.credit(stdio, understood(take_number(&mut { body }))?),
            (Kind::End, Some(job)) => job.end(stdio),
            (Kind::Order, Some(job)) => job.obey(understood(Order::decode(body))?),
            // The command ended while this was on its way.
            (Kind::Data | Kind::Credit | Kind::End | Kind::Order, None) => {}
            (Kind::Ready | Kind::Launch | Kind::LaunchStep | Kind::Report | Kind::Started, _) => {
                understood(None)?
            }
        }
        Ok(())
    }

    fn launch(&mut self, channel: u32, launch: &[u8], step_limit: Option<u64>) -> io::Result<()> {
        let launch = understood(Launch::decode(launch))?;
        let job = Job::start(channel, &launch, step_limit, &mut self.outbox)?;
        self.jobs.extend(job.map(|job| (channel, job)));
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        self.deaths.read_exact(&mut [0; sys::SIGNAL_INFO_SIZE])?;
        while let Some((pid, status)) = sys::reap() {
            for job in self.jobs.values_mut().filter(|job| job.is_process(pid)) {
                job.exit(status, &mut self.outbox)?;
            }
        }
        Ok(())
    }
}

fn understood<T>(decoded: Option<T>) -> io::Result<T> {
    decoded.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a frame makes no sense"))
}

/// The ways in which a stream tells that its other end has gone.
const HUNG_UP: [io::ErrorKind; 3] =
    [io::ErrorKind::UnexpectedEof, io::ErrorKind::BrokenPipe, io::ErrorKind::ConnectionReset];
/// Each holds a descriptor of ours. Beyond this the oldest is closed, and its writer gets SIGPIPE.
const MAX_STRAYS: usize = 256;
