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
        match timeout(head_start, running.next()).await {
            Ok(Some((_, Ok(answer)))) => return Ok(answer),
            Ok(Some((rank, Err(failure)))) => failures.push((rank, failure)),
            Ok(None) => break,
            Err(_) => {}
        }
    }
    failures.sort_by_key(|(rank, _)| *rank);
    Err(failures.into_iter().map(|(_, failure)| failure).collect())
}
