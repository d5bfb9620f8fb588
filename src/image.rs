//! `outgate image`, and the fetching that `--image` shares with it.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
use outgate_common::duration::parse_duration;
use outgate_common::text;
use outgate_daemon::Config;
use outgate_daemon::Options;
use outgate_runner::image::{self, Error, Image, Progress, Pull, Reference, Summary, UserCache};
use outgate_runner::{Registry, Snapshots};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Fetch an image into the cache, or bring a cached tag up to date
    Pull {
        /// [HOST/]NAME[:TAG][@DIGEST], oci:PATH[:TAG] or docker-archive:PATH[:NAME]
        #[arg(value_name = "REF")]
        image: Reference,
        #[command(flatten)]
        how: PullArgs,
    },
    /// List the cached images
    #[command(alias = "ls")]
    List,
    /// Remove the cached images that no sandbox or snapshot uses
    Prune {
        /// Only those that were not pulled or started for this long, such as 30d
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        unused_for: Option<Duration>,
    },
}

/// How to fetch an image.
#[derive(clap::Args, Default)]
pub(crate) struct PullArgs {
    /// Trust the authorities in this PEM file too, for the registry
    #[arg(long, value_name = "FILE", requires = "image")]
    registry_ca: Vec<PathBuf>,
    /// Speak HTTP to the registry; the network can then read the login and swap a tag's image
    #[arg(long, requires = "image")]
    plain_http: bool,
    /// The most that the image may unpack to [default: 32GiB]
    #[arg(long, value_name = "SIZE", value_parser = outgate_policy::parse_size, requires = "image")]
    image_max_size: Option<u64>,
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let cache = Cache::open(&options.gateway)?;
    let (json, text) = match args.command {
        Command::Pull { image, how } => {
            let image = how.pull(&cache, &image, true, &options.gateway)?;
            let summary = cache.list()?.into_iter().find(|it| it.id == image.id());
            let summary = summary.context("the image has vanished from the cache")?;
            (serde_json::to_string(&summary)?, table(&[summary]))
        }
        Command::List => {
            let images = cache.list()?;
            (serde_json::to_string(&images)?, table(&images))
        }
        Command::Prune { unused_for } => {
            let snapshots = match cache {
                Cache::Roots(_) => Snapshots::new(&options.gateway.state_dir).list()?,
                Cache::Users(_) => Vec::new(),
            };
            let is_needed = |it: &Summary| {
                snapshots.iter().any(|snapshot| snapshot.manifest.image.as_ref() == Some(&it.id))
            };
            let removed =
                cache.prune(|it| !is_needed(it) && idle(it) >= unused_for.unwrap_or_default())?;
            let freed = text::size(removed.iter().map(|it| it.size).sum());
            let text = format!("removed {}, {freed}; kept {}", removed.len(), cache.list()?.len());
            (serde_json::to_string(&removed)?, text)
        }
    };
    match writeln!(io::stdout(), "{}", if args.json { json } else { text }) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

impl PullArgs {
    /// The image for a sandbox: the cached one, if there is one.
    pub(crate) fn obtain(self, image: &Reference, gateway: &Config) -> anyhow::Result<Image> {
        self.pull(&Cache::open(gateway)?, image, false, gateway)
    }

    fn pull(
        self,
        cache: &Cache,
        image: &Reference,
        refresh: bool,
        gateway: &Config,
    ) -> anyhow::Result<Image> {
        let mut how = Pull::default();
        how.refresh = refresh;
        how.proxy = match cache {
            Cache::Roots(_) => gateway.current_upstream_proxy()?,
            // The file of the proxy's credentials is the operator's.
            Cache::Users(_) => gateway.upstream_proxy.clone(),
        };
        how.on_retry = announce_retry;
        how.plain_http = self.plain_http;
        how.authorities = self.registry_ca;
        how.max_size = self.image_max_size.unwrap_or(how.max_size);
        let mut bar = Bar { is_wanted: io::stderr().is_terminal(), drawn: None };
        let report = &mut |progress| bar.draw(progress);
        let pulled = match cache {
            Cache::Roots(cache) => cache.pull(image, &how, report),
            Cache::Users(cache) => cache.pull(image, &how, report),
        };
        pulled.with_context(|| format!("cannot get the image {image}"))
    }
}

/// The cache of whoever runs this command.
enum Cache {
    Roots(image::Cache),
    Users(UserCache),
}

impl Cache {
    fn open(gateway: &Config) -> Result<Self, Error> {
        match Registry::is_privileged() {
            true => image::Cache::open(&gateway.state_dir).map(Self::Roots),
            false => {
                Ok(Self::Users(outgate_runner::user_cache(Registry::new(&gateway.runtime_dir))))
            }
        }
    }

    fn list(&self) -> Result<Vec<Summary>, Error> {
        match self {
            Self::Roots(cache) => cache.list(),
            Self::Users(cache) => cache.list(),
        }
    }

    fn prune(&self, unwanted: impl Fn(&Summary) -> bool) -> Result<Vec<Summary>, Error> {
        match self {
            Self::Roots(cache) => cache.prune(unwanted),
            Self::Users(cache) => cache.prune(unwanted),
        }
    }
}

fn announce_retry(cause: &Error, pause: Duration) {
    let wipe = if io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
    let seconds = pause.as_secs_f64();
    let _ = writeln!(io::stderr(), "{wipe}outgate: {cause}; trying again in {seconds:.1} s");
}

/// One line on stderr that is redrawn in place, and wiped at the end.
struct Bar {
    is_wanted: bool,
    drawn: Option<Instant>,
}

impl Bar {
    fn draw(&mut self, Progress { fetched, unpacked, total }: Progress) {
        if !self.is_wanted || self.drawn.is_some_and(|last| last.elapsed() < REDRAW) {
            return;
        }
        self.drawn = Some(Instant::now());
        let mark = |cell| match total / BAR_WIDTH * cell {
            start if start < unpacked => '#',
            start if start < fetched => '=',
            _ => ' ',
        };
        let cells: String = (0..BAR_WIDTH).map(mark).collect();
        let (fetched, total) = (text::size(fetched), text::size(total));
        let _ = write!(io::stderr(), "\routgate: pulling [{cells}] {fetched} of {total}\x1b[K");
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.drawn.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

fn table(images: &[Summary]) -> String {
    let line = |id: &str, size: &str, used: &str, names: &str| {
        format!("{id:12.12}  {size:9}  {used:18}  {names}")
    };
    let rows = images.iter().map(|image| {
        let ago = text::duration(idle(image).as_secs() * 1000);
        let used = match (image.in_use, idle(image).as_secs()) {
            (true, _) | (_, 0) => "now".to_owned(),
            _ => format!("{ago} ago"),
        };
        let names = if image.names.is_empty() { "-".into() } else { image.names.join(", ") };
        let id = image.id.trim_start_matches("sha256:");
        line(id, &text::size(image.size), &used, &text::escaped(&names))
    });
    [line("ID", "SIZE", "USED", "NAMES")].into_iter().chain(rows).collect::<Vec<_>>().join("\n")
}

fn idle(image: &Summary) -> Duration {
    Timestamp::now().duration_since(image.last_used).try_into().unwrap_or_default()
}

/// With the words around it, the line fits 80 columns.
const BAR_WIDTH: u64 = 30;
/// Smooth to the eye, and no load on a slow terminal.
const REDRAW: Duration = Duration::from_millis(100);
