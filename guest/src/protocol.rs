//! What the runner and the init say to each other.
//!
//! One byte stream carries frames, each for a channel. The init opens with [`Kind::Ready`] on
//! channel 0. Every other channel is one command: a [`Launch`], then data on three stdio streams and
//! [`Order`]s, and last a [`Report`]. A stdio stream's writer stays within the credit that its reader has
//! given, so a stalled stdio stream holds up no other. When the stream closes, the init exits.
//!
//! A shim speaks this to its clients too, and outlives upgrades, so the encoding may only grow.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// A container's init inherits its end of the stream under this number.
pub const STREAM_FD: i32 = 3;
/// Set in a signal's number if it is meant for the command's whole process group.
pub const TO_GROUP: u8 = 0x80;
/// The credit of a stdio stream. Stdout and stderr start with it; stdin gets it once the command runs.
pub const WINDOW: usize = 1 << 20;
/// What a command leaves in a pipe is sent without credit. No pipe holds more than this.
pub const OVERDRAFT: usize = 1 << 20;
/// The largest body of any frame but a launch.
pub const CHUNK: usize = 256 << 10;
/// More than the kernel accepts as arguments and environment.
pub const MAX_LAUNCH: usize = 8 << 20;
/// The size of the kernel's `termios`.
pub const MODES_SIZE: usize = 36;

/// What `/dev/init connect` writes to stderr if the server has closed its side cleanly.
pub const CLOSED: u8 = 0;

/// The stdio stream that carries a command's input.
pub const STDIN: u8 = 0;
/// The one that carries its output.
pub const STDOUT: u8 = 1;
/// The one that carries its errors.
pub const STDERR: u8 = 2;

/// What a frame's body means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The init is up.
    Ready,
    /// A seccomp program for the init, and so for every later command.
    Confine,
    /// A [`Launch`].
    Launch,
    /// Bytes of a stdio stream.
    Data,
    /// The stdio stream's writer may send this many more bytes.
    Credit,
    /// The sender has closed its end of a stdio stream.
    End,
    /// An [`Order`].
    Order,
    /// A [`Report`].
    Report,
    /// The capabilities that later commands can have, as a mask of eight bytes. With none, no
    /// command can gain any privilege.
    Capabilities,
    /// Eight bytes and a [`Launch`]. The command gets the bytes as its limit on file locks, by which
    /// the gateway knows the step of all that it starts.
    LaunchStep,
    /// The command runs, and has this [`number`] as its pid.
    Started,
}

/// What precedes each body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    /// The command that it is about.
    pub channel: u32,
    /// What the body means.
    pub kind: Kind,
    /// Which stdio stream, for the kinds that concern one.
    pub stdio: u8,
    /// The length of the body.
    pub length: usize,
}

impl Header {
    /// Its length on the wire.
    pub const SIZE: usize = 10;

    /// Its bytes on the wire.
    pub fn encode(self) -> [u8; Self::SIZE] {
        let ([a, b, c, d], [e, f, g, h]) = (self.channel.to_le_bytes(), number(self.length));
        [a, b, c, d, self.kind as u8, self.stdio, e, f, g, h]
    }

    /// Returns `None` if the bytes are not one of these.
    pub fn decode([a, b, c, d, kind, stdio, e, f, g, h]: [u8; Self::SIZE]) -> Option<Self> {
        use Kind::*;
        let kinds = [
            Ready,
            Confine,
            Launch,
            Data,
            Credit,
            End,
            Order,
            Report,
            Capabilities,
            LaunchStep,
            Started,
        ];
        Some(Self {
            channel: u32::from_le_bytes([a, b, c, d]),
            kind: kinds.into_iter().find(|known| *known as u8 == kind)?,
            stdio: (stdio <= STDERR).then_some(stdio)?,
            length: take_number(&mut &[e, f, g, h][..])?,
        })
    }
}

/// A whole frame.
pub fn frame(channel: u32, kind: Kind, stdio: u8, body: &[u8]) -> Vec<u8> {
    [&Header { channel, kind, stdio, length: body.len() }.encode(), body].concat()
}

/// A command, and how to start it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Of two variables with one name, the later counts.
    pub env: Vec<(OsString, OsString)>,
    /// Where it starts. A relative path starts at its user's home.
    pub workdir: OsString,
    /// Who it runs as: `USER[:GROUP]`. `HOME` and `USER` are that user's, unless `env` has them.
    pub user: OsString,
    /// Its standard descriptors.
    pub stdio: Stdio,
}

/// What a command gets as its standard descriptors.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Stdio {
    /// Three pipes.
    #[default]
    Pipes,
    /// Stdout and stderr are one pipe, which keeps the order of what is written to the two.
    Joined,
    /// A terminal.
    Terminal {
        /// Its size at the start.
        size: Size,
        /// The kernel's `termios`, or empty for its defaults.
        modes: Vec<u8>,
    },
}

/// A terminal's rows and columns.
pub type Size = [u16; 2];

impl Launch {
    /// Its bytes on the wire.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_list(&mut out, self.command.iter().map(|word| word.as_bytes()));
        put_list(&mut out, self.env.iter().map(|(name, _)| name.as_bytes()));
        put_list(&mut out, self.env.iter().map(|(_, value)| value.as_bytes()));
        put(&mut out, self.workdir.as_bytes());
        put(&mut out, self.user.as_bytes());
        match &self.stdio {
            Stdio::Pipes => out.push(b'P'),
            Stdio::Joined => out.push(b'J'),
            Stdio::Terminal { size, modes } => {
                out.push(b'T');
                out.extend(size.iter().flat_map(|side| side.to_le_bytes()));
                out.extend(modes);
            }
        }
        out
    }

    /// Returns `None` if the bytes are not one of these.
    pub fn decode(mut body: &[u8]) -> Option<Self> {
        let input = &mut body;
        Some(Self {
            command: take_list(input)?,
            env: take_list(input)?.into_iter().zip(take_list(input)?).collect(),
            workdir: OsString::from_vec(take(input)?.to_vec()),
            user: OsString::from_vec(take(input)?.to_vec()),
            stdio: match **input {
                [b'P'] => Stdio::Pipes,
                [b'J'] => Stdio::Joined,
                [b'T', a, b, c, d, ref modes @ ..] => {
                    let size = [[a, b], [c, d]].map(u16::from_le_bytes);
                    Stdio::Terminal { size, modes: modes.to_vec() }
                }
                _ => return None,
            },
        })
    }
}

/// Something to do to a running command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Deliver this signal; see [`TO_GROUP`].
    Signal(u8),
    /// Give its terminal this size.
    Resize(Size),
    /// Its time is up: SIGTERM for all that it has started, and SIGKILL for the rest when it has ended.
    Expire,
}

impl Order {
    /// SIGKILL for the command and all that it has started.
    pub const KILL: Self = Self::Signal(9 | TO_GROUP);

    /// Its bytes on the wire.
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Signal(signal) => vec![signal],
            Self::Resize(size) => size.map(u16::to_le_bytes).concat(),
            Self::Expire => Vec::new(),
        }
    }

    /// Returns `None` if the bytes are not one of these.
    pub fn decode(body: &[u8]) -> Option<Self> {
        match *body {
            [signal] => Some(Self::Signal(signal)),
            [a, b, c, d] => Some(Self::Resize([[a, b], [c, d]].map(u16::from_le_bytes))),
            [] => Some(Self::Expire),
            _ => None,
        }
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// It exited with this status.
    Exited(u8),
    /// This signal ended it.
    Killed(u8),
    /// It was killed for want of memory.
    Starved,
    /// It ended after [`Order::Expire`].
    Expired,
    /// The working directory cannot be entered; the error number says why.
    NoWorkdir(u8),
    /// Its pipes or its terminal cannot be made; the error number says why.
    NoStdio(u8),
    /// The sandbox has no such user or group.
    NoUser,
    /// It was killed because the sandbox's time was up. Only a shim reports this.
    Outlived,
    /// It was killed because its sandbox was ended. Only a shim reports this.
    Removed,
}

impl Report {
    /// Its bytes on the wire.
    pub fn encode(self) -> [u8; 2] {
        match self {
            Self::Exited(status) => [b'E', status],
            Self::Killed(signal) => [b'K', signal],
            Self::Starved => [b'M', 0],
            Self::Expired => [b'T', 0],
            Self::NoWorkdir(errno) => [b'W', errno],
            Self::NoStdio(errno) => [b'S', errno],
            Self::NoUser => [b'U', 0],
            Self::Outlived => [b'L', 0],
            Self::Removed => [b'R', 0],
        }
    }

    /// Returns `None` if the bytes are not one of these.
    pub fn decode(body: &[u8]) -> Option<Self> {
        match *body {
            [b'E', status] => Some(Self::Exited(status)),
            [b'K', signal] => Some(Self::Killed(signal)),
            [b'M', 0] => Some(Self::Starved),
            [b'T', 0] => Some(Self::Expired),
            [b'W', errno] => Some(Self::NoWorkdir(errno)),
            [b'S', errno] => Some(Self::NoStdio(errno)),
            [b'U', 0] => Some(Self::NoUser),
            [b'L', 0] => Some(Self::Outlived),
            [b'R', 0] => Some(Self::Removed),
            _ => None,
        }
    }

    /// Whether SIGKILL ended it. A shell passes its child's fate on as a status, so that counts too.
    pub fn is_kill(self) -> bool {
        matches!(self, Self::Killed(9) | Self::Exited(137))
    }
}

/// A length or a credit. One that does not fit is past every limit, and stays so.
pub fn number(value: usize) -> [u8; 4] {
    u32::try_from(value).unwrap_or(u32::MAX).to_le_bytes()
}

/// Takes a [`number`] from the front of `input`.
pub fn take_number(input: &mut &[u8]) -> Option<usize> {
    u32::from_le_bytes(input.split_off(..4)?.try_into().ok()?).try_into().ok()
}

fn put(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend(number(bytes.len()));
    out.extend(bytes);
}

fn put_list<'a>(out: &mut Vec<u8>, items: impl ExactSizeIterator<Item = &'a [u8]>) {
    out.extend(number(items.len()));
    items.for_each(|item| put(out, item));
}

fn take<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_number(input)?;
    input.split_off(..length)
}

fn take_list(input: &mut &[u8]) -> Option<Vec<OsString>> {
    (0..take_number(input)?).map(|_| Some(OsString::from_vec(take(input)?.to_vec()))).collect()
}
