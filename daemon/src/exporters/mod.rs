//! The daemon's exporters: a confined child for each, kept running apart from everything that
//! traffic waits on.

mod folders;
mod metrics;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::exporter::{Progress, Spec};
use prometheus::Registry;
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
#[derive(Default)]
pub(crate) struct Exporters {
    series: Vec<Arc<Series>>,
    stopping: watch::Sender<bool>,
}

impl Exporters {
    pub(crate) fn start(config: &Arc<Config>, registry: &Registry) -> Result<Self, Error> {
        let mut exporters = Self::default();
        let journal = config.state_dir.join("audit");
        for spec in &config.exporters {
            folders::admit(&journal, &spec.name, config.exporter_uid)
                .step(format!("open the journal to the exporter {}", spec.name))?;
            let series = Series::new(registry, &spec.name).map_err(io::Error::other);
            let series = Arc::new(series.step("register metrics")?);
            exporters.series.push(Arc::clone(&series));
            let task = ExporterTask {
                spec: spec.clone(),
                journal: journal.clone(),
                config: Arc::clone(config),
                series,
            };
            tokio::spawn(task.keep_running(exporters.stopping.subscribe()));
        }
        Ok(exporters)
    }

    pub(crate) fn refresh_metrics(&self) {
        self.series.iter().for_each(|series| series.refresh(Timestamp::now()));
    }

    /// Gives them a moment to deliver the last records. The rest waits for the next daemon.
    pub(crate) async fn stop(&self) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }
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

/// A report is six numbers.
const MAX_REPORT_BYTES: u64 = 1024;
