//! Small helpers for asynchronous code.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

/// Runs work that blocks, such as a TPM command.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// The value in a slot, once there is one.
pub async fn filled<T: Clone>(slot: &watch::Sender<Option<T>>) -> T {
    let mut changes = slot.subscribe();
    loop {
        if let Some(value) = changes.borrow_and_update().clone() {
            return value;
        }
        // It fails only without a sender, and `slot` is one.
        let _ = changes.changed().await;
    }
}

/// Returns once `is_done` says so, with a pause between two looks.
pub async fn poll<F: Future<Output = bool>>(pause: Duration, is_done: impl Fn() -> F) {
    while !is_done().await {
        tokio::time::sleep(pause).await;
    }
}

/// No value behind our locks is ever half changed, so a poisoned one is as good as any.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
