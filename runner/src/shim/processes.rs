//! Jobs that clients attach to. One has stdin or a terminal, is known by its pid or a tag, and is told
//! of its denials on its stderr.

use std::io::Write;
use std::pin::pin;
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use outgate_api::channel::{Receiver, Sender};
use outgate_api::control::Command;
use outgate_guest::protocol::{Launch, Order, Report, STDERR, STDOUT, Stdio};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::command::{Commands, START_PATIENCE};
use super::job_log::{Attached, JobLog};
use super::jobs::Entry;
use super::requests::{ProcessSpec, Reply, Request, Selector, Steering};
use crate::error::Error;
use crate::exit::{Exit, OWN_FAILURE};
use crate::process::{Process, deadline};

impl Commands<'_> {
    /// Runs a job to its end. Its client is attached from the start, and may leave.
    pub(super) async fn start_process(
        self,
        spec: ProcessSpec,
        replies: &mut Sender<Reply>,
        presence: &mut Receiver<Request>,
    ) -> Result<Reply, Error> {
        let (step, log) = (self.session.next_step(), JobLog::default());
        let (attached, (started, start)) = (log.attach(), oneshot::channel());
        let run = async {
            let outcome = self.run_process(spec, step, &log, started).await;
            self.session.jobs.end(step, *outcome.as_ref().unwrap_or(&Exit::Code(OWN_FAILURE)));
            outcome
        };
        let follow = async {
            let job = start.await.ok().and_then(|()| self.session.jobs.get(step).ok())?;
            Some(self.follow_process(&job, attached, replies, presence).await)
        };
        match tokio::join!(run, follow) {
            (_, Some(last)) => Ok(last),
            (outcome, None) => {
                outcome.and(Err(Error::Reported("the command did not start".into())))
            }
        }
    }

    /// Does something to a job, and gives the last reply.
    pub(super) async fn steer(
        self,
        (selector, steering): (Selector, Steering),
        replies: &mut Sender<Reply>,
        presence: &mut Receiver<Request>,
    ) -> Result<Reply, Error> {
        let is_there = |job: &Rc<Entry>| job.is_running() || matches!(steering, Steering::Attach);
        let Some(job) = self.session.jobs.select(&selector).filter(is_there) else {
            return Ok(Reply::NoProcess);
        };
        match steering {
            Steering::Attach => {
                return Ok(self.follow_process(&job, job.log.attach(), replies, presence).await);
            }
            Steering::Write(text) => {
                let bytes = BASE64_STANDARD
                    .decode(text)
                    .map_err(|_| Error::Invalid("the input is not Base64".into()))?;
                let mut stdin = tokio::select! {
                    stdin = job.stdin.lock() => stdin,
                    _ = presence.recv() => return Ok(Reply::Done),
                };
                let closed = || Error::Invalid("the command's stdin is not open".into());
                let mut sink = stdin.take().ok_or_else(closed)?;
                let write = spawn_blocking(move || sink.write_all(&bytes).map(|()| sink));
                *stdin = Some(write.await.ok().and_then(Result::ok).ok_or_else(closed)?);
            }
            Steering::CloseStdin
                if job.process.as_ref().is_some_and(|it| it.1.terminal.is_some()) =>
            {
                return Err(Error::Invalid("a terminal's input ends with Ctrl-D".into()));
            }
            Steering::CloseStdin => tokio::select! {
                mut stdin = job.stdin.lock() => *stdin = None,
                _ = presence.recv() => {}
            },
            Steering::Resize(size) => (job.order)(Order::Resize(size)),
            Steering::Signal(signal) => self.kill_job(&job, signal).await?,
        }
        Ok(Reply::Done)
    }

    async fn run_process(
        self,
        spec: ProcessSpec,
        step: u64,
        log: &JobLog,
        started: oneshot::Sender<()>,
    ) -> Result<Exit, Error> {
        if Rc::strong_count(&self.session.processes) > MAX_PROCESSES {
            let why = format!("{MAX_PROCESSES} commands are running, which is the most");
            return Err(Error::Invalid(why));
        }
        let _counted = Rc::clone(&self.session.processes);
        self.prepare_command().await;
        let launch = spec.launch(self.instance.defaults(self.init))?;
        let command = spec.command.first().cloned().unwrap_or_default();
        let detail = spec.user.as_ref().map(|user| format!("as {user}"));
        let record = Command { command, step: Some(step), detail, ..Command::default() };
        let (stream, end) = if spec.terminal.is_some() { (STDOUT, "\r\n") } else { (STDERR, "\n") };
        let (limit, as_another_user) = (deadline(spec.timeout), spec.user.is_some());
        let mut complaint = None;

        let run = async {
            let Process { stdin, stdout, mut stderr, mut control } =
                self.spawn(&launch, Some(step));
            let first = tokio::select! {
                first = timeout(START_PATIENCE, control.next()) => first.unwrap_or(Err(None)),
                () = self.cancelled() => Err(None),
            };
            let pid = match first {
                Ok(pid) => pid,
                Err(report) => {
                    complaint = stderr.next(std::time::Duration::ZERO).filter(|it| !it.is_empty());
                    return report.unwrap_or(Report::Killed(9));
                }
            };
            if let Err(error) = log.keep(STDOUT, stdout).and_then(|()| log.keep(STDERR, stderr)) {
                return Report::NoStdio(
                    error.raw_os_error().and_then(|it| it.try_into().ok()).unwrap_or(0),
                );
            }
            let mut entry = Entry::new(step, &launch, log.clone(), control.orders());
            entry.stdin = Some(stdin).filter(|_| spec.stdin || spec.terminal.is_some()).into();
            entry.process = Some((pid, spec.shortened()));
            self.session.jobs.add(entry);
            let _ = started.send(());
            let limit = limit.into_iter().chain(deadline(self.instance.spec.timeout)).min();
            control.supervise(self.cancelled(), limit).await.unwrap_or(Report::Killed(9))
        };
        let run = self.between_records(record, false, as_another_user, &launch, run);
        let records = self.session.records.subscribe(self.gateway, &self.instance.spec.name).await;
        let say = |line| log.say(stream, format!("outgate: {line}{end}"));
        let report = records.during((step, None), say, run).await?;
        match (complaint, report) {
            (Some(text), _) => Err(Error::Invalid(String::from_utf8_lossy(&text).trim().into())),
            (None, Report::NoUser) => {
                Err(Error::Invalid(format!("the sandbox has no user {:?}", launch.user)))
            }
            (None, report) => Exit::of(report, launch.workdir.as_ref()),
        }
    }

    /// Sends the pid and the output, and gives the last reply.
    async fn follow_process(
        self,
        job: &Entry,
        attached: Attached,
        replies: &mut Sender<Reply>,
        presence: &mut Receiver<Request>,
    ) -> Reply {
        let follow = pin!(async {
            let (pid, spec) = job.process.as_ref()?;
            replies
                .send(&Reply::Started { pid: *pid, terminal: spec.terminal.is_some() }, &[])
                .await
                .ok()?;
            attached.follow(replies).await.ok()
        });
        let exit = tokio::select! {
            exit = follow => exit,
            _ = presence.recv() => None,
            () = self.cancelled() => return Reply::Ended(Exit::Removed),
        };
        let Some(exit) = exit else { return Reply::Done };
        // Otherwise it is kept for a client that comes back.
        self.session.jobs.forget(job.id);
        Reply::Ended(exit)
    }
}

impl ProcessSpec {
    fn launch(&self, mut launch: Launch) -> Result<Launch, Error> {
        let texts = self.command.iter().chain(self.env.iter().flat_map(|(name, it)| [name, it]));
        if self.command.is_empty() || texts.chain(&self.workdir).any(|it| it.contains('\0')) {
            return Err(Error::Invalid("the command is empty, or has a NUL character".into()));
        }
        if self.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG_BYTES) {
            return Err(Error::Invalid(format!("the tag is longer than {MAX_TAG_BYTES} bytes")));
        }
        launch.command = self.command.iter().map(Into::into).collect();
        if let Some(size) = self.terminal {
            launch.stdio = Stdio::Terminal { size, modes: Vec::new() };
            launch.env.insert(0, ("TERM".into(), crate::spec::TERM.into()));
        }
        launch.env.extend(self.env.iter().map(|(name, value)| (name.into(), value.into())));
        if let Some(user) = &self.user {
            (launch.user, launch.workdir) = (user.into(), "".into());
        }
        launch.workdir = self.workdir.as_ref().map_or(launch.workdir, Into::into);
        Ok(launch)
    }

    /// What is kept of it for the list.
    fn shortened(self) -> Self {
        let mut room = MAX_KEPT_BYTES;
        let mut keep = |text: String| {
            // An empty word takes room too.
            room = room.checked_sub(8)?;
            let kept = &text[..text.floor_char_boundary(room)];
            room -= kept.len();
            Some(kept.to_owned())
        };
        Self {
            workdir: self.workdir.and_then(&mut keep),
            user: self.user.and_then(&mut keep),
            command: self.command.into_iter().map_while(&mut keep).collect(),
            env: self.env.into_iter().map_while(|(name, it)| keep(name).zip(keep(it))).collect(),
            ..self
        }
    }
}

/// It leaves a client calls for files and ports.
const MAX_PROCESSES: usize = 128;
const MAX_TAG_BYTES: usize = 100;
/// The list of all fits one message, even if JSON escapes every byte.
const MAX_KEPT_BYTES: usize = 16 << 10;
