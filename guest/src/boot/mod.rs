//! The init as process 1 of a virtual machine: from the initramfs to a system that can run commands.
//!
//! Nothing here guards the network. That is the host's work, on the far side of the tap.

mod network;
mod root;
#[allow(unsafe_code)]
mod sys;

use std::fmt::Display;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use rustix::process::Resource;

use crate::plan::{MODULES, PLAN, Plan, Transport, VSOCK_PORT};
use crate::sys::{OPEN_FILES, set_limit};

/// Whether a kernel started us from its initramfs. In a container we are `/dev/init`.
pub(crate) fn is_guest() -> bool {
    std::process::id() == 1 && std::env::args_os().next().is_some_and(|name| name == "/init")
}

/// Sets the machine up, serves the stream to the runner, and stops the machine.
pub(crate) fn run(serve: impl FnOnce(File) -> io::Result<()>) -> ! {
    if let Err(error) = boot().and_then(serve) {
        // This is the console, whose end the runner shows.
        eprintln!("init: {error}");
    }
    sys::halt()
}

fn boot() -> io::Result<File> {
    let plan = Plan::decode(&fs::read(PLAN)?).ok_or(io::ErrorKind::InvalidData)?;
    load_modules()?;
    root::enter(&plan)?;
    sys::set_hostname(&plan.hostname).during("set the hostname")?;
    set_clock(&plan).during("set the clock")?;
    network::configure(&plan.addresses).during("set up the network")?;
    limit(&plan).during("set the limits")?;
    match plan.transport {
        Transport::Serial => patiently(open_port).during("open the virtio-serial port"),
        Transport::Vsock => sys::dial_host(VSOCK_PORT).during("reach the host over vsock"),
    }
}

fn load_modules() -> io::Result<()> {
    for path in list(MODULES)? {
        sys::load_module(&File::open(&path)?).during(format_args!("load {}", path.display()))?;
    }
    Ok(())
}

/// The machine's clock may be absent, or lag by a second. It cannot be earlier than the plan's time
/// and the time since the kernel started.
fn set_clock(plan: &Plan) -> io::Result<()> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    let uptime = uptime.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or_default();
    let earliest = Duration::from_micros(plan.time) + Duration::from_secs_f64(uptime);
    if SystemTime::now() < SystemTime::UNIX_EPOCH + earliest {
        sys::set_time(earliest)?;
    }
    Ok(())
}

/// Moves the init, and so every command, into a cgroup that leaves the kernel memory to work with.
fn limit(plan: &Plan) -> io::Result<()> {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids")?;
    fs::create_dir("/sys/fs/cgroup/sandbox")?;
    for (name, value) in
        [("memory.max", plan.memory), ("pids.max", plan.pids.into()), ("cgroup.procs", 0)]
    {
        fs::write(format!("/sys/fs/cgroup/sandbox/{name}"), value.to_string())?;
    }
    set_limit(Resource::Nofile, OPEN_FILES)
}

fn open_port() -> io::Result<File> {
    let port = list("/sys/class/virtio-ports")?.pop().ok_or(io::ErrorKind::NotFound)?;
    let device = PathBuf::from("/dev").join(port.file_name().unwrap_or_default());
    let port = File::options().read(true).write(true).open(device)?;
    // Until the host's side is announced, a read would report the end of the stream.
    if sys::is_writable(&port) { Ok(port) } else { Err(io::ErrorKind::NotConnected.into()) }
}

/// Repeats `attempt` while the kernel may still be finding a device.
fn patiently<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + DEVICE_DEADLINE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}

/// The paths in `folder`, in order.
fn list(folder: &str) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Names the step that an error belongs to.
trait During<T> {
    fn during(self, step: impl Display) -> io::Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("cannot {step}: {error}")))
    }
}

/// Devices appear within milliseconds of their driver, unless the host is very busy.
const DEVICE_DEADLINE: Duration = Duration::from_secs(15);
