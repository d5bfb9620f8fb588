//! How long to wait before the next attempt.

use std::time::Duration;

use hyper::HeaderMap;
use hyper::header::RETRY_AFTER;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

/// The pause after so many failures in a row. It is spread at random, so that a fleet does not
/// return to a recovering receiver all at once.
pub fn pause(failures: u32, retry_after: Option<Duration>) -> Duration {
    let longest = FIRST.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST);
    let chance = outgate_common::random::bytes::<1>();
    let least = retry_after.unwrap_or_default().min(LONGEST_ASKED).max(longest / 2);
    least + longest / 2 * chance[0].into() / 255
}

/// The wait that `Retry-After` asks for, as a number of seconds or as a date.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?;
    value.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(value).ok()?;
        date.duration_since(now).try_into().ok()
    })
}

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(30);

/// A mistaken `Retry-After` must not let the journal fill.
const LONGEST_ASKED: Duration = Duration::from_secs(900);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_limit_vary_and_respect_the_receiver() {
        assert!(pause(0, None) <= FIRST);
        let late: Vec<_> = (20..120).map(|failures| pause(failures, None)).collect();
        assert!(late.iter().all(|pause| (LONGEST / 2..=LONGEST).contains(pause)));
        assert!(late.iter().any(|pause| *pause != late[0]));
        assert!(pause(0, Some(2 * LONGEST)) >= 2 * LONGEST);
        assert!(pause(0, Some(Duration::MAX)) <= LONGEST_ASKED + FIRST);
    }
}
