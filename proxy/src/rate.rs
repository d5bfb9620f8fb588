//! A token bucket.

use std::time::Duration;

use tokio::time::Instant;

/// Stores the time at which the bucket is full again, so the rate may change between calls.
#[derive(Default)]
pub(crate) struct TokenBucket(Option<Instant>);

impl TokenBucket {
    /// Takes a token, and returns false if the bucket, which holds `burst` tokens, is empty.
    pub(crate) fn admit(&mut self, per_second: u32, burst: u32, now: Instant) -> bool {
        let interval = Duration::from_secs(1) / per_second.max(1);
        let start = self.0.map_or(now, |full| full.max(now));
        let admitted = start - now < interval * burst;
        if admitted {
            self.0 = Some(start + interval);
        }
        admitted
    }

    /// Reserves tokens and returns the earliest time to send.
    pub(crate) fn reserve(&mut self, tokens: u64, per_second: u64, now: Instant) -> Instant {
        let cost = Duration::from_nanos(tokens.saturating_mul(1_000_000_000) / per_second.max(1));
        let turn = self.0.map_or(now, |full| full.max(now));
        self.0 = Some(turn + cost);
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_the_rate() {
        let (mut bucket, start) = (TokenBucket::default(), Instant::now());
        let mut admitted = |now| (0..100).filter(|_| bucket.admit(10, 5, now)).count();
        assert_eq!(admitted(start), 5);
        assert_eq!(admitted(start + Duration::from_millis(200)), 2);
        assert_eq!(admitted(start + Duration::from_secs(60)), 5, "idle time is not saved up");
    }

    #[test]
    fn reservations_add_up() {
        let (mut bucket, start) = (TokenBucket::default(), Instant::now());
        assert_eq!(bucket.reserve(500, 1000, start), start);
        assert_eq!(bucket.reserve(1500, 1000, start), start + Duration::from_millis(500));
        assert_eq!(bucket.reserve(1, 1000, start), start + Duration::from_secs(2));
    }
}
