//! The daemon's life: its sockets, its signals and its way out.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Group;
use outgate_api::control::SOCKET;
use outgate_common::{lock, socket};
use sd_notify::NotifyState;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tracing::info;

use crate::children::raise_descriptor_limit;
use crate::config::{Config, Listen};
use crate::error::{Error, Step};
use crate::http;
use crate::store::Store;
use crate::supervisor::Supervisor;

/// A daemon that has its folders and sockets. Callers of its API wait until it [serves](Self::serve).
pub struct Daemon {
    config: Config,
    store: Store,
    control: UnixListener,
    probes: Option<TcpListener>,
    drain: Duration,
    /// SIGHUP, SIGTERM and SIGINT.
    signals: [Signal; 3],
    socket: SocketFile,
}

/// The control socket's name, which is removed before the runtime folder is unlocked.
struct SocketFile {
    path: PathBuf,
    _lock: File,
}

impl Daemon {
    /// The socket comes before the gateway starts, so that a run which begins meanwhile waits for the
    /// daemon. It would otherwise start its own gateway, perhaps without the daemon's ceiling.
    pub async fn bind(config: Config, listen: &Listen) -> Result<Self, Error> {
        let on = |kind| signal(kind).step("listen for signals");
        let signals =
            [on(SignalKind::hangup())?, on(SignalKind::terminate())?, on(SignalKind::interrupt())?];
        raise_descriptor_limit()?;
        let folder = &listen.runtime_dir;
        fs::create_dir_all(folder).step(format!("create {}", folder.display()))?;
        let _lock = lock::try_lock_for_daemon(folder).map_err(Error::Lock)?;
        let store = Store::open(&config.state_dir, folder)?;
        let group = listen.group.as_deref().map(find_group).transpose()?;
        let probes = match listen.metrics {
            Some(address) => {
                Some(TcpListener::bind(address).await.step(format!("listen on {address}"))?)
            }
            None => None,
        };
        let path = folder.join(SOCKET);
        let control = socket::listen(&path, group).step(format!("listen on {}", path.display()))?;
        Ok(Self {
            config,
            store,
            control,
            probes,
            drain: listen.drain,
            signals,
            socket: SocketFile { path, _lock },
        })
    }

    /// Runs until SIGTERM or SIGINT. However it ends, its sandboxes are left closed.
    pub async fn serve(self) -> Result<(), Error> {
        let [mut hangup, mut terminate, mut interrupt] = self.signals;
        let mut told_to_stop =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        let supervisor = Supervisor::start(self.config, Some(self.store)).await?;
        tokio::spawn(http::serve_api(Arc::clone(&supervisor), self.control));
        self.probes
            .map(|listener| tokio::spawn(http::serve_probes(Arc::clone(&supervisor), listener)));
        info!(socket = %self.socket.path.display(), version = env!("CARGO_PKG_VERSION"), "ready");
        notify(NotifyState::Ready);

        loop {
            tokio::select! {
                // What is wrong with a file is logged and recorded.
                _ = hangup.recv() => drop(supervisor.with_state(|state| state.reload(None)).await),
                () = told_to_stop() => break,
            }
        }

        info!(deadline = ?self.drain, "draining; signal again to stop at once");
        notify(NotifyState::Stopping);
        tokio::select! {
            _ = timeout(self.drain, supervisor.drain()) => {}
            () = told_to_stop() => {}
        }
        supervisor.stop().await;
        info!("stopped; the sandboxes stay closed until a daemon takes them over");
        Ok(())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that stays refuses connections, and the next daemon replaces it.
        let _ = fs::remove_file(&self.path);
    }
}

fn find_group(group: &str) -> Result<u32, Error> {
    let by_name =
        Group::from_name(group).step("look the group up")?.map(|group| group.gid.as_raw());
    by_name
        .or(group.parse().ok())
        .ok_or_else(|| Error::Config(format!("there is no group {group:?}")))
}

/// Tells systemd, if it started us.
fn notify(state: NotifyState) {
    let _ = sd_notify::notify(false, &[state]);
}
