//! Boots a guest in Firecracker, under its jailer if that is installed.
//!
//! CI has no Firecracker to boot. `make test-kvm` runs the shared suite on a machine that has.

mod config;
mod jail;
#[cfg(test)]
mod tests;
mod vsock;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use futures_util::future::BoxFuture;
use outgate_guest::plan::Transport;

use self::jail::Jail;
use self::vsock::Listener;
use super::driver::{Launcher, Machine, MicroVm};
use super::guest::Guest;
use super::vmm::{self, Confinement, Vmm};
use crate::driver::{Driver, Network};
use crate::error::During;
use crate::slot::Slot;
use crate::{Error, SandboxSpec, User, programs};

/// How to start Firecracker.
pub(crate) struct Firecracker {
    program: PathBuf,
    jailer: Option<PathBuf>,
}

/// Looks for Firecracker on `PATH`, and checks that it will have the devices it needs.
pub fn find_firecracker() -> Result<PathBuf, Error> {
    let program = find("firecracker").ok_or(Error::NoFirecracker)?;
    check_devices(Path::new("/dev"), find("jailer").is_some())?;
    // The jailer names the jail after the file, not after a link to it.
    program.canonicalize().during(format_args!("use {}", program.display()))
}

impl Firecracker {
    pub(crate) fn prepare(spec: &SandboxSpec, slot: Slot) -> Result<Box<dyn Driver>, Error> {
        let firecracker = Self { program: find_firecracker()?, jailer: find("jailer") };
        let machine = Machine { guest: Guest::prepare(spec, &slot, Transport::Vsock)?, slot };
        Ok(Box::new(MicroVm::new(firecracker, machine, spec)))
    }

    fn launch(&self, machine: &Machine, jail: &Jail, network: &Network) -> Result<Vmm, Error> {
        let Machine { slot, guest } = machine;
        let kernel = guest.kernel.elf.as_ref().ok_or_else(|| {
            Error::Invalid(format!(
                "Firecracker boots only an uncompressed kernel, and {} cannot be unpacked; install \
                 lz4, xz-utils or zstd, or give --kernel a vmlinux",
                guest.kernel.path.display()
            ))
        })?;
        let initramfs = guest.initramfs()?;
        let open = File::open(&jail.root).during(MAKE_JAIL)?;
        // Without the jailer, the way to the jail is closed to the VMM's user but for a descriptor.
        let (mut command, folder, files) = match &self.jailer {
            Some(jailer) => (jail.command(jailer, &self.program), String::new(), vec![]),
            None => (Command::new(&self.program), vmm::path(0), vec![open.as_fd()]),
        };
        let drives = guest.drives.iter().map(|drive| (&*drive.name, drive.is_writable));
        let settings = config::render(&folder, drives, guest.cpus, guest.memory_mib).to_string();
        let fill = || -> io::Result<()> {
            jail.share(config::KERNEL, kernel)?;
            jail.share(config::INITRAMFS, &initramfs)?;
            for drive in &guest.drives {
                let add = if drive.is_writable { Jail::link } else { Jail::share };
                add(jail, &config::drive_file(&drive.name), &drive.file)?;
            }
            jail.write(config::CONFIG, settings.as_bytes())
        };
        fill().during(MAKE_JAIL)?;

        command.args(["--no-api", "--config-file", &format!("{folder}/{}", config::CONFIG)]);
        let (network, privileged) = (Some(&*network.namespace), self.jailer.is_some());
        Vmm::start(
            command,
            Confinement { slot, memory_mib: guest.memory_mib, network, files: &files, privileged },
        )
    }
}

impl Launcher for Firecracker {
    fn boot<'a>(
        &'a self,
        machine: &'a Machine,
        network: &'a Network,
        vmm: &'a mut Option<Vmm>,
    ) -> BoxFuture<'a, Result<UnixStream, Error>> {
        Box::pin(async move {
            let Machine { slot, guest } = machine;
            let user = User { uid: vmm::user(), gid: vmm::user() };
            let jail =
                Jail::new(&guest.cache, slot.name(), &self.program, user).during(MAKE_JAIL)?;
            let listener = Listener::bind(&jail.root, user).during("listen for the guest")?;
            let vmm = &*vmm.insert(self.launch(machine, &jail, network)?);
            let exited = async {
                while !vmm.exits_within(Duration::ZERO) {
                    tokio::time::sleep(EXIT_POLL).await;
                }
            };
            tokio::select! {
                stream = listener.accept() => stream.during("accept the guest's connection"),
                () = exited => Err(Error::Guest { what: "did not start", console: vmm.console() }),
            }
        })
    }
}

/// No distribution has a package of either program to point to.
fn find(program: &'static str) -> Option<PathBuf> {
    programs::find(program, "").ok()
}

/// The jailer makes devices of its own. Without it, the VMM's user must be able to open the host's.
fn check_devices(dev: &Path, jailed: bool) -> Result<(), Error> {
    let refuse = |why: &str| Err(Error::Invalid(format!("Firecracker needs {why}")));
    let Ok(kvm) = fs::metadata(dev.join("kvm")) else {
        return refuse(
            "KVM, and there is no /dev/kvm; enable virtualisation (nested, in a VM), or use \
             --runtime qemu, which can do without",
        );
    };
    let for_all = |device: &fs::Metadata| device.mode() & 0o006 == 0o006;
    let for_group = kvm.gid() != 0 && kvm.mode() & 0o060 == 0o060;
    if !jailed && !for_all(&kvm) && !for_group {
        return refuse(
            "/dev/kvm, which only root may open here; put Firecracker's jailer on PATH, or give \
             the device the group kvm and mode 660",
        );
    }
    if !jailed && !fs::metadata(dev.join("net/tun")).is_ok_and(|tun| for_all(&tun)) {
        return refuse("/dev/net/tun at mode 666, or else its jailer on PATH");
    }
    Ok(())
}

const MAKE_JAIL: &str = "make Firecracker's folder";
/// It only decides how soon a boot that failed is reported.
const EXIT_POLL: Duration = Duration::from_millis(50);
