//! When a child that has died is started again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// The first restart is immediate. The pause before further ones doubles while children die young.
pub(crate) struct Restarts {
    longest: Duration,
    next: Duration,
    started: Instant,
}

impl Restarts {
    /// A child that lives longer than the `longest` pause has not died young.
    pub(crate) fn new(longest: Duration) -> Self {
        Self { longest, next: Duration::ZERO, started: Instant::now() }
    }

    /// Call it between one child's end and the next one's start.
    pub(crate) async fn pause(&mut self) {
        let pause = if self.started.elapsed() > self.longest { Duration::ZERO } else { self.next };
        self.next = (2 * pause).clamp(SHORTEST, self.longest);
        sleep(pause).await;
        self.started = Instant::now();
    }
}

const SHORTEST: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_while_children_die_young_and_end_when_one_lives() {
        let (mut restarts, mut pauses) = (Restarts::new(Duration::from_millis(300)), Vec::new());
        for lifetime in [0, 0, 0, 0, 0, 301] {
            sleep(Duration::from_millis(lifetime)).await;
            let before = Instant::now();
            restarts.pause().await;
            pauses.push(before.elapsed().as_millis());
        }
        assert_eq!(pauses, [0, 100, 200, 300, 300, 0]);
    }
}
