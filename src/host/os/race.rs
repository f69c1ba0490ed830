//! Asks several endpoints for one answer, without waiting long for any that is down.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::timeout;

/// Starts each attempt once the one before it has failed or has had its `head_start`.
///
/// Returns the first success, or else every failure in the order of the attempts.
pub async fn first_success<T, E, F>(attempts: Vec<F>, head_start: Duration) -> Result<T, Vec<E>>
where
    F: Future<Output = Result<T, E>>,
{
    let mut waiting = attempts.into_iter().enumerate();
    let mut running = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        if let Some((rank, attempt)) = waiting.next() {
            running.push(async move { (rank, attempt.await) });
        }
        let ended =
            if waiting.len() > 0 { timeout(head_start, running.next()).await } else { Ok(running.next().await) };
        match ended {
            Ok(Some((_, Ok(answer)))) => return Ok(answer),
            Ok(Some((rank, Err(failure)))) => failures.push((rank, failure)),
            Ok(None) => break,
            Err(_) => {}
        }
    }
    failures.sort_by_key(|(rank, _)| *rank);
    Err(failures.into_iter().map(|(_, failure)| failure).collect())
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Each attempt takes its seconds, and then succeeds or fails with its rank. Returns the seconds of the race too.
    async fn race(attempts: &[(u64, bool)]) -> (Result<usize, Vec<usize>>, u64) {
        let attempt = async |(rank, &(seconds, succeeds)): (usize, &(u64, bool))| {
            sleep(Duration::from_secs(seconds)).await;
            if succeeds { Ok(rank) } else { Err(rank) }
        };
        let start = Instant::now();
        let outcome = first_success(attempts.iter().enumerate().map(attempt).collect(), Duration::from_secs(10)).await;
        (outcome, start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn an_attempt_starts_when_the_one_before_fails_or_has_had_its_head_start() {
        assert_eq!(race(&[(9, true), (0, true)]).await, (Ok(0), 9));
        assert_eq!(race(&[(2, false), (1, true)]).await, (Ok(1), 3));
        assert_eq!(race(&[(99, true), (1, true)]).await, (Ok(1), 11));
        assert_eq!(race(&[(25, true), (99, true)]).await, (Ok(0), 25));
    }

    #[tokio::test(start_paused = true)]
    async fn failures_come_in_the_order_of_the_attempts() {
        assert_eq!(race(&[(50, false), (1, false)]).await, (Err(vec![0, 1]), 50));
        assert_eq!(race(&[]).await, (Err(Vec::new()), 0));
    }
}
