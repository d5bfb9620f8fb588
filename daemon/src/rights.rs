//! What the process at the other end of a socket may do, by the groups that the kernel says it has.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use outgate_api::actor::check_text;
use outgate_api::record::Labels;
use outgate_api::roles::{Credentials, Role, owner_of};
use tokio::net::UnixStream;

use crate::config::Roles;
use crate::desired::Desired;
use crate::error::Refusal;
use crate::sandbox::AttachedSandbox;

/// A caller's roles at one moment.
#[derive(Clone)]
pub(crate) struct Rights {
    pub(crate) uid: u32,
    pub(crate) roles: Vec<Role>,
}

impl Rights {
    pub(crate) fn of(caller: &Credentials, roles: &Roles) -> Self {
        let is_held = |role: &Role| {
            (*role == Role::Admin && caller.uid == 0)
                || roles.all().any(|(given, group)| given == *role && caller.is_in(group))
        };
        let all = [Role::Admin, Role::Approver, Role::User, Role::Auditor];
        Self { uid: caller.uid, roles: all.into_iter().filter(is_held).collect() }
    }

    /// An admin has every role.
    pub(crate) fn has(&self, role: Role) -> bool {
        self.roles.iter().any(|&held| held == role || held == Role::Admin)
    }

    /// Fails unless the caller is an admin or has one of `roles`. `what` is the subject of the refusal.
    pub(crate) fn require(&self, roles: &[Role], what: &str) -> Result<(), Refusal> {
        if self.has(Role::Admin) || roles.iter().any(|&role| self.has(role)) {
            return Ok(());
        }
        let list = |roles: &[Role], joint| {
            Vec::from_iter(roles.iter().map(|role| format!("`{role}`"))).join(joint)
        };
        let needed = list(&[roles, &[Role::Admin]].concat(), " or ");
        let held = if self.roles.is_empty() { "none".into() } else { list(&self.roles, " and ") };
        Err(Refusal::NotPermitted(format!(
            "{what} needs the role {needed}, and uid {} has {held}",
            self.uid
        )))
    }

    /// Whether the caller sees other people's sandboxes.
    pub(crate) fn sees_all(&self) -> bool {
        self.has(Role::Approver) || self.has(Role::Auditor)
    }

    /// Whether a sandbox with these labels is one that the caller has made without sudo.
    pub(crate) fn owns(&self, labels: &Labels) -> bool {
        self.has(Role::User) && owner_of(labels) == Some(self.uid)
    }

    pub(crate) fn sees(&self, sandbox: &AttachedSandbox) -> bool {
        self.sees_all() || self.owns(&sandbox.state.attachment.labels)
    }

    /// A sandbox that the caller does not see is answered like one that does not exist.
    pub(crate) fn sandbox<'a>(
        &self,
        desired: &'a Desired,
        name: &str,
    ) -> Result<&'a AttachedSandbox, Refusal> {
        let sandbox = desired.sandboxes.get(name).filter(|sandbox| self.sees(sandbox));
        sandbox.ok_or_else(|| Refusal::NoSandbox(name.into()))
    }
}

/// Counts what each caller has open, so that none can take the descriptors that the others need.
#[derive(Clone)]
pub(crate) struct Quota {
    most: usize,
    /// By uid. All who have no role share one count.
    held: Arc<Mutex<HashMap<Option<u32>, usize>>>,
}

/// One of a caller's share, until it is dropped.
pub(crate) struct Share(Quota, Option<u32>);

impl Quota {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, held: Arc::default() }
    }

    /// An admin has no limit.
    pub(crate) fn take(&self, rights: &Rights) -> Option<Share> {
        let key = Some(rights.uid).filter(|_| !rights.roles.is_empty());
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let count = held.entry(key).or_default();
        (*count < self.most || rights.has(Role::Admin)).then(|| {
            *count += 1;
            Share(self.clone(), key)
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = self.0.held.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(count) = held.remove(&self.1).filter(|&count| count > 1) {
            held.insert(self.1, count - 1);
        }
    }
}

/// Passes on the reason for a change, unless it is too long for a record.
pub(crate) fn checked_reason(reason: Option<String>) -> Result<Option<String>, Refusal> {
    let checked = reason.as_deref().map_or(Ok(()), check_text);
    checked.map(|()| reason).map_err(|why| Refusal::invalid("reason", why))
}

/// The ids that the peer had when it connected.
pub(crate) fn credentials(stream: &UnixStream) -> io::Result<Credentials> {
    let peer = stream.peer_cred()?;
    Ok(Credentials { uid: peer.uid(), gid: peer.gid(), groups: peer_groups(stream.as_fd())? })
}

#[allow(unsafe_code)]
fn peer_groups(socket: BorrowedFd) -> io::Result<Vec<u32>> {
    let mut groups = Vec::<u32>::new();
    loop {
        let mut bytes =
            libc::socklen_t::try_from(size_of_val(&*groups)).map_err(io::Error::other)?;
        let (socket, buffer) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the kernel writes no more than `bytes` to the buffer, which has that size.
        let outcome = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut bytes)
        };
        let error = io::Error::last_os_error();
        // If they do not fit, the kernel tells the size that they need.
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match (outcome, error.raw_os_error()) {
            (0, _) => return Ok(groups),
            (_, Some(libc::ERANGE)) => {}
            (_, _) => return Err(error),
        }
    }
}
