//! Runs one of the init's tools for a client, which gets a socket as the tool's stdin and stdout.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_util::FutureExt;
use outgate_api::channel::{Receiver, Sender};
use outgate_api::control::Command;
use outgate_guest::protocol::{CHUNK, Launch, Report};
use tokio::time::sleep;

use super::command::Commands;
use super::requests::{Reply, Request, Selector, Tool};
use crate::error::{During, Error};
use crate::exit::Exit;
use crate::mux::{Sink, Source};
use crate::process::Process;

impl Commands<'_> {
    /// Sends the socket at once, and returns the last reply.
    pub(super) async fn run_tool(
        self,
        tool: Tool,
        replies: &mut Sender<Reply>,
        presence: &mut Receiver<Request>,
    ) -> Result<Reply, Error> {
        let (step, defaults) = (self.session.next_step(), self.instance.defaults(self.init));
        let (command, detail, arguments, called_job) = match tool {
            Tool::Files { verb, user, path, argument } => {
                let detail = format!("{verb} {path} {argument}").trim_end().to_owned();
                let user = user.unwrap_or_else(|| defaults.user.to_string_lossy().into());
                ("files", detail, vec!["fs".into(), verb, user, path, argument], None)
            }
            Tool::Call(tag) => {
                let job = self.session.jobs.select(&Selector::Tag(tag.clone()));
                let Some(job) = job.filter(|it| it.is_running()) else {
                    return Ok(Reply::NoProcess);
                };
                let pid = job.process.as_ref().map_or(0, |(pid, _)| *pid).to_string();
                ("call", format!("job {}", job.id), vec!["call".into(), tag, pid], Some(job.id))
            }
        };
        if arguments.iter().any(|it| it.contains('\0') || it.len() > MAX_ARGUMENT_BYTES) {
            return Err(Error::Invalid(
                "a path or a name is too long, or has a NUL character".into(),
            ));
        }
        let words = ["/dev/init".into()].into_iter().chain(arguments);
        let launch = Launch { env: Vec::new(), ..self.init.as_root().launch(words) };
        let record = Command {
            command: command.into(),
            step: Some(step),
            detail: Some(detail),
            ..Command::default()
        };
        let (ours, theirs) = UnixStream::pair().during("make a socket")?;
        let (mut said, mut complaint) = (String::new(), None);

        let run = async {
            let Process { stdin, stdout, mut stderr, control } = self.spawn(&launch, Some(step));
            if relay(ours, stdin, stdout).is_err()
                || replies.send(&Reply::Done, &[theirs.as_fd()]).await.is_err()
            {
                return Report::Killed(9);
            }
            drop(theirs);
            let abandoned = async {
                // A tool ends with its stdin, and may have to tidy up.
                let left = presence.recv().then(|_| sleep(TIDYING));
                tokio::select! { () = left => {}, () = self.cancelled() => {} }
            };
            let report = control.supervise(abandoned, None).await;
            complaint = stderr.next(Duration::ZERO);
            report.unwrap_or(Report::Killed(9))
        };
        let run = self.between_records(record, false, true, &launch, run);
        let report = match called_job {
            None => run.await?,
            Some(_) => {
                let records =
                    self.session.records.subscribe(self.gateway, &self.instance.spec.name).await;
                records
                    .during((step, called_job), |line| said += &format!("outgate: {line}\n"), run)
                    .await?
            }
        };
        said += &String::from_utf8_lossy(&complaint.unwrap_or_default());
        Ok(Reply::Finished(Exit::of(report, "/".as_ref())?, said))
    }
}

/// Each thread ends when either of its ends does.
fn relay(socket: UnixStream, mut stdin: Sink, mut stdout: Source) -> io::Result<()> {
    let socket = Arc::new(socket);
    let input = Arc::clone(&socket);
    thread::Builder::new().name("tool-in".into()).spawn(move || {
        let _ = io::copy(&mut io::BufReader::with_capacity(CHUNK, &*input).by_ref(), &mut stdin);
        let _ = input.shutdown(Shutdown::Read);
    })?;
    thread::Builder::new().name("tool-out".into()).spawn(move || {
        while let Some(bytes) = stdout.next(Duration::MAX).filter(|it| !it.is_empty())
            && io::Write::write_all(&mut &*socket, &bytes).is_ok()
        {}
        let _ = socket.shutdown(Shutdown::Both);
    })?;
    Ok(())
}

/// The longest path.
const MAX_ARGUMENT_BYTES: usize = 4096;
const TIDYING: Duration = Duration::from_secs(2);
