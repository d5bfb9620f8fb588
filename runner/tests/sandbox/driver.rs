//! A stand-in for `outgate run`. Stdio, signals and `kill -9` belong to a whole process, so the test
//! binary starts itself again, as `BINARY --drive RUNTIME_DIR KEY=VALUE... -- COMMAND...`.

use std::error::Error as _;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;
use std::{env, process, thread};

use outgate_runner::{Error, Exit, Mount, Network, Sandbox, Spec, User};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Runs before the test harness, which would otherwise write to stdout.
#[used]
#[unsafe(link_section = ".init_array")]
static DRIVE: extern "C" fn() = drive;

extern "C" fn drive() {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [flag, runtime_dir, rest @ ..] = arguments.as_slice() else { return };
    if flag != "--drive" {
        return;
    }
    // SAFETY: ignoring a signal installs no code. Rust does the same before any `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };

    process::exit(match run(spec(rest), runtime_dir.as_ref()) {
        Ok(exit) => {
            if matches!(exit, Exit::TimedOut | Exit::OutOfMemory) {
                eprintln!("{exit:?}");
            }
            exit.status().into()
        }
        Err(error) => {
            eprintln!("{error}: {}", error.source().map(ToString::to_string).unwrap_or_default());
            125
        }
    })
}

fn run(spec: Spec, runtime_dir: &Path) -> Result<Exit, Error> {
    let sandbox = Sandbox::prepare(spec, runtime_dir)?;
    let empty = thread::spawn(|| {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    let empty = empty.join().unwrap();
    let ours = format!("/proc/{}/fd/{}", process::id(), empty.as_raw_fd());
    let namespace = env::var("DRIVER_NAMESPACE").unwrap_or(ours).into();
    let network = Network { namespace, resolver: [192, 0, 2, 53].into() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(sandbox.run(network))
}

fn spec(arguments: &[OsString]) -> Spec {
    let end = arguments.iter().position(|word| word == "--").unwrap();
    let mut spec = Spec::new(&arguments[end + 1..]);
    for option in &arguments[..end] {
        let (key, value) = option.to_str().unwrap().split_once('=').unwrap();
        match key {
            "rootfs" => spec.rootfs = Some(value.into()),
            "ro" | "rw" => {
                let (source, destination) = value.split_once(':').unwrap();
                let (source, destination) = (source.into(), destination.into());
                spec.mounts.push(Mount { source, destination, writable: key == "rw" });
            }
            "workdir" => spec.workdir = value.into(),
            "user" => spec.user = User { uid: value.parse().unwrap(), gid: value.parse().unwrap() },
            "env" => spec.env.extend(value.split_once('=').map(|(k, v)| (k.into(), v.into()))),
            "mib" => spec.memory = value.parse::<u64>().unwrap() << 20,
            "cpus" => spec.cpus = value.parse().unwrap(),
            "pids" => spec.pids = value.parse().unwrap(),
            "millis" => spec.timeout = Some(Duration::from_millis(value.parse().unwrap())),
            "tty" => spec.tty = value == "yes",
            _ => panic!("no option {key}"),
        }
    }
    spec
}
