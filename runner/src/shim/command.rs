//! One command or copy in a sandbox, between its two records.
//!
//! To its client the shim speaks as an init does, with one command on each connection.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use outgate_api::client::Client;
use outgate_api::control::Command;
use outgate_guest::protocol::{Kind, Launch, MAX_LAUNCH, Order, Report, STDERR, STDIN, STDOUT};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::late_records::LateRecords;
use crate::exit::{Exit, OWN_FAILURE};
use crate::files::PACK;
use crate::instance::Instance;
use crate::mux::{Channel, Connection, Messages, Sink, Source};
use crate::process::{Init, Process, deadline};
use crate::registry::Verb;

/// What all commands of a sandbox share.
#[derive(Clone, Copy)]
pub(super) struct Commands<'a> {
    pub(super) instance: &'a Instance,
    pub(super) init: &'a Init,
    pub(super) gateway: &'a Client,
    pub(super) late_records: &'a LateRecords,
    /// Becomes true when the sandbox is about to end.
    pub(super) ending: &'a watch::Sender<bool>,
}

/// A command that a client wants run.
struct Request {
    launch: Launch,
    client: Channel,
    orders: Messages,
}

impl Commands<'_> {
    /// Runs the command of the client on `stream`, and tells the client how it ended. Returns the
    /// connection, on which the last output may still be passing.
    pub(super) async fn serve(
        self,
        mut stream: UnixStream,
        verb: Verb,
        step: Option<u64>,
    ) -> Option<Connection> {
        let (name, mut ending) = (&self.instance.spec.name, self.ending.subscribe());
        let mut cancelled =
            std::pin::pin!(async move { drop(ending.wait_for(|ending| *ending).await) });
        let accept = async {
            stream.write_u64(step.unwrap_or_default()).await.ok()?;
            // A grant may have had a host inspected since the last command.
            if step.is_some()
                && !self.instance.is_inspected()
                && matches!(self.gateway.ca_for(name).await, Ok(Some(_)))
            {
                self.instance.expect_inspection(self.init).await;
            }
            self.accept(stream).await
        };
        let mut request =
            tokio::select! { request = accept => request?, () = &mut cancelled => return None };
        let program = request.launch.command.first().and_then(|word| word.to_str());
        let command = if verb == Verb::Copy { "cp" } else { program.unwrap_or("?") }.to_owned();
        let mut record = Command { command, step, ..Command::default() };

        // What cannot be recorded does not run. A copy out changes nothing, and may save a day's work.
        let is_copy_out =
            verb == Verb::Copy && request.launch.command.get(1).is_some_and(|it| it == PACK);
        let recorded = match is_copy_out {
            true => self.late_records.report(self.gateway, &record).await,
            false => self.gateway.report(name, &record).await,
        };
        let report = match recorded {
            Err(error) => request.refuse(&format!("outgate: cannot record the command: {error}\n")),
            Ok(()) => {
                let started = Instant::now();
                let report = self.instance.explain(self.run(&mut request, cancelled)).await;
                let exit = Exit::of(report, request.launch.workdir.as_ref());
                record.exit_status = Some(exit.map_or(OWN_FAILURE, Exit::status));
                record.duration_ms = started.elapsed().as_millis().try_into().ok();
                // Before the client hears, so that its next step is recorded after this one. If the
                // daemon has gone meanwhile, the client still gets its status.
                let _ = self.late_records.report(self.gateway, &record).await;
                report
            }
        };
        request.client.send(Kind::Report, &report.encode());
        Some(request.client.connection)
    }

    /// Hears what the client wants, unless it leaves first.
    async fn accept(self, stream: UnixStream) -> Option<Request> {
        let (first, _) = Connection::open(stream.into_std().ok()?, MAX_LAUNCH).ok()?;
        // The client's channel must be open before it hears from us.
        let ((client, mut orders), defaults) =
            (first.connection.channel(), self.instance.defaults(self.init));
        first.send(Kind::Ready, &defaults.encode());
        let (_, body) = orders.recv().await.filter(|(kind, _)| *kind == Kind::Launch)?;
        Some(Request {
            launch: Launch { user: defaults.user, ..Launch::decode(&body)? },
            client,
            orders,
        })
    }

    /// Runs the command to its end. It is killed if its client leaves or `cancelled` completes.
    async fn run(self, request: &mut Request, cancelled: impl Future<Output = ()>) -> Report {
        let Process { stdin, stdout, stderr, control } = self.init.spawn(&request.launch);
        let client = &request.client;
        let streams = [
            (client.source(STDIN), stdin),
            (stdout, client.sink(STDOUT)),
            (stderr, client.sink(STDERR)),
        ];
        if let Err(error) = streams.into_iter().try_for_each(|(from, to)| copy(from, to)) {
            let errno = error.raw_os_error().and_then(|errno| errno.try_into().ok());
            return Report::NoStdio(errno.unwrap_or(u8::MAX));
        }

        let order = control.orders();
        let forward = async {
            while let Some((Kind::Order, body)) = request.orders.recv().await {
                Order::decode(&body).into_iter().for_each(&order);
            }
        };
        let cancelled = async {
            tokio::select! { () = forward => {}, () = cancelled => {} }
        };
        let report = control.supervise(cancelled, deadline(self.instance.spec.timeout)).await;
        report.unwrap_or(Report::Killed(9))
    }
}

impl Request {
    /// Answers without running the command. `complaint` goes to the client's stderr.
    fn refuse(&self, complaint: &str) -> Report {
        // A new stream has credit for far more than a line.
        let _ = self.client.sink(STDERR).write_all(complaint.as_bytes());
        drop((self.client.sink(STDOUT), self.client.source(STDIN)));
        Report::Exited(OWN_FAILURE)
    }
}

/// Copies on a thread until either end closes, and then closes the other.
fn copy(mut from: Source, mut to: Sink) -> io::Result<()> {
    let copy = move || {
        while to.is_wanted() {
            match from.next(SILENCE) {
                Some(bytes) if bytes.is_empty() || to.write_all(&bytes).is_err() => break,
                _ => {}
            }
        }
    };
    thread::Builder::new().name("stdio".to_owned()).spawn(copy).map(drop)
}

/// How often we look whether the reader of a silent stream has left.
const SILENCE: Duration = Duration::from_millis(250);
