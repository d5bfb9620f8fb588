//! The list of commands that opens a push, as `gitprotocol-pack(5)` has it.
//!
//! The parser takes only what every server reads alike. Anything else is a [`PushError`].

/// The list as far as it has been read.
#[derive(Default)]
pub(super) struct CommandList {
    pub(super) list: Vec<RefCommand>,
    /// The client wants to be told what became of each ref.
    pub(super) wants_report: bool,
    /// The client expects the answer in side-band packets.
    pub(super) wants_bands: bool,
    /// How many bytes have been read.
    pub(super) length: usize,
    pub(super) is_complete: bool,
    /// This error is kept until the list ends, so that the refusal can name every ref.
    deferred_error: Option<PushError>,
}

pub(super) struct RefCommand {
    pub(super) name: String,
    pub(super) old: String,
    pub(super) new: String,
}

impl RefCommand {
    pub(super) fn deletes(&self) -> bool {
        self.new.bytes().all(|byte| byte == b'0')
    }
}

/// Why a push cannot be judged.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum PushError {
    #[error("the push is not a list of git's commands")]
    Syntax,
    #[error("the push names a ref that is not valid")]
    Name,
    #[error("signed pushes are refused; push with --no-signed")]
    Certificate,
    #[error("push options are refused, since a server may change other refs for them")]
    Options,
    #[error("the push asks for a capability that is not known")]
    Capability,
    #[error("the push is neither plain nor valid gzip")]
    Encoding,
    #[error("the push names too many refs; push them in parts")]
    TooLong,
    #[error("the push ends within its list of commands")]
    Incomplete,
    /// The body failed, or went on to trailers, and so cannot be passed on as it came.
    #[error("the push ends within its list of commands")]
    Broken,
    #[error("the push did not send its list of commands in time")]
    Late,
}

impl CommandList {
    /// Reads on in `body`, which is all that has come so far.
    pub(super) fn advance(&mut self, body: &[u8]) -> Result<(), PushError> {
        while let Some(unread) = body.get(self.length..)
            && let Some(prefix) = unread.first_chunk::<4>()
        {
            let digit = |sum, &byte| Some(sum * 16 + char::from(byte).to_digit(16)? as usize);
            let length = prefix.iter().try_fold(0, digit).ok_or(PushError::Syntax)?;
            if length == 0 {
                (self.length, self.is_complete) = (self.length + 4, true);
                return self.deferred_error.map_or(Ok(()), Err);
            }
            if length <= 4 {
                return Err(PushError::Syntax);
            }
            if self.length + length > MAX_LIST_BYTES {
                return Err(PushError::TooLong);
            }
            let Some(line) = unread.get(4..length) else { break };
            self.line(str::from_utf8(line).map_err(|_| PushError::Syntax)?)?;
            self.length += length;
        }
        Ok(())
    }

    fn line(&mut self, line: &str) -> Result<(), PushError> {
        let mut line = line.strip_suffix('\n').unwrap_or(line);
        if self.list.is_empty() {
            if line.strip_prefix("shallow ").is_some_and(is_object_id) {
                return Ok(());
            }
            if let Some((command, capabilities)) = line.split_once('\0') {
                capabilities.split(' ').for_each(|capability| self.capability(capability));
                line = command;
            }
        }
        if line == "push-cert" {
            return Err(PushError::Certificate);
        }
        let (old, rest) = line.split_once(' ').ok_or(PushError::Syntax)?;
        let (new, name) = rest.split_once(' ').ok_or(PushError::Syntax)?;
        if !is_object_id(old) || !is_object_id(new) || old.len() != new.len() {
            return Err(PushError::Syntax);
        }
        if !is_ref_name(name) {
            return Err(PushError::Name);
        }
        self.list.push(RefCommand { name: name.into(), old: old.into(), new: new.into() });
        Ok(())
    }

    fn capability(&mut self, capability: &str) {
        let is_plain = capability.bytes().all(|byte| byte.is_ascii_graphic());
        match capability.split_once('=').map_or(capability, |(name, _)| name) {
            "report-status" | "report-status-v2" if is_plain => self.wants_report = true,
            "side-band-64k" if is_plain => self.wants_bands = true,
            "push-options" => self.deferred_error = Some(PushError::Options),
            name if is_plain && HARMLESS.contains(&name) => {}
            _ => self.deferred_error = Some(PushError::Capability),
        }
    }
}

/// Whether `text` is a SHA-1 or SHA-256 object id.
fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

/// Applies `git-check-ref-format(1)`, so that no name under an allowed prefix means another ref.
fn is_ref_name(name: &str) -> bool {
    let is_part =
        |part: &str| !(part.is_empty() || part.starts_with('.') || part.ends_with(".lock"));
    let is_banned = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
    name.starts_with("refs/")
        && name.len() <= MAX_NAME_BYTES
        && name.split('/').all(is_part)
        && !(name.contains(is_banned) || name.contains("..") || name.contains("@{"))
        && !name.ends_with('.')
}

/// These capabilities do not affect which refs move. The first is for the space that git starts with.
const HARMLESS: [&str; 9] = [
    "",
    "agent",
    "atomic",
    "delete-refs",
    "object-format",
    "ofs-delta",
    "quiet",
    "session-id",
    "thin-pack",
];
/// The list is held in memory. This is room for about a thousand refs.
pub(super) const MAX_LIST_BYTES: usize = 128 << 10;
/// This is above what forges take, and small enough that a line of the report fits in a packet.
const MAX_NAME_BYTES: usize = 1024;
