//! The daemon's exporters: a confined child for each, kept running apart from everything that
//! traffic waits on.

mod folders;
mod metrics;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::exporter::{Progress, Spec};
use outgate_common::file;
use prometheus::Registry;
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::error;

pub(crate) use self::folders::place_leases;
use self::metrics::Series;
use crate::children::{Process, Restarts, Role};
use crate::config::Config;
use crate::error::{Error, Step};

/// Dropping it stops them.
pub(crate) struct Exporters {
    registry: Registry,
    running: Mutex<Vec<Running>>,
    /// Whether any may run. It is held while exporters are started or stopped.
    is_on: tokio::sync::Mutex<bool>,
}

struct Running {
    spec: Spec,
    /// Of its token and its certificates, which it reads only as it starts.
    files: Digest,
    series: Arc<Series>,
    stopping: watch::Sender<bool>,
}

type Digest = sha2::digest::Output<Sha256>;

impl Exporters {
    pub(crate) fn new(registry: Registry) -> Self {
        Self { registry, running: Mutex::default(), is_on: Default::default() }
    }

    /// Gives the exporters of `config` their folders and their way into the journal.
    pub(crate) fn prepare(config: &Config) -> Result<(), Error> {
        config.exporters.iter().try_for_each(|spec| {
            folders::admit(&config.state_dir.join("audit"), &spec.name, config.exporter_uid)
                .step(format!("open the journal to the exporter {}", spec.name))
        })
    }

    /// Until this is called, none runs.
    pub(crate) async fn start(&self, config: &Arc<Config>) -> Result<(), Error> {
        *self.is_on.lock().await = true;
        self.apply(config).await.map(drop)
    }

    /// Runs the exporters of `config`, which is [prepared](Self::prepare), and no others. One that is
    /// unchanged runs on. Returns whether any started or stopped.
    pub(crate) async fn apply(&self, config: &Arc<Config>) -> Result<bool, Error> {
        let is_on = self.is_on.lock().await;
        let wanted = config.exporters.iter().filter(|_| *is_on);
        let mut wanted = Vec::from_iter(wanted.map(|spec| (spec, digest_files(spec))));
        let is_outdated = |old: &mut Running| !wanted.contains(&(&old.spec, old.files));
        let outdated = Vec::from_iter(self.running().extract_if(.., is_outdated));
        wanted.retain(|(spec, _)| self.running().iter().all(|it| it.spec != **spec));
        let has_changed = !outdated.is_empty() || !wanted.is_empty();
        // Each holds its cursor until it has gone.
        self.finish(outdated).await;
        for (spec, files) in wanted {
            let series = Series::new(&self.registry, &spec.name).map_err(io::Error::other);
            let (series, stopping) =
                (Arc::new(series.step("register metrics")?), watch::Sender::new(false));
            let task = ExporterTask {
                spec: spec.clone(),
                journal: config.state_dir.join("audit"),
                config: Arc::clone(config),
                series: Arc::clone(&series),
            };
            tokio::spawn(task.keep_running(stopping.subscribe()));
            self.running().push(Running { spec: spec.clone(), files, series, stopping });
        }
        Ok(has_changed)
    }

    pub(crate) fn refresh_metrics(&self) {
        self.running().iter().for_each(|running| running.series.refresh(Timestamp::now()));
    }

    /// Gives them a moment to deliver the last records. The rest waits for the next daemon.
    pub(crate) async fn stop(&self) {
        *self.is_on.lock().await = false;
        let all = std::mem::take(&mut *self.running());
        self.finish(all).await;
    }

    async fn finish(&self, exporters: Vec<Running>) {
        for exporter in &exporters {
            exporter.stopping.send_replace(true);
        }
        for Running { series, stopping, .. } in exporters {
            stopping.closed().await;
            series.unregister(&self.registry);
        }
    }

    fn running(&self) -> MutexGuard<'_, Vec<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn digest_files(spec: &Spec) -> Digest {
    let paths = [&spec.token_file, &spec.ca, &spec.cert, &spec.key].into_iter().flatten();
    let read = |path: &PathBuf| file::read_all(file::open_regular(path)?, MAX_FILE_BYTES);
    paths.filter_map(|path| read(path).ok()).fold(Sha256::new(), Sha256::chain_update).finalize()
}

struct ExporterTask {
    spec: Spec,
    journal: PathBuf,
    config: Arc<Config>,
    series: Arc<Series>,
}

impl ExporterTask {
    async fn keep_running(self, mut stopping: watch::Receiver<bool>) {
        let mut restarts = Restarts::new(LONGEST_PAUSE);
        loop {
            if let Err(error) = self.run_once(&mut stopping).await {
                error!(exporter = self.spec.name, %error, "cannot run an exporter");
            }
            tokio::select! {
                biased;
                () = told(&mut stopping) => return,
                () = restarts.pause() => self.series.count_death(Timestamp::now()),
            }
        }
    }

    async fn run_once(&self, stopping: &mut watch::Receiver<bool>) -> io::Result<()> {
        let role = Role::Exporter(&self.spec.name);
        let (mut process, socket) = Process::spawn(role, &self.journal, &self.config)?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let (reports, mut orders) = UnixStream::from_std(socket.into())?.into_split();
        orders.write_all(format!("{}\n", serde_json::to_string(&self.spec)?).as_bytes()).await?;
        let deadline = async {
            told(stopping).await;
            drop(orders);
            sleep(FINISH_DEADLINE).await;
        };
        tokio::select! {
            // Waiting lets it say why it ends.
            () = self.listen(reports) => drop(timeout(FINISH_DEADLINE, process.exited()).await),
            () = deadline => {}
        }
        process.kill().await;
        Ok(())
    }

    /// Returns when the child has gone, or talks nonsense.
    async fn listen(&self, reports: OwnedReadHalf) {
        let (mut reports, mut line) = (BufReader::new(reports), String::new());
        let mut before = Progress::default();
        while (&mut reports).take(MAX_REPORT_BYTES).read_line(&mut line).await.is_ok()
            && let Ok(now) = serde_json::from_str(&line)
        {
            self.series.update(&before, &now);
            before = now;
            line.clear();
        }
    }
}

async fn told(stopping: &mut watch::Receiver<bool>) {
    // A sender that is gone means the same.
    let _ = stopping.wait_for(|&stopping| stopping).await;
}

/// Between one process and the next.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A receiver that is down must not hold up a restart, during which sandboxes are closed.
const FINISH_DEADLINE: Duration = Duration::from_secs(2);

/// Many times a system's whole bundle of certificates.
const MAX_FILE_BYTES: usize = 4 << 20;

/// A report is six numbers.
const MAX_REPORT_BYTES: u64 = 1024;
