//! A server from `target/tools`, running for the length of a test.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outgate_lab::Command;

pub(crate) struct Server(Child);

impl Server {
    /// Starts `command` with its output in `log`, and waits until it is `ready`.
    pub(crate) fn start(command: Command, log: &Path, ready: impl Fn() -> bool) -> Result<Self> {
        let stdout = File::create(log)?;
        let stderr = stdout.try_clone()?;
        let mut server = Self(command.with(|it| it.stdout(stdout).stderr(stderr)).spawn()?);
        let deadline = Instant::now() + START_TIMEOUT;
        while !ready() {
            if server.0.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("the server did not start:\n{}", fs::read_to_string(log)?);
            }
            thread::sleep(Duration::from_millis(250));
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Where `scripts/setup-interop` put a server.
pub(crate) fn installed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools").join(name)
}

/// A JVM on a crowded machine needs more than the lab's usual patience.
const START_TIMEOUT: Duration = Duration::from_secs(300);
