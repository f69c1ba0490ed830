//! The pauses between tries. They double, and are jittered so that nodes which fail together do not retry together.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    /// The pauses grow from at most `first` to at most `last`. Each is at least half of its bound.
    pub fn new(first: Duration, last: Duration) -> Self {
        // backon's jitter adds up to as much again.
        let builder = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(last / 2);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, pauses: builder.build() }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    /// Begins again with the shortest pause.
    pub fn reset(&mut self) {
        self.pauses = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn backoff() -> Backoff {
        Backoff::new(Duration::from_secs(2), Duration::from_secs(10))
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_the_last_and_begin_again() {
        let mut backoff = backoff();
        for _ in 0..2 {
            for bound in [2, 4, 8, 10, 10, 10].map(Duration::from_secs) {
                let start = Instant::now();
                backoff.wait().await;
                assert!((bound / 2..=bound).contains(&start.elapsed()), "{:?} for {bound:?}", start.elapsed());
            }
            backoff.reset();
        }
    }

    #[test]
    fn two_that_fail_together_do_not_retry_together() {
        let pauses = |mut backoff: Backoff| [(); 8].map(|()| backoff.next_pause());
        assert_ne!(pauses(backoff()), pauses(backoff()));
    }
}
