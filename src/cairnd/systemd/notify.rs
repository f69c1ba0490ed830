//! What the agent tells its service manager. Without one, nothing is sent.

use std::convert::Infallible;
use std::future::pending;

use sd_notify::NotifyState;

/// So that a few late rounds are not taken for a hang.
const ROUNDS_PER_WATCHDOG: u32 = 4;

/// The agent answers on its port.
pub fn ready() {
    send(NotifyState::Ready);
}

/// The line that `systemctl status` shows.
pub fn status(line: &str) {
    send(NotifyState::Status(line));
}

/// It stops when the task that polls it is stuck, and when all of the runtime's workers are.
pub async fn feed_watchdog() -> Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        let _ = tokio::spawn(tokio::time::sleep(limit / ROUNDS_PER_WATCHDOG)).await;
        send(NotifyState::Watchdog);
    }
}

fn send(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
