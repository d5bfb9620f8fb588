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
use tokio::task::spawn_blocking;

use super::job_log::JobLog;
use super::jobs::Entry;
use super::late_records::LateRecords;
use super::requests::ExecOptions;
use super::session::Session;
use crate::error::Error;
use crate::exit::{Exit, OWN_FAILURE};
use crate::files::PACK;
use crate::instance::Instance;
use crate::mux::{Channel, Connection, Messages, Sink, Source};
use crate::process::{Init, Process, deadline};
use crate::registry::Verb;
use crate::spec::Runtime;

/// What all commands of a sandbox share.
#[derive(Clone, Copy)]
pub(super) struct Commands<'a> {
    pub(super) instance: &'a Instance,
    pub(super) init: &'a Init,
    pub(super) gateway: &'a Client,
    pub(super) late_records: &'a LateRecords,
    pub(super) session: &'a Session,
    /// Once the sandbox is about to end, the report for the commands that it takes with it.
    pub(super) ending: &'a watch::Sender<Option<Report>>,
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
        options: ExecOptions,
    ) -> Option<Connection> {
        let step = (verb != Verb::Run).then(|| self.session.next_step());
        let accept = async {
            stream.write_u64(step.unwrap_or_default()).await.ok()?;
            if step.is_some() {
                self.prepare_command().await;
            }
            self.accept(stream, options.user.as_deref()).await
        };
        let mut request =
            tokio::select! { request = accept => request?, () = self.cancelled() => return None };
        let program = request.launch.command.first().and_then(|word| word.to_str());
        let command = if verb == Verb::Copy { "cp" } else { program.unwrap_or("?") }.to_owned();
        let detail = options.user.as_ref().map(|user| format!("as {user}"));
        let record = Command { command, step, detail, ..Command::default() };

        // What cannot be recorded does not run. A copy out changes nothing, and may save a day's work.
        let is_copy_out =
            verb == Verb::Copy && request.launch.command.get(1).is_some_and(|it| it == PACK);
        let (launch, job) = (request.launch.clone(), step.filter(|_| options.detach));
        let run = self.run(&mut request, step, job, options.timeout);
        let outcome =
            self.between_records(record, is_copy_out, options.user.is_some(), &launch, run).await;
        let report = outcome.unwrap_or_else(|error| request.refuse(&error.to_string()));
        job.into_iter().for_each(|id| self.session.jobs.end(id, exit_of(report, &launch)));
        request.client.send(Kind::Report, &report.encode());
        Some(request.client.connection)
    }

    /// A grant may have had a host inspected since the last command.
    pub(super) async fn prepare_command(self) {
        if !self.instance.is_inspected()
            && !self.instance.is_paused()
            && matches!(self.gateway.ca_for(&self.instance.spec.name).await, Ok(Some(_)))
        {
            self.instance.expect_inspection(self.init).await;
        }
    }

    /// Has `run` run `launch`, unless its start cannot be recorded. See [`Self::record_start`].
    pub(super) async fn between_records(
        self,
        mut record: Command,
        may_wait: bool,
        as_another_user: bool,
        launch: &Launch,
        run: impl Future<Output = Report>,
    ) -> Result<Report, Error> {
        let unrecorded = |error| Error::Reported(format!("cannot record the command: {error}"));
        self.record_start(&record, may_wait).await.map_err(unrecorded)?;
        let (started, kills) = (Instant::now(), self.instance.memory_kills());
        let report = self.explain(run.await, kills, record.step);
        // A sandbox that is ending does the same for all its commands.
        if record.step.is_some() && self.ending.borrow().is_none() {
            self.instance.after_command(as_another_user).await;
        }
        let exit = exit_of(report, launch);
        record.exit_status = Some(exit.status());
        record.duration_ms = started.elapsed().as_millis().try_into().ok();
        record.detail = exit.limit().map(|limit| format!("--{limit} ended it")).or(record.detail);
        // Before the client hears, so that its next step is recorded after this one. If the daemon has
        // gone meanwhile, the client still gets its status.
        let _ = self.late_records.report(self.gateway, &record).await;
        Ok(report)
    }

    pub(super) fn spawn(self, launch: &Launch, step: Option<u64>) -> Process {
        match step {
            Some(step) if self.instance.spec.runtime == Runtime::Container => {
                self.init.spawn_step(launch, step)
            }
            _ => self.init.spawn(launch),
        }
    }

    pub(super) async fn kill_job(self, job: &Entry, signal: Option<u8>) -> Result<(), Error> {
        let with = signal.map(|it| format!(" with signal {it}")).unwrap_or_default();
        self.recorded("kill", Some(format!("job {}{with}", job.id)), true, job.kill(signal)).await
    }

    /// Does `work` between two `command` records. Unless they `may_wait` in a file for a daemon that
    /// is down, it is not done without one.
    pub(super) async fn recorded(
        self,
        command: &str,
        detail: Option<String>,
        may_wait: bool,
        work: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let (mut record, started) =
            (Command { command: command.into(), detail, ..Command::default() }, Instant::now());
        self.record_start(&record, may_wait).await?;
        let outcome = work.await;
        record.exit_status = Some(if outcome.is_ok() { 0 } else { OWN_FAILURE });
        record.duration_ms = started.elapsed().as_millis().try_into().ok();
        let _ = self.late_records.report(self.gateway, &record).await;
        outcome
    }

    /// Records that something starts. If it `may_wait`, a file will do while the daemon is down.
    pub(super) async fn record_start(self, record: &Command, may_wait: bool) -> Result<(), Error> {
        let recorded = match may_wait {
            true => self.late_records.report(self.gateway, record).await,
            false => self.gateway.report(&self.instance.spec.name, record).await,
        };
        recorded.map_err(Error::from)
    }

    /// Names the limit behind a kill. When the command started, there had been `kills` for want of
    /// memory.
    fn explain(self, report: Report, kills: u64, job: Option<u64>) -> Report {
        let ending = self.ending.borrow().filter(|it| *it != Report::Killed(9));
        let is_ordered = job.is_some_and(|id| self.session.jobs.was_killed(id));
        match report {
            Report::Killed(9) if ending.is_some() || is_ordered => ending.unwrap_or(report),
            // An init has no business saying so.
            Report::Outlived | Report::Removed => Report::Killed(9),
            _ if report.is_kill() && self.instance.memory_kills() > kills => Report::Starved,
            _ => report,
        }
    }

    pub(super) async fn cancelled(self) {
        let _ = self.ending.subscribe().wait_for(Option::is_some).await;
    }

    /// Hears what the client wants, unless it leaves first.
    async fn accept(self, stream: UnixStream, user: Option<&str>) -> Option<Request> {
        let (first, _) = Connection::open(stream.into_std().ok()?, MAX_LAUNCH).ok()?;
        // The client's channel must be open before it hears from us.
        let ((client, mut orders), defaults) =
            (first.connection.channel(), self.instance.defaults(self.init));
        first.send(Kind::Ready, &Launch { user: "".into(), ..defaults.clone() }.encode());
        let (_, body) = orders.recv().await.filter(|(kind, _)| *kind == Kind::Launch)?;
        let user = user.map_or(defaults.user, Into::into);
        Some(Request { launch: Launch { user, ..Launch::decode(&body)? }, client, orders })
    }

    /// Runs the command to its end. It is killed if the sandbox ends, or if its client leaves and it
    /// is no `job`.
    async fn run(
        self,
        request: &mut Request,
        step: Option<u64>,
        job: Option<u64>,
        timeout: Option<Duration>,
    ) -> Report {
        if self.instance.is_paused() {
            return request.refuse(&Error::Paused(self.instance.spec.name.clone()).to_string());
        }
        if let Some(Err(complaint)) = job.map(|_| self.session.jobs.check_room()) {
            return request.refuse(&complaint);
        }
        let Process { mut stdin, stdout, stderr, control } = self.spawn(&request.launch, step);
        let limit = deadline(self.instance.spec.timeout.into_iter().chain(timeout).min());
        if let Some(id) = job {
            // A job that cannot start is told to its client like any command.
            let started = tokio::select! {
                started = spawn_blocking(|| (stdin.is_offered(), stdin)) => started.ok(),
                () = self.cancelled() => None,
                () = tokio::time::sleep(START_PATIENCE) => None,
            };
            let Some((has_started, input)) = started else {
                return request.refuse("the sandbox did not start the job");
            };
            if has_started {
                let log = JobLog::default();
                if let Err(error) = log.keep(STDOUT, stdout).and_then(|()| log.keep(STDERR, stderr))
                {
                    return request.refuse(&format!("cannot keep the job's output: {error}"));
                }
                self.session.jobs.add(Entry::new(id, &request.launch, log, control.orders()));
                drop(input);
                request.close_stdio();
                request.client.send(Kind::Report, &Report::Exited(0).encode());
                return control
                    .supervise(self.cancelled(), limit)
                    .await
                    .unwrap_or(Report::Killed(9));
            }
            stdin = input;
        }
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
            tokio::select! { () = forward => {}, () = self.cancelled() => {} }
        };
        control.supervise(cancelled, limit).await.unwrap_or(Report::Killed(9))
    }
}

impl Request {
    /// Answers without running the command. `complaint` goes to the client's stderr.
    fn refuse(&self, complaint: &str) -> Report {
        // A new stream has credit for far more than a line.
        let _ = self.client.sink(STDERR).write_all(format!("outgate: {complaint}\n").as_bytes());
        self.close_stdio();
        Report::Exited(OWN_FAILURE)
    }

    fn close_stdio(&self) {
        drop((self.client.sink(STDOUT), self.client.sink(STDERR), self.client.source(STDIN)));
    }
}

fn exit_of(report: Report, launch: &Launch) -> Exit {
    Exit::of(report, launch.workdir.as_ref()).unwrap_or(Exit::Code(OWN_FAILURE))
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

/// An init answers at once, unless it is hostile or its sandbox has just been paused.
pub(super) const START_PATIENCE: Duration = Duration::from_secs(60);
/// How often we look whether the reader of a silent stream has left.
const SILENCE: Duration = Duration::from_millis(250);
