//! What one sandbox may consume, and sizes as people write them.

use serde::{Deserialize, Serialize};

/// A policy's `limits`. `None` leaves the choice to whoever enforces the limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Connections open at once.
    pub connections: Option<u32>,
    /// New connections a second; never zero.
    pub connections_per_second: Option<u32>,
    /// Bytes sent, over the sandbox's life.
    pub upload: Option<u64>,
    /// Bytes received, over the sandbox's life.
    pub download: Option<u64>,
    /// Bytes a second; never zero.
    pub bandwidth: Option<u64>,
    /// Distinct names reached through wildcards.
    pub wildcard_names: Option<u32>,
}

impl Limits {
    /// Far above what a build or a browser opens, and well within the worker's descriptors.
    pub const DEFAULT_CONNECTIONS: u32 = 4096;
    /// New connections a second. It bounds a sandbox's half-open handshakes and its share of the
    /// accept queue, and no ordinary client reaches it.
    pub const DEFAULT_RATE: u32 = 20_000;
    /// Each name can carry some 200 bytes to whoever serves the wildcard's DNS.
    pub const DEFAULT_NAMES: u32 = 10_000;

    /// What applies where no policy sets a limit.
    pub(crate) const DEFAULTS: Self = Self {
        connections: Some(Self::DEFAULT_CONNECTIONS),
        connections_per_second: Some(Self::DEFAULT_RATE),
        upload: None,
        download: None,
        bandwidth: None,
        wildcard_names: Some(Self::DEFAULT_NAMES),
    };

    /// Each limit with its key, in the order that a policy's hash has them.
    pub(crate) fn by_key(self) -> [(&'static str, Option<u64>); 6] {
        [
            ("connections", self.connections.map(u64::from)),
            ("connections_per_second", self.connections_per_second.map(u64::from)),
            ("upload", self.upload),
            ("download", self.download),
            ("bandwidth", self.bandwidth),
            ("wildcard_names", self.wildcard_names.map(u64::from)),
        ]
    }

    /// The lower of each limit.
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        fn lower<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self {
            connections: lower(self.connections, other.connections),
            connections_per_second: lower(
                self.connections_per_second,
                other.connections_per_second,
            ),
            upload: lower(self.upload, other.upload),
            download: lower(self.download, other.download),
            bandwidth: lower(self.bandwidth, other.bandwidth),
            wildcard_names: lower(self.wildcard_names, other.wildcard_names),
        }
    }
}

/// Why some text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidSize {
    /// It is not a number followed by a unit.
    #[error("a size is a number and a unit, such as 100 MB or 1.5GiB")]
    Malformed,
    /// The unit is, or may be, one of bits.
    #[error("sizes are in bytes, not bits: write the unit as kB, MB or GB")]
    Bits,
    /// It does not fit in 64 bits.
    #[error("the size is too large")]
    TooLarge,
}

/// Reads a number of bytes: `MB` is decimal; `MiB`, and a bare `M` as in Docker, are binary.
pub fn parse_size(text: &str) -> Result<u64, InvalidSize> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = unit_bytes(unit)?;
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    // `1.000` bytes is somebody's thousand.
    let split_byte = scale == 1 && number.contains('.');
    if whole.is_empty() || split_byte || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(InvalidSize::Malformed);
    }
    let bytes = || {
        let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from(digits.parse::<u128>().ok()?.checked_mul(scale)? / divisor).ok()
    };
    bytes().ok_or(InvalidSize::TooLarge)
}

fn unit_bytes(unit: &str) -> Result<u128, InvalidSize> {
    let lower = unit.to_ascii_lowercase();
    if matches!(unit, "Kb" | "Mb" | "Gb" | "Tb") || lower.contains("bit") || lower.contains("bps") {
        return Err(InvalidSize::Bits);
    }
    if matches!(lower.as_str(), "" | "b" | "bytes") {
        return Ok(1);
    }
    let mut prefixes = ['k', 'm', 'g', 't'].into_iter().zip(1..);
    match prefixes.find_map(|(prefix, power)| Some((lower.strip_prefix(prefix)?, power))) {
        Some(("b", power)) => Ok(1000_u128.pow(power)),
        Some(("" | "i" | "ib", power)) => Ok(1024_u128.pow(power)),
        _ => Err(InvalidSize::Malformed),
    }
}
