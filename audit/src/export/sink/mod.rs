//! Where records go, and what each receiver's answer means. `docs/export.md` is the manual.

mod address;
mod bulk;
mod credential;
mod destination;
mod endpoint;
mod error;
mod hec;
mod http;
mod otlp;
mod split;
mod stdout;
mod syslog;
mod tls;

use std::time::Duration;

use self::address::SinkKind;
pub(crate) use self::destination::SinkConfig;
pub use self::error::Error;
use self::http::HttpClient;
use self::split::Splitting;
use crate::format::RenderedEvent;

/// One destination, ready to take batches.
pub(crate) trait Sink: Send {
    /// Sends a batch, and gives one fate for each event, in order.
    fn deliver(&mut self, batch: &[RenderedEvent]) -> Result<Vec<Delivery>, Outage>;

    fn limits(&self) -> BatchLimits {
        BATCH
    }
}

/// What became of one event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Delivered,
    Retry,
    /// Sending it again would not help. The reason is safe to print.
    Refused(String),
}

/// Nothing of the batch is known to be stored.
#[derive(Debug)]
pub(crate) struct Outage {
    /// Printable ASCII, without the token.
    pub(crate) cause: String,
    pub(crate) retry_after: Option<Duration>,
    /// Waiting is unlikely to help: somebody must fix a token, a URL or the receiver.
    pub(crate) is_permanent: bool,
}

impl Outage {
    pub(super) fn transient(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), retry_after: None, is_permanent: false }
    }

    fn permanent(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), retry_after: None, is_permanent: true }
    }
}

/// The most that one batch should hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchLimits {
    pub(crate) events: usize,
    /// Of the events' text.
    pub(crate) bytes: usize,
}

/// Checks the credentials and reads the system's authorities. It does not connect.
pub(crate) fn open(destination: &SinkConfig) -> Result<Box<dyn Sink>, Error> {
    let (address, format) = (&destination.address, destination.format);
    let client = || HttpClient::new(destination);
    Ok(match address.kind {
        SinkKind::Splunk => {
            Splitting::boxed(hec::Hec::new(client()?, address, format, destination.ack))
        }
        SinkKind::Elastic => Splitting::boxed(bulk::Bulk::new(client()?, address, format)),
        SinkKind::Otlp => Splitting::boxed(otlp::Otlp::new(client()?, address)),
        SinkKind::Endpoint => {
            Splitting::boxed(endpoint::HttpEndpoint::new(client()?, address, format))
        }
        SinkKind::SyslogStream | SinkKind::SyslogUdp => Box::new(syslog::Syslog::new(destination)?),
        SinkKind::Stdout => Box::new(stdout::Stdout),
    })
}

/// Well below the smallest cap that we know of, Splunk Cloud's 5 MB.
const BATCH: BatchLimits = BatchLimits { events: 1000, bytes: 1_000_000 };
/// For a name to resolve, and for a connection to open.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For a batch to be sent and answered. Elasticsearch waits a minute for a shard before it says so.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(75);
