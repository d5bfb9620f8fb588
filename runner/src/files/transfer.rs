//! Running the sandbox's end of a transfer, and joining it to ours.

use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outgate_guest::protocol::{Order, Report};

use super::mount::Copied;
use super::{Summary, pack, unpack};
use crate::error::During;
use crate::mux::{Sink, Source};
use crate::process::{Control, Init, Process};
use crate::{Error, SandboxSpec, User, interject};

/// The mounts of a virtual machine, once they are copied in.
#[derive(Default)]
pub(crate) struct Mounts(Arc<Vec<Copied>>);

/// Copies `host` to `inside` by the rules of [`unpack`]. It blocks.
pub(crate) fn copy_in(
    init: &Init,
    host: &Path,
    inside: &Path,
    owner: User,
) -> Result<Summary, Error> {
    feed(init, inside, |to| pack(host, owner, to))
}

/// Copies `inside` to `host`. It blocks.
pub(crate) fn copy_out(
    init: &Init,
    inside: &Path,
    host: &Path,
    owner: User,
) -> Result<Summary, Error> {
    drain(init, inside, |from| unpack(from, inside, host, owner))
}

impl Mounts {
    /// Copies every mount in, outer ones first.
    pub(crate) async fn copy_in(init: &Init, spec: &SandboxSpec) -> Result<Self, Error> {
        let (mut mounts, owner) = (spec.mounts.clone(), spec.owner);
        mounts.sort_by(|one, other| one.destination.cmp(&other.destination));
        let copies = in_time(init, "copy the mounts in", move |init| {
            let copies = mounts.iter().map(|mount| {
                let sent = feed(init, &mount.destination, |to| Copied::send(mount, owner, to));
                sent.map(|(copied, summary)| {
                    announce(&summary);
                    copied
                })
            });
            copies.collect()
        });
        Ok(Self(Arc::new(copies.await?)))
    }

    /// Brings back the changes to every writable mount, even if those of one fail.
    pub(crate) async fn copy_back(&self, init: &Init) -> Result<(), Error> {
        let copies = Arc::clone(&self.0);
        in_time(init, "copy the mounts back", move |init| {
            let mounts: Vec<_> = copies.iter().map(|copied| copied.mount.clone()).collect();
            let mut outcome = Ok(());
            for copied in copies.iter().filter(|copied| copied.mount.writable) {
                let inside = &copied.mount.destination;
                let merged = drain(init, inside, |from| copied.bring_back(from, &mounts));
                outcome = outcome.and(merged.map(|summary| announce(&summary)));
            }
            outcome
        })
        .await
    }
}

/// Runs blocking `work`. If it is late or cancelled, the sandbox ends, and that ends the work.
async fn in_time<T: Send + 'static>(
    init: &Init,
    step: &str,
    work: impl FnOnce(&Init) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    struct HangUp<'a>(Option<&'a Init>);
    impl Drop for HangUp<'_> {
        fn drop(&mut self) {
            self.0.inspect(|init| init.hang_up());
        }
    }

    let (mut guard, init) = (HangUp(Some(init)), init.clone());
    let task = tokio::task::spawn_blocking(move || work(&init));
    let outcome = tokio::time::timeout(DEADLINE, task).await.during(step)?.during(step)?;
    guard.0 = None;
    outcome
}

fn feed<T>(
    init: &Init,
    inside: &Path,
    ours: impl FnOnce(Sink) -> Result<T, Error>,
) -> Result<T, Error> {
    let Process { stdin, stderr, control, stdout: _stdout } = start(init, "unpack", inside);
    conclude(ours(stdin), stderr, control)
}

fn drain<T>(
    init: &Init,
    inside: &Path,
    ours: impl FnOnce(Source) -> Result<T, Error>,
) -> Result<T, Error> {
    let Process { stdout, stderr, mut control, .. } = start(init, PACK, inside);
    let outcome = ours(stdout);
    // Either the archive is whole or we want no more of it, so the sender's status adds nothing.
    if outcome.is_ok() {
        // Leaving now would kill it, and a good copy would be recorded as killed.
        control.blocking_wait();
        return outcome;
    }
    control.orders()(Order::KILL);
    conclude(outcome, stderr, control)
}

fn start(init: &Init, verb: &str, inside: &Path) -> Process {
    init.spawn(&init.launch(["/dev/init".as_ref(), verb.as_ref(), inside.as_os_str()]))
}

/// Our own failure, or else the other end's. A stream that broke is only a sign of the latter.
fn conclude<T>(ours: Result<T, Error>, stderr: Source, mut control: Control) -> Result<T, Error> {
    let broke = |error: &Error| {
        matches!(error, Error::Step { source, .. }
            if matches!(source.kind(), ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof))
    };
    let mut said = Vec::new();
    let _ = stderr.take(MAX_COMPLAINT).read_to_end(&mut said);
    let complaint = match ours {
        Ok(done) if said.is_empty() && control.blocking_wait() == Some(Report::Exited(0)) => {
            return Ok(done);
        }
        Err(error) if said.is_empty() || !broke(&error) => return Err(error),
        Ok(_) if said.is_empty() => "the copy was stopped before its end".to_owned(),
        _ => String::from_utf8_lossy(&said).trim().escape_debug().to_string().replace("\\\"", "\""),
    };
    Err(io::Error::other(complaint.trim_start_matches("outgate: "))).during("copy in the sandbox")
}

fn announce(summary: &Summary) {
    summary.notes.iter().for_each(|note| interject(&format!("outgate: {note}")));
}

/// The init's first argument for a copy out.
pub(crate) const PACK: &str = "pack";
/// A guest that stalls must not hold the run for ever, while an emulated one is honestly slow.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
/// A path and a cause.
const MAX_COMPLAINT: u64 = 5000;
