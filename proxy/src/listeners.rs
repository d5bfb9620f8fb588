//! Starts a worker thread, which serves its own TCP, DNS and UDP listeners, and takes its share of
//! the connections to published ports.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixListener;
use tokio::runtime::LocalOptions;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::datagrams::DatagramSocket;
use crate::shared::SharedState;
use crate::thread::ThreadState;
use crate::{connection, dns, udp};

/// The reason why a thread could not be started.
pub(crate) struct SpawnError(pub(crate) io::Error);

/// Starts a thread on the descriptors of `ToWorker::Thread`.
pub(crate) async fn spawn_thread(
    shared: Arc<SharedState>,
    descriptors: Vec<OwnedFd>,
) -> Result<(), SpawnError> {
    let (report, started) = oneshot::channel();
    let work = move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build_local(LocalOptions::default())?.block_on(async {
            let _ = report.send(listen(shared, descriptors));
            std::future::pending::<io::Result<()>>().await
        })
    };
    std::thread::Builder::new().name("proxy".into()).spawn(work).map_err(SpawnError)?;
    started.await.unwrap_or_else(|_| Err(io::Error::other("it has no runtime"))).map_err(SpawnError)
}

fn listen(shared: Arc<SharedState>, descriptors: Vec<OwnedFd>) -> io::Result<()> {
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next();
    let thread = Rc::new(ThreadState::new(shared));
    let inbound = UnixListener::from_std(next().ok_or(io::ErrorKind::InvalidInput)?.into())?;
    spawn_until_retired(&thread.shared, connection::published::listen(Rc::clone(&thread), inbound));
    while let (Some(tcp), Some(dns), Some(udp), Some(raw)) = (next(), next(), next(), next()) {
        let raw = Rc::new(raw);
        let tcp = connection::listen(Rc::clone(&thread), register(tcp)?);
        let dns = dns::listen(Rc::clone(&thread), DatagramSocket::new(dns, Rc::clone(&raw))?);
        let udp = udp::listen(Rc::clone(&thread), DatagramSocket::new(udp, raw)?);
        spawn_until_retired(&thread.shared, tcp);
        spawn_until_retired(&thread.shared, dns);
        spawn_until_retired(&thread.shared, udp);
    }
    Ok(())
}

#[allow(unsafe_code)]
fn register(listener: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner has it.
    Ok(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?)
}

fn spawn_until_retired(shared: &SharedState, listen: impl Future<Output = ()> + 'static) {
    let mut retired = shared.retired.subscribe();
    spawn_local(async move {
        tokio::select! {
            biased;
            _ = retired.wait_for(|&retired| retired) => {}
            () = listen => {}
        }
    });
}
