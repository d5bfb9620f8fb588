//! The daemon's life: its sockets, its signals and its way out.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::Duration;

use nix::unistd::Group;
use outgate_api::control::SOCKET;
use sd_notify::NotifyState;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::children::raise_descriptor_limit;
use crate::config::{Config, Listen};
use crate::docker::Plugin;
use crate::error::{Error, Step};
use crate::handle::Handle;
use crate::http;
use crate::store::{self, Store};

/// Runs the daemon until SIGTERM or SIGINT. However it ends, its sandboxes are left closed.
pub async fn serve(config: Config, listen: Listen) -> Result<(), Error> {
    let listen_for = |kind| signal(kind).step("listen for signals");
    let mut hangup = listen_for(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let mut told_to_stop =
        async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };

    raise_descriptor_limit()?;
    let folder = &listen.runtime_dir;
    fs::create_dir_all(folder).step(format!("create {}", folder.display()))?;
    let _lock = store::lock(folder)?;
    let store = Store::open(&config.state_dir)?;
    let group = listen.group.as_deref().map(find_group).transpose()?;
    let probes = match listen.metrics {
        Some(address) => {
            Some(TcpListener::bind(address).await.step(format!("listen on {address}"))?)
        }
        None => None,
    };
    let plugin = listen.docker.map(Plugin::listen).transpose()?.flatten();
    let state_dir = config.state_dir.clone();
    // Before the gateway starts, so that a run which begins meanwhile waits for us instead of going
    // its own way, perhaps without our ceiling.
    let socket = folder.join(SOCKET);
    let control = bind(&socket, group).step(format!("listen on {}", socket.display()))?;
    let handle =
        Handle::start(config, Some(store)).await.inspect_err(|_| drop(fs::remove_file(&socket)))?;
    tokio::spawn(http::serve_api(handle.clone(), control));
    if let Some(plugin) = plugin {
        plugin.serve(handle.clone(), &state_dir);
    }
    probes.map(|listener| tokio::spawn(http::serve_probes(handle.clone(), listener)));
    info!(socket = %socket.display(), version = env!("CARGO_PKG_VERSION"), "ready");
    notify(NotifyState::Ready);

    loop {
        tokio::select! {
            // What is wrong with a file is logged and recorded.
            _ = hangup.recv() => drop(handle.run(|mut s| async move { s.reload(None).await }).await),
            () = told_to_stop() => break,
        }
    }

    info!(deadline = ?listen.drain, "draining; signal again to stop at once");
    notify(NotifyState::Stopping);
    tokio::select! {
        _ = timeout(listen.drain, drain(&handle)) => {}
        () = told_to_stop() => {}
    }
    handle.stop().await;
    info!("stopped; the sandboxes stay closed until a daemon takes them over");
    fs::remove_file(&socket).step(format!("remove {}", socket.display()))
}

async fn drain(handle: &Handle) {
    let open = |mut supervisor: crate::handle::Locked| async move {
        supervisor.drain().await;
        Ok(supervisor.open_connections().await)
    };
    while handle.run(open).await.is_ok_and(|open| open > 0) {
        sleep(DRAIN_POLL).await;
    }
}

/// The socket takes its name only once it has its mode, whatever the umask.
pub(crate) fn bind(path: &Path, group: Option<u32>) -> std::io::Result<UnixListener> {
    let private = tempfile::tempdir_in(path.parent().unwrap_or(path))?;
    let draft = private.path().join("s");
    fs::set_permissions(private.path(), Permissions::from_mode(0o700))?;
    let listener = UnixListener::bind(&draft)?;
    fs::set_permissions(
        &draft,
        Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }),
    )?;
    chown(&draft, None, group)?;
    fs::rename(&draft, path)?;
    Ok(listener)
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

const DRAIN_POLL: Duration = Duration::from_millis(50);
