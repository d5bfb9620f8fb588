//! Has a live process of the lab make system calls, through ptrace. They pass its own seccomp
//! filter, Landlock rules and cgroup, as a subverted one's would.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};

use libc::*;
use outgate_lab::{Lab, Process};
use rustix::io::Errno;
use socket2::SockAddr;

/// What a call returned. A failure of the tracing itself panics, so it cannot pass for a refusal.
pub(super) type Outcome = Result<i64, Errno>;

/// What the seccomp filters answer.
pub(super) const FILTERED: Outcome = Err(Errno::NOSYS);

/// The process is stopped only for the length of each call, and goes on working between them.
pub(super) struct Puppet {
    pub(super) process: Process,
    twin: Option<Child>,
}

impl Puppet {
    pub(super) fn of(process: Process) -> Self {
        Self { process, twin: None }
    }

    /// An idle process on the lab's host, with this uid and gid and no confinement.
    pub(super) fn twin(lab: &Lab, uid: u32) -> anyhow::Result<Self> {
        let idle = lab.host().command("/bin/cat");
        let child = idle.with(|it| it.uid(uid).gid(uid).stdin(Stdio::piped())).spawn()?;
        Ok(Self { process: Process(child.id()), twin: Some(child) })
    }

    pub(super) fn call(&self, number: c_long, arguments: &[i64]) -> Outcome {
        match self.inject(number, arguments).expect("the process can be traced") {
            error @ -4095..0 => Err(Errno::from_raw_os_error((-error).try_into().expect("small"))),
            value => Ok(value),
        }
    }

    /// Copies `bytes` into the process, with zeroes after them, and returns their address.
    pub(super) fn put(&self, bytes: &[u8]) -> i64 {
        let (access, kind) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
        let page = self.call(SYS_mmap, &[0, 4096, access.into(), kind.into(), -1, 0]);
        let page = page.expect("it can map a page");
        let write = |memory: File| memory.write_all_at(bytes, page.cast_unsigned());
        self.memory().and_then(write).expect("its memory can be written");
        page
    }

    pub(super) fn path(&self, path: impl AsRef<Path>) -> i64 {
        self.put(path.as_ref().as_os_str().as_bytes())
    }

    /// The place and the length of a copy of `address`.
    pub(super) fn address(&self, address: &SockAddr) -> [i64; 2] {
        // SAFETY: the pointer is to `len` initialised bytes, which `address` keeps alive.
        let bytes =
            unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as usize) };
        [self.put(bytes), address.len().into()]
    }

    pub(super) fn open(&self, path: impl AsRef<Path>, flags: c_int) -> Outcome {
        self.call(SYS_openat, &[AT_FDCWD.into(), self.path(path), flags.into(), 0o640])
    }

    pub(super) fn unlink(&self, path: impl AsRef<Path>) -> Outcome {
        self.call(SYS_unlinkat, &[AT_FDCWD.into(), self.path(path), 0])
    }

    pub(super) fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Outcome {
        let here = AT_FDCWD.into();
        self.call(SYS_renameat2, &[here, self.path(from), here, self.path(to), 0])
    }

    pub(super) fn socket(&self, family: c_int, kind: c_int, protocol: c_int) -> Outcome {
        self.call(SYS_socket, &[family, kind, protocol].map(i64::from))
    }

    /// Connects a new socket of this type.
    pub(super) fn connect(&self, kind: c_int, to: SocketAddr) -> Outcome {
        let (socket, [address, length]) = self.aim(kind, to);
        self.call(SYS_connect, &[socket, address, length])
    }

    /// Sends one byte from a new socket of this type, without connecting it.
    pub(super) fn send(&self, kind: c_int, flags: c_int, to: SocketAddr) -> Outcome {
        let (socket, [address, length]) = self.aim(kind, to);
        self.call(SYS_sendto, &[socket, self.put(b"!"), 1, flags.into(), address, length])
    }

    fn aim(&self, kind: c_int, to: SocketAddr) -> (i64, [i64; 2]) {
        let family = if to.is_ipv4() { AF_INET } else { AF_INET6 };
        (self.socket(family, kind, 0).expect("it can open a socket"), self.address(&to.into()))
    }

    fn inject(&self, number: c_long, arguments: &[i64]) -> io::Result<i64> {
        self.trace(PTRACE_SEIZE, 0, PTRACE_O_TRACESYSGOOD as usize)?;
        self.trace(PTRACE_INTERRUPT, 0, 0)?;
        self.await_stop(INTERRUPTED)?;
        let saved = self.registers()?;
        let mut six = [0; 6];
        six.iter_mut().zip(arguments).for_each(|(slot, it)| *slot = it.cast_unsigned());
        self.set_registers(machine::calling(saved, self.find_instruction()?, number, six))?;
        for _entry_and_exit in 0..2 {
            self.trace(PTRACE_SYSCALL, 0, 0)?;
            self.await_stop(AT_A_CALL)?;
        }
        let result = machine::result(&self.registers()?);
        if (number, result) != (SYS_execve, 0) {
            // Only from a stop of the first kind does the kernel restart the call that we broke off.
            self.trace(PTRACE_INTERRUPT, 0, 0)?;
            self.trace(PTRACE_CONT, 0, 0)?;
            self.await_stop(INTERRUPTED)?;
            self.set_registers(saved)?;
        }
        self.trace(PTRACE_DETACH, 0, 0).map(|()| result)
    }

    /// The address of a system call instruction. Every process has one in its vDSO.
    fn find_instruction(&self) -> io::Result<u64> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.process.0))?;
        let search = || {
            let line = maps.lines().find(|line| line.ends_with("[vdso]"))?;
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).ok());
            let mut code = vec![0; (end? - start?).try_into().ok()?];
            self.memory().ok()?.read_exact_at(&mut code, start?).ok()?;
            let is_call = |&offset: &usize| code[offset..].starts_with(machine::INSTRUCTION);
            Some(start? + (0..code.len()).step_by(machine::ALIGNMENT).find(is_call)? as u64)
        };
        search().ok_or_else(|| io::Error::other("its vDSO makes no system call"))
    }

    fn memory(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/proc/{}/mem", self.process.0))
    }

    fn registers(&self) -> io::Result<user_regs_struct> {
        // SAFETY: its fields are all integers.
        let mut registers = unsafe { std::mem::zeroed() };
        self.exchange(PTRACE_GETREGSET, &mut registers).map(|()| registers)
    }

    fn set_registers(&self, mut registers: user_regs_struct) -> io::Result<()> {
        self.exchange(PTRACE_SETREGSET, &mut registers)
    }

    fn exchange(&self, request: c_uint, registers: &mut user_regs_struct) -> io::Result<()> {
        let iov_len = size_of::<user_regs_struct>();
        let mut vector = iovec { iov_base: (&raw mut *registers).cast(), iov_len };
        self.trace(request, NT_PRSTATUS as usize, (&raw mut vector) as usize)
    }

    fn trace(&self, request: c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: only `exchange` passes a pointer, to a vector that outlives the call.
        let result = unsafe { ptrace(request, self.process.0, address, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    fn await_stop(&self, expected: c_int) -> io::Result<()> {
        let mut status = 0;
        // SAFETY: `status` is valid to write.
        if unsafe { waitpid(self.process.0.cast_signed(), &raw mut status, __WALL) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let is_expected = WIFSTOPPED(status) && status >> 8 == expected;
        is_expected.then_some(()).ok_or_else(|| io::Error::other(format!("status {status:#x}")))
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        if let Some(twin) = &mut self.twin {
            let _ = twin.kill();
            let _ = twin.wait();
        }
    }
}

const INTERRUPTED: c_int = SIGTRAP | PTRACE_EVENT_STOP << 8;
const AT_A_CALL: c_int = SIGTRAP | 0x80;

#[cfg(target_arch = "x86_64")]
mod machine {
    use libc::user_regs_struct as Registers;

    pub(super) const INSTRUCTION: &[u8] = &[0x0f, 0x05];
    pub(super) const ALIGNMENT: usize = 1;

    pub(super) fn calling(saved: Registers, rip: u64, number: i64, six: [u64; 6]) -> Registers {
        let ([rdi, rsi, rdx, r10, r8, r9], rax) = (six, number.cast_unsigned());
        Registers { rip, rax, orig_rax: u64::MAX, rdi, rsi, rdx, r10, r8, r9, ..saved }
    }

    pub(super) fn result(registers: &Registers) -> i64 {
        registers.rax.cast_signed()
    }
}

#[cfg(target_arch = "aarch64")]
mod machine {
    use libc::user_regs_struct as Registers;

    pub(super) const INSTRUCTION: &[u8] = &[0x01, 0x00, 0x00, 0xd4];
    pub(super) const ALIGNMENT: usize = 4;

    pub(super) fn calling(mut saved: Registers, pc: u64, number: i64, six: [u64; 6]) -> Registers {
        saved.regs[..6].copy_from_slice(&six);
        saved.regs[8] = number.cast_unsigned();
        Registers { pc, ..saved }
    }

    pub(super) fn result(registers: &Registers) -> i64 {
        registers.regs[0].cast_signed()
    }
}
