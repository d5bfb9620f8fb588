//! Boots a guest in QEMU's `microvm` machine.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use outgate_guest::plan::Transport;

use super::cache::SourceDigest;
use super::driver::{Launcher, Machine, MicroVm};
use super::guest::{COMMAND_LINE, Guest, MAC};
use super::vmm::{self, Confinement, Vmm};
use super::{TAP, sys};
use crate::driver::{Driver, Network};
use crate::error::During;
use crate::slot::Slot;
use crate::{Error, SandboxSpec, interject, programs};

/// How to start QEMU.
pub(crate) struct Qemu {
    program: PathBuf,
    engine: Accelerator,
}

/// What executes the guest's instructions.
#[derive(Clone, Copy)]
enum Accelerator {
    Kvm,
    Emulation,
}

/// Looks for QEMU on `PATH`.
pub fn find_qemu() -> Result<PathBuf, Error> {
    programs::find("qemu-system-x86_64", "qemu-system-x86")
}

impl Qemu {
    pub(crate) fn prepare(spec: &SandboxSpec, slot: Slot) -> Result<Box<dyn Driver>, Error> {
        let program = find_qemu()?.canonicalize().during("find QEMU")?;
        let machine = Machine { guest: Guest::prepare(spec, &slot, Transport::Serial)?, slot };
        let mut qemu = Self { program, engine: Accelerator::Kvm };
        if let Some(why) = qemu.why_not_kvm(&machine)? {
            interject(&format!("outgate: {why}, so QEMU emulates the processor, which is slow"));
            qemu.engine = Accelerator::Emulation;
        }
        Ok(Box::new(MicroVm::new(qemu, machine, spec)))
    }

    /// Under some hypervisors KVM opens and then never gets a kernel started, so this tries one.
    /// The answer is kept for the day, or until the host restarts.
    fn why_not_kvm(&self, machine: &Machine) -> Result<Option<&'static str>, Error> {
        let guest = &machine.guest;
        let Ok(device) = fs::metadata("/dev/kvm") else { return Ok(Some("there is no /dev/kvm")) };
        let day = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 86_400;
        let mut version = SourceDigest::default().and(day.to_le_bytes()).and(&guest.kernel.release);
        version.note(&device);
        let entry = guest.cache.entry("kvm", &self.program, version, |folder| {
            // With no disk, a kernel that gets to the end of its start panics there, and resets.
            let trial = launch(machine, self.command(guest), &[kernel(guest).as_fd()])?;
            if trial.exits_within(TRIAL_DEADLINE) && trial.console().contains("kernel_init") {
                fs::write(folder.join("works"), "").during("note that KVM works")?;
            }
            Ok(())
        })?;
        Ok(entry.open("works").is_err().then_some("KVM does not boot a guest on this machine"))
    }

    fn start(&self, machine: &Machine, network: &Network) -> Result<(Vmm, UnixStream), Error> {
        let guest = &machine.guest;
        let tap = sys::open_tap(&network.namespace, TAP).during("open the guest's tap")?;
        let (ours, theirs) = UnixStream::pair().during("make the init's socket")?;
        let initramfs = guest.initramfs()?;
        let mut files = vec![kernel(guest).as_fd(), initramfs.as_fd(), tap.as_fd(), theirs.as_fd()];

        let mut command = self.command(guest);
        command.args(["-initrd", &vmm::path(1)]);
        for (index, drive) in (4..).zip(&guest.drives) {
            files.push(drive.file.as_fd());
            let (id, file) = (&drive.name, vmm::path(index));
            let mode = if drive.is_writable { "cache=unsafe,discard=unmap" } else { "readonly=on" };
            // A full host disk is the guest's I/O error; by default QEMU would pause for ever.
            let rest = "format=raw,if=none,file.locking=off,werror=report";
            command.args(["-drive", &format!("id={id},file={file},{mode},{rest}")]);
            command.args(["-device", &format!("virtio-blk-device,drive={id}")]);
        }
        command.args(["-netdev", &format!("tap,id=net,fd={}", vmm::number(2))]);
        command.args(["-device", &format!("virtio-net-device,netdev=net,mac={MAC}")]);
        command.args(["-chardev", &format!("socket,id=init,fd={}", vmm::number(3))]);
        command.args(["-device", "virtio-serial-device,max_ports=2"]);
        command.args(["-device", "virtserialport,chardev=init"]);
        Ok((launch(machine, command, &files)?, ours))
    }

    /// A machine with no devices but its console, whose kernel is the first file handed over.
    fn command(&self, guest: &Guest) -> Command {
        let (accelerator, cpu, arguments) = match self.engine {
            Accelerator::Kvm => ("kvm", "host", String::new()),
            Accelerator::Emulation => ("tcg,tb-size=128", "max,la57=off", emulation_arguments()),
        };
        let mut command = Command::new(&self.program);
        // Distributions' kernels find virtio-mmio devices through ACPI only. With it they never
        // program the PIC, whose first timer tick would then arrive as a divide error.
        command.args(["-M", "microvm,acpi=on,rtc=on,pic=off", "-accel", accelerator, "-cpu", cpu]);
        command.args(["-smp", &guest.cpus.to_string()]);
        command.args(["-m", &guest.memory_mib.to_string()]);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        command.args(["-serial", "stdio", "-sandbox", SECCOMP, "-kernel", &vmm::path(0)]);
        command.args(["-append", &format!("{COMMAND_LINE} reboot=t {arguments}")]);
        command
    }
}

impl Launcher for Qemu {
    fn boot<'a>(
        &'a self,
        machine: &'a Machine,
        network: &'a Network,
        vmm: &'a mut Option<Vmm>,
    ) -> BoxFuture<'a, Result<UnixStream, Error>> {
        Box::pin(async move {
            let (started, stream) = self.start(machine, network)?;
            *vmm = Some(started);
            Ok(stream)
        })
    }
}

fn kernel(Guest { kernel, .. }: &Guest) -> &File {
    kernel.elf.as_ref().filter(|_| kernel.has_pvh).unwrap_or(&kernel.image)
}

fn launch(machine: &Machine, command: Command, files: &[BorrowedFd]) -> Result<Vmm, Error> {
    let (slot, memory_mib) = (&machine.slot, machine.guest.memory_mib);
    Vmm::start_jailed(
        command,
        Confinement { slot, memory_mib, network: None, files, privileged: false },
    )
}

/// An emulated guest reads the host's cycle counter, and may hang if left to measure its rate.
fn emulation_arguments() -> String {
    format!("tsc_early_khz={} tsc=reliable no_timer_check", sys::cycles_per_millisecond())
}

/// QEMU's own filter: no new programs, no change of user, no change of priority.
const SECCOMP: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
/// Under a KVM that works, a kernel starts in well under a second.
const TRIAL_DEADLINE: Duration = Duration::from_secs(4);
