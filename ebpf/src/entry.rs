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

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use crate::error::{Error, Step};
use crate::hooks::{HOOKS, Hooks};
use crate::sandbox_id::SandboxId;
use crate::sys::{self, Hook, Instruction};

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

/// Puts a new entry program first on the hook and returns its program id. Works in this thread's namespace.
pub(crate) fn attach(
    hooks: &Hooks,
    ifindex: u32,
    target: Target,
    id: SandboxId,
    entries: BorrowedFd,
) -> Result<u32, Error> {
    let entry =
        sys::load_classifier(NAME, &code(target, id, entries)).step("load the entry program")?;
    put_first(hooks, ifindex, target.hook(), entry.as_fd())?;
    Ok(sys::identify(entry.as_fd()).step("identify the entry program")?.0)
}

/// Puts `program` first on the hook and removes earlier entry programs, leaving no moment without one.
pub(crate) fn put_first(
    hooks: &Hooks,
    ifindex: u32,
    hook: Hook,
    program: BorrowedFd,
) -> Result<(), Error> {
    hooks.put_first(ifindex, hook, program, &hooks.named(ifindex, hook, NAME)?)
}

/// Removes every entry program from the interface, whichever process left it, which opens it.
pub(crate) fn detach_all(ifindex: u32) -> Result<(), Error> {
    let hooks = Hooks::here()?;
    let detach = |hook| hooks.remove(ifindex, hook, &hooks.named(ifindex, hook, NAME)?);
    HOOKS.into_iter().try_for_each(detach)
}

pub(crate) fn is_attached(ifindex: u32) -> Result<bool, Error> {
    Ok(!Hooks::here()?.named(ifindex, Hook::Ingress, NAME)?.is_empty())
}

fn code(target: Target, id: SandboxId, entries: BorrowedFd) -> Vec<Instruction> {
    const INGRESS_IFINDEX: i16 = 36;
    const IFINDEX: i16 = 40;
    const CB_OFFSET: i16 = 48;
    const MAP_FD: u8 = 1;
    const TAIL_CALL: i32 = 12;
    const CONTINUE: i32 = -1;
    const DROP: i32 = 2;
    let op = Instruction::new;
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
