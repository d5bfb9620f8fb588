//! A wall clock and a disk that only the soak's processes have.

use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use anyhow::ensure;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;

use crate::support::*;

/// The wall clock of every program that is started after it. The machine's own is never set.
#[derive(Debug)]
pub(super) struct Clock {
    file: File,
    days: AtomicU8,
}

impl Clock {
    /// The children's environments are cleared, so the library goes into an `/etc` of our own.
    /// Call it within [`Lab::on_small_disk`].
    pub(super) fn install(lab: &Lab) -> Result<Self> {
        let mounts = |of: &str| fs::read_link(format!("/proc/{of}/ns/mnt"));
        ensure!(mounts("thread-self")? != mounts("self")?, "this thread's mounts are not private");
        let etc = lab.path("etc");
        fs::create_dir(&etc)?;
        // The guest of `make test-kernel` has no compiler, and brings the library built.
        if let Some(built) = env::var_os("SOAK_CLOCK") {
            fs::copy(built, etc.join("clock.so"))?;
        } else {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/soak/clock.c");
            let compile = lab.host().command("cc").args(["-shared", "-fPIC", source, "-o"]);
            compile.arg(etc.join("clock.so")).read()?;
        }
        fs::write(etc.join("ld.so.preload"), "/etc/clock.so\n")?;
        fs::write(etc.join("days"), [0])?;
        fs::copy("/etc/passwd", etc.join("passwd"))?;
        fs::copy("/etc/group", etc.join("group"))?;
        for path in fs::read_dir(&etc)?.flatten().map(|it| it.path()).chain([etc.clone()]) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        mount_bind(&etc, "/etc")?;
        Ok(Self { file: File::options().write(true).open(etc.join("days"))?, days: 0.into() })
    }

    /// Puts it this many days ahead of the machine's.
    pub(super) fn set(&self, days: u8) -> Result<()> {
        self.days.store(days, SeqCst);
        Ok(self.file.write_all_at(&[days], 0)?)
    }

    pub(super) fn lead(&self) -> Duration {
        Duration::from_hours(24 * u64::from(self.days.load(SeqCst)))
    }
}

/// Sandboxes share their host's clock, and judge certificates by it.
impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        let now = Duration::from_secs(UnixTime::now().as_secs());
        Some(UnixTime::since_unix_epoch(now + self.lead()))
    }
}

/// The tmpfs that is the state folder.
pub(super) struct Disk(PathBuf);

impl Disk {
    /// Call it within [`Lab::on_small_disk`].
    pub(super) fn enlarge(lab: &Lab) -> Result<Self> {
        let disk = Self(lab.path("state"));
        disk.resize(ROOMY_BYTES)?;
        Ok(disk)
    }

    pub(super) fn fill(&self) -> Result<()> {
        let mut filler = File::create(self.0.join("filler"))?;
        let usage = rustix::fs::statvfs(&self.0)?;
        self.resize((usage.f_blocks - usage.f_bfree) * usage.f_frsize + MARGIN_BYTES)?;
        let filled = io::copy(&mut io::repeat(0).take(ROOMY_BYTES), &mut filler);
        ensure!(filled.is_err_and(|it| it.kind() == ErrorKind::StorageFull), "it did not fill");
        Ok(())
    }

    pub(super) fn clear(&self) -> Result<()> {
        fs::remove_file(self.0.join("filler"))?;
        self.resize(ROOMY_BYTES)
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        Ok(mount_remount(&self.0, MountFlags::empty(), format!("size={bytes}"))?)
    }
}

/// More than the journal's own limit. Only what is written takes memory.
const ROOMY_BYTES: u64 = 4 << 30;
/// A tmpfs cannot shrink below its use, which grows meanwhile.
const MARGIN_BYTES: u64 = 8 << 20;
