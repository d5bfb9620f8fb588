//! The entry program: the few instructions that sit on each hook of a guarded interface.
//!
//! An entry program stamps the packet with its sandbox's id and jumps to the datapath through a program
//! array; if the jump fails, it drops the packet. That makes four things structural:
//!
//! - The device owns its entry programs, so they stay whatever happens to our processes.
//! - The kernel empties a program array when its last descriptor closes, so the supervisor's death
//!   closes every sandbox.
//! - The identity travels with the device. A new one that takes its name or index inherits nothing.
//! - A daemon that takes over puts its own programs in the array, and touches no interface.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use crate::error::{Error, Step};
use crate::sandbox_id::SandboxId;
use crate::sys::{self, Hook, Instruction, Placement};

pub(crate) const HOOKS: [Hook; 2] = [Hook::Ingress, Hook::Egress];

/// The programs that an entry program can jump to, by their place in the program array.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Target {
    FromSandbox,
    ToSandbox,
    FromGateway,
}

impl Target {
    pub(crate) const ALL: [(Self, &str); 3] = [
        (Self::FromSandbox, "from_sandbox"),
        (Self::ToSandbox, "to_sandbox"),
        (Self::FromGateway, "from_gateway"),
    ];

    fn hook(self) -> Hook {
        match self {
            Self::FromSandbox | Self::FromGateway => Hook::Ingress,
            Self::ToSandbox => Hook::Egress,
        }
    }
}

/// Fails on a kernel whose hooks cannot hold an entry program.
pub(crate) fn check_kernel() -> Result<(), Error> {
    const LOOPBACK: u32 = 1;
    sys::query(LOOPBACK, Hook::Ingress).map(drop).map_err(explain)
}

/// Puts a new entry program first on the hook and returns its program id. Works in this thread's namespace.
pub(crate) fn attach(
    ifindex: u32,
    target: Target,
    id: SandboxId,
    entries: BorrowedFd,
) -> Result<u32, Error> {
    let entry =
        sys::load_classifier(NAME, &code(target, id, entries)).step("load the entry program")?;
    put_first(ifindex, target.hook(), entry.as_fd())?;
    Ok(sys::identify(entry.as_fd()).step("identify the entry program")?.0)
}

/// Puts `program` first on the hook and removes earlier entry programs, leaving no moment without one.
pub(crate) fn put_first(ifindex: u32, hook: Hook, program: BorrowedFd) -> Result<(), Error> {
    let chain = sys::query(ifindex, hook).map_err(explain)?;
    let mut earlier = entry_programs(ifindex, hook)?;
    let leader = earlier.first().filter(|(id, _)| chain.programs.first() == Some(id));
    let position = leader.map_or(Placement::First, |(_, fd)| Placement::InPlaceOf(fd.as_fd()));
    sys::attach(ifindex, hook, program, position, chain.revision).map_err(explain)?;
    if leader.is_some() {
        earlier.remove(0);
    }
    remove(ifindex, hook, &earlier)
}

/// Removes every entry program from the interface, which opens it.
pub(crate) fn detach_all(ifindex: u32) -> Result<(), Error> {
    HOOKS.into_iter().try_for_each(|hook| remove(ifindex, hook, &entry_programs(ifindex, hook)?))
}

pub(crate) fn is_attached(ifindex: u32) -> Result<bool, Error> {
    Ok(!entry_programs(ifindex, Hook::Ingress)?.is_empty())
}

/// The name of a program on the interface that is not an entry program, if there is one.
pub(crate) fn foreign_program(ifindex: u32) -> Result<Option<String>, Error> {
    for hook in HOOKS {
        for id in sys::query(ifindex, hook).map_err(explain)?.programs {
            let fd = sys::open_program(id).step("open an attached program")?;
            let (_, name) = sys::identify(fd.as_fd()).step("identify an attached program")?;
            if name != NAME {
                return Ok(Some(name));
            }
        }
    }
    Ok(None)
}

fn remove(ifindex: u32, hook: Hook, entry_programs: &[(u32, OwnedFd)]) -> Result<(), Error> {
    entry_programs
        .iter()
        .try_for_each(|(_, fd)| sys::detach(ifindex, hook, fd.as_fd()))
        .step("detach")
}

/// The entry programs on a hook, whichever process left them, in order.
fn entry_programs(ifindex: u32, hook: Hook) -> Result<Vec<(u32, OwnedFd)>, Error> {
    let mut found = Vec::new();
    for id in sys::query(ifindex, hook).map_err(explain)?.programs {
        let fd = sys::open_program(id).step("open an attached program")?;
        if sys::identify(fd.as_fd()).step("identify an attached program")?.1 == NAME {
            found.push((id, fd));
        }
    }
    Ok(found)
}

fn explain(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EINVAL) => Error::NoTcx(error),
        _ => Error::Step { step: "attach the filter".into(), source: error.into() },
    }
}

fn code(target: Target, id: SandboxId, entries: BorrowedFd) -> Vec<Instruction> {
    const INGRESS_IFINDEX: i16 = 36;
    const IFINDEX: i16 = 40;
    const CB_OFFSET: i16 = 48;
    const MAP_FD: u8 = 1;
    const TAIL_CALL: i32 = 12;
    const CONTINUE: i32 = -1;
    const DROP: i32 = 2;
    let op = |code, to: u8, from: u8, offset, immediate| Instruction {
        code,
        registers: from << 4 | to,
        offset,
        immediate,
    };
    let jump = [
        op(0xbf, 6, 1, 0, 0),                        // r6 = skb
        op(0xb4, 2, 0, 0, id.0.cast_signed()),       // w2 = id
        op(0x63, 1, 2, CB_OFFSET, 0),                // skb->cb[0] = w2
        op(0x18, 2, MAP_FD, 0, entries.as_raw_fd()), // r2 = entries
        op(0x00, 0, 0, 0, 0),                        //   (its upper half)
        op(0xb7, 3, 0, 0, target as i32),            // r3 = target
        op(0x85, 0, 0, 0, TAIL_CALL),                // bpf_tail_call(skb, r2, r3)
        op(0xb7, 0, 0, 0, DROP),                     // r0 = DROP
    ];
    // Only the refusals of a stopped daemon's program come back from the interface itself.
    let pass_refusals = [
        op(0x61, 1, 6, INGRESS_IFINDEX, 0), // w1 = skb->ingress_ifindex
        op(0x61, 2, 6, IFINDEX, 0),         // w2 = skb->ifindex
        op(0x5d, 1, 2, 1, 0),               // if r1 == r2:
        op(0xb7, 0, 0, 0, CONTINUE),        //   r0 = CONTINUE
    ];
    let pass_refusals = pass_refusals.into_iter().filter(|_| target == Target::ToSandbox);
    let exit = op(0x95, 0, 0, 0, 0); // return r0
    jump.into_iter().chain(pass_refusals).chain([exit]).collect()
}

/// How a later process recognises an entry program.
pub(crate) const NAME: &str = "outgate_latch";
