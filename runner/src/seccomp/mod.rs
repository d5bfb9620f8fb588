//! The sandbox's seccomp profile.
//!
//! It is compiled here and installed by the init, which costs far less than having runc compile one.
//! A call that is not on the allowlist fails with `ENOSYS`, so that libraries fall back as on an old
//! kernel (`clone3`, `openat2`, io_uring). A second filter refuses dangerous uses with `EPERM`.

mod allowed;
#[allow(unsafe_code)]
mod notifications;
mod special_bits;

use std::collections::BTreeMap;

use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

pub(crate) use self::notifications::{Notifications, OtherUsers};
use crate::spec::SandboxSpec;

/// For each call, the uses that match; none listed means all.
type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// Calls that no kernel lacks, so that "not permitted" is the answer people can make sense of.
const FORBIDDEN: [i64; 12] = [
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_umount2,
    libc::SYS_unshare,
    libc::SYS_userfaultfd,
];

/// The calls that change a mode, with the position of the mode.
const CHANGING_MODES: &[(i64, u8)] = &[
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (allowed::SYS_FCHMODAT2, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
];

/// The calls that create a file, with the positions of their open flags, if any, and of the mode.
const CREATING: &[(i64, Option<u8>, u8)] = &[
    (libc::SYS_mknodat, None, 2),
    (libc::SYS_openat, Some(2), 3),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, None, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, None, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, Some(1), 2),
];

const SPECIAL_BITS: [libc::mode_t; 2] = [libc::S_ISUID, libc::S_ISGID];
const SETTING_ATTRIBUTES: [i64; 3] = [libc::SYS_fsetxattr, libc::SYS_lsetxattr, libc::SYS_setxattr];
const CHANGING_USER: [i64; 3] = [libc::SYS_setuid, libc::SYS_setreuid, libc::SYS_setresuid];
/// The instruction that ends a program with its verdict.
const RETURN: u16 = 0x06;

/// The programs, in the order in which to install them: where both refuse, the later one answers.
pub(crate) fn filters(spec: &SandboxSpec) -> Result<Vec<Vec<u8>>, BackendError> {
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into()?;
    // This one also kills a program of another architecture, whose calls have other numbers.
    let refusals = SeccompFilter::new(refusals(spec)?, SeccompAction::Allow, refuse, architecture)?;
    let mut programs = vec![allowlist(), refusals.try_into()?];
    // An ACL makes a file executable and keeps its setgid bit. So a person could hand in a file of their
    // own, and get back one that runs on the host with a group of the sandbox's.
    if spec.unprivileged.is_some() && spec.has_writable_mount() {
        let calls = SETTING_ATTRIBUTES.into_iter().map(|call| (call, Vec::new())).collect();
        let unsupported = SeccompAction::Errno(libc::EOPNOTSUPP.cast_unsigned());
        let filter = SeccompFilter::new(calls, SeccompAction::Allow, unsupported, architecture)?;
        programs.push(filter.try_into()?);
    }
    Ok(programs.iter().map(encode).collect())
}

/// The programs for the runtime of a sandbox that has a writable mount, and so for all that it starts.
///
/// The first sends the shim each call that sets a setuid or setgid bit, or that makes a process
/// another user than `uid`. The second refuses another listener, which would be asked in the shim's
/// place. It answers as an old kernel would, so that gVisor does without one.
pub(crate) fn supervising_filters(uid: u32) -> Result<[BpfProgram; 2], BackendError> {
    let mut rules = Rules::new();
    for &(call, mode) in CHANGING_MODES {
        SPECIAL_BITS.into_iter().try_for_each(|bit| add(&mut rules, call, &[has(mode, bit)]))?;
    }
    for call in CHANGING_USER {
        // The effective id is the second argument, where there are several.
        let id = u8::from(call != libc::SYS_setuid);
        add(&mut rules, call, &[is_not(id, uid), is_not(id, -1)])?;
    }
    let architecture = std::env::consts::ARCH.try_into()?;
    // seccompiler has no name for the action, so another stands in for it.
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Log, architecture)?;
    let mut program = BpfProgram::try_from(filter)?;
    for step in program.iter_mut().filter(|it| (it.code, it.k) == (RETURN, libc::SECCOMP_RET_LOG)) {
        step.k = libc::SECCOMP_RET_USER_NOTIF;
    }

    let mut listening = Rules::new();
    add(&mut listening, libc::SYS_seccomp, &[has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)])?;
    let unknown = SeccompAction::Errno(libc::EINVAL.cast_unsigned());
    Ok([
        program,
        SeccompFilter::new(listening, SeccompAction::Allow, unknown, architecture)?.try_into()?,
    ])
}

/// Tests runs of consecutive numbers. seccompiler would test each, in a program eight times as long
/// that the kernel takes milliseconds to install.
fn allowlist() -> BpfProgram {
    const NUMBER: u32 = 0;
    const ARGUMENTS: u32 = 16;
    const LOAD_WORD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const IF_ABOVE: u16 = 0x25;
    const IF_AT_LEAST: u16 = 0x35;
    let step = |code, k, jt, jf| sock_filter { code, jt, jf, k };
    let unknown = || step(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned(), 0, 0);

    let mut calls: Vec<u32> = allowed::calls().filter_map(|call| call.try_into().ok()).collect();
    calls.sort_unstable();
    // sudo and PAM go on without the kernel's audit log only if it seems not to exist.
    let mut program = vec![
        step(LOAD_WORD, NUMBER, 0, 0),
        step(IF_EQUAL, low_word(libc::SYS_socket), 0, 5),
        step(LOAD_WORD, ARGUMENTS, 0, 0),
        step(IF_EQUAL, low_word(libc::AF_NETLINK), 0, 3),
        step(LOAD_WORD, ARGUMENTS + 16, 0, 0),
        step(IF_EQUAL, low_word(libc::NETLINK_AUDIT), 0, 1),
        step(RETURN, libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT.cast_unsigned(), 0, 0),
        step(LOAD_WORD, NUMBER, 0, 0),
    ];
    for run in calls.chunk_by(|one, next| one + 1 == *next) {
        program.extend([
            step(IF_ABOVE, run[run.len() - 1], 3, 0),
            step(IF_AT_LEAST, run[0], 0, 1),
            step(RETURN, libc::SECCOMP_RET_ALLOW, 0, 0),
            unknown(),
        ]);
    }
    program.push(unknown());
    program
}

fn refusals(spec: &SandboxSpec) -> Result<Rules, BackendError> {
    let mut rules: Rules = FORBIDDEN.into_iter().map(|call| (call, Vec::new())).collect();
    let mut refuse = |call, conditions: &[Condition]| add(&mut rules, call, conditions);

    // Every other namespace takes a capability, which only this one would give.
    refuse(libc::SYS_clone, &[has(0, libc::CLONE_NEWUSER)])?;

    // Other families go round the guarded interface (vsock) or add kernel code to attack.
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    refuse(libc::SYS_socket, &families.map(|family| is_not(0, family)))?;
    refuse(libc::SYS_socketpair, &[is_not(0, libc::AF_UNIX)])?;
    let netlink = [libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG, libc::NETLINK_AUDIT]
        .map(|kind| is_not(2, kind));
    refuse(libc::SYS_socket, &[&[is(0, libc::AF_NETLINK)], netlink.as_slice()].concat())?;

    // These type into a terminal.
    for request in [libc::TIOCSTI, libc::TIOCLINUX] {
        refuse(libc::SYS_ioctl, &[is(1, request)])?;
    }

    // Files in a writable mount are stored as their owner's, who may be root. None may come to run
    // with that owner's rights on the host. The shim judges a change of mode.
    if !spec.has_writable_mount() {
        return Ok(rules);
    }
    for &(call, flags, mode) in CREATING {
        for bit in SPECIAL_BITS {
            match flags {
                None => refuse(call, &[has(mode, bit)])?,
                // The mode of an open that creates nothing is whatever the register held.
                Some(flags) => {
                    refuse(call, &[has(flags, libc::O_CREAT), has(mode, bit)])?;
                    refuse(call, &[has(flags, libc::O_TMPFILE), has(mode, bit)])?;
                }
            }
        }
    }
    Ok(rules)
}

fn add(rules: &mut Rules, call: i64, conditions: &[Condition]) -> Result<(), BackendError> {
    let conditions = conditions.iter().cloned().map(|(argument, operator, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)
    });
    rules.entry(call).or_default().push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
    Ok(())
}

/// The position of an argument, and what to compare its low 32 bits with.
type Condition = (u8, SeccompCmpOp, u64);

fn is(argument: u8, value: impl Into<i128>) -> Condition {
    (argument, Eq, low_word(value).into())
}

fn is_not(argument: u8, value: impl Into<i128>) -> Condition {
    (argument, Ne, low_word(value).into())
}

fn has(argument: u8, bits: impl Into<i128>) -> Condition {
    let bits = low_word(bits).into();
    (argument, MaskedEq(bits), bits)
}

/// The C library's constants come in several integer types.
fn low_word(value: impl Into<i128>) -> u32 {
    let [a, b, c, d, ..] = value.into().to_le_bytes();
    u32::from_le_bytes([a, b, c, d])
}

fn encode(program: &BpfProgram) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(program.as_slice()));
    for instruction in program {
        bytes.extend(instruction.code.to_ne_bytes());
        bytes.extend([instruction.jt, instruction.jf]);
        bytes.extend(instruction.k.to_ne_bytes());
    }
    bytes
}
