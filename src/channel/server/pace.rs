//! The rates of handshakes and quotes. Nobody is known before the handshake, so these delay and never lock out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// 50 handshakes a second for all slowed sources together.
pub const HANDSHAKE_GAP: Duration = Duration::from_millis(20);
/// No handshake waits longer for its turn, since the owner or a member may share a slowed source.
/// It keeps its place meanwhile, so the number of places still bounds the rate.
pub const MAX_HANDSHAKE_DELAY: Duration = Duration::from_secs(2);
/// Leaves the TPM idle between two quotes of one lane, so the owner waits for one of each at most.
pub const QUOTE_GAP: Duration = Duration::from_millis(200);

/// Lets callers through one at a time, with a gap between them.
pub struct Lane {
    gap: Duration,
    /// When the last turn ended.
    queue: Arc<Mutex<Option<Instant>>>,
}

pub struct Turn(OwnedMutexGuard<Option<Instant>>);

impl Lane {
    pub fn new(gap: Duration) -> Self {
        Self { gap, queue: Arc::default() }
    }

    pub async fn turn(&self) -> Turn {
        let last = self.queue.clone().lock_owned().await;
        if let Some(left) = (*last).and_then(|ended| self.gap.checked_sub(ended.elapsed())) {
            tokio::time::sleep(left).await;
        }
        Turn(last)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.0 = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_idle_lane_lets_one_through_at_once_and_keeps_the_gap_after_it() {
        use futures::FutureExt;

        let lane = Lane::new(Duration::from_secs(3600));
        assert!(lane.turn().now_or_never().is_some());
        assert!(lane.turn().now_or_never().is_none());
    }
}
