//! The node's state and progress, for the console and for whoever follows an Init or a Join.

use std::fmt;
use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use cairn_model::text::printable;
use cairn_model::{NodeId, NodeName};
use cairn_os::program::IT_SAID;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_stream::wrappers::BroadcastStream;

use super::systemd::notify;

pub const REMOVED: &str = "this node is no longer in the cluster; `cairn node reset` lets it join again";

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// A wait that takes longer is reported as a failure, and begins again. Emulated machines need minutes.
const WAIT_LIMIT: Duration = Duration::from_secs(15 * 60);
/// Checks slow down as a wait goes on, since they take time from what is awaited.
const FIRST_POLL: Duration = Duration::from_millis(200);
const LAST_POLL: Duration = Duration::from_secs(3);
/// A follower that is further behind misses some steps.
const BACKLOG: usize = 64;
const MAX_CONSOLE_CHARS: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Pristine,
    /// The state disk holds something.
    Locked,
    /// It has a new identity.
    Joining,
    /// It has its identity again.
    Rejoining,
    Member,
    /// Final: the registry has dropped it.
    Removed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    Step(String),
    Failed(String),
    Member,
}

pub struct Status {
    current: Mutex<Current>,
    events: broadcast::Sender<Event>,
}

struct Current {
    state: State,
    address: Option<Ipv4Addr>,
    step: String,
    error: String,
    /// Its ID and name, once it has a ticket.
    node: Option<(String, String)>,
}

/// Logs a message with where the node stands, as fields for the journal.
macro_rules! log {
    ($level:ident, $current:expr, $message:expr) => {{
        let Current { state, address, step, node, .. } = &*$current;
        tracing::$level!(
            cairn.state = %state,
            cairn.step = Some(step.as_str()).filter(|step| !step.is_empty()),
            cairn.address = address.map(tracing::field::display),
            cairn.node_id = node.as_ref().map(|(id, _)| id.as_str()),
            cairn.node_name = node.as_ref().map(|(_, name)| name.as_str()),
            "{}",
            $message
        )
    }};
}

impl Status {
    pub fn new() -> Self {
        let current =
            Current { state: State::Starting, address: None, step: String::new(), error: String::new(), node: None };
        current.show();
        Self { current: Mutex::new(current), events: broadcast::Sender::new(BACKLOG) }
    }

    pub fn state(&self) -> State {
        self.current().state
    }

    /// The last failure in this state, or nothing.
    pub fn error(&self) -> String {
        self.current().error.clone()
    }

    /// What the node is doing or waiting for, or nothing.
    pub fn current_step(&self) -> String {
        self.current().step.clone()
    }

    /// Adds the last failure to a statement.
    pub fn explain(&self, statement: &str) -> String {
        match self.error().as_str() {
            "" => statement.into(),
            error => format!("{statement}: {error}"),
        }
    }

    pub fn set_state(&self, state: State) {
        let mut current = self.current();
        if current.state == State::Removed {
            return;
        }
        current.state = state;
        current.step.clear();
        current.error.clear();
        current.show();
        if state == State::Member {
            self.publish(Event::Member);
        }
    }

    pub fn set_address(&self, address: Option<Ipv4Addr>) {
        let mut current = self.current();
        if std::mem::replace(&mut current.address, address) != address {
            current.show();
        }
    }

    pub fn set_node(&self, id: NodeId, name: &NodeName) {
        self.current().node = Some((id.to_string(), name.to_string()));
    }

    /// Says what the node is doing or waiting for.
    pub fn progress(&self, step: &str) {
        let mut current = self.current();
        if current.step != step {
            step.clone_into(&mut current.step);
            log!(info, current, step);
            self.publish(Event::Step(step.to_owned()));
        }
    }

    pub fn fail(&self, cause: &str) {
        let mut current = self.current();
        if current.error != cause {
            log!(error, current, cause);
            console(&format!("error: {cause}"));
            cause.clone_into(&mut current.error);
        }
        self.publish(Event::Failed(cause.to_owned()));
    }

    /// Runs a step until it succeeds, and reports each failure.
    pub async fn step<T, F: Future<Output = Result<T>>>(&self, name: &str, attempt: impl Fn() -> F) -> T {
        self.progress(name);
        let mut pause = FIRST_RETRY;
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => self.fail(&format!("{name}: {error:#}")),
            }
            sleep(pause).await;
            pause = (pause * 2).min(LAST_RETRY);
        }
    }

    /// A step whose check is expected to fail at first.
    pub async fn wait<T, F: Future<Output = Result<T>>>(&self, name: &str, check: impl Fn() -> F) -> T {
        let patiently = || async {
            let began = Instant::now();
            let deadline = began + WAIT_LIMIT;
            let mut cause = anyhow!("no answer");
            while Instant::now() < deadline {
                match timeout_at(deadline, check()).await {
                    Ok(Ok(value)) => return Ok(value),
                    Ok(Err(error)) => cause = error,
                    Err(_) => break,
                }
                sleep((began.elapsed() / 10).clamp(FIRST_POLL, LAST_POLL)).await;
            }
            Err(cause.context(format!("still not there after {} minutes", WAIT_LIMIT.as_secs() / 60)))
        };
        self.step(name, patiently).await
    }

    /// Where the node stands, then whatever happens next.
    pub fn follow(&self) -> BoxStream<'static, Event> {
        let current = self.current();
        let now = match current.state {
            State::Member => Some(Event::Member),
            State::Joining | State::Rejoining => Some(Event::Step(current.step.clone())),
            _ => None,
        };
        let next = BroadcastStream::new(self.events.subscribe()).filter_map(async |event| event.ok());
        stream::iter(now).chain(next).boxed()
    }

    fn publish(&self, event: Event) {
        // It fails when nobody follows.
        let _ = self.events.send(event);
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Current {
    fn show(&self) {
        let address = self.address.map_or("none".into(), |address| address.to_string());
        let line = format!("{}, address {address}", self.state);
        log!(info, self, line);
        notify::status(&line);
        console(&line);
    }
}

/// Says on the console and in the log what is wrong, though the node carries on.
pub fn warn(message: &str) {
    tracing::warn!("{message}");
    console(&format!("warning: {message}"));
}

/// One line on the console. The host reads it, so logs do not go there.
pub fn console(message: &str) {
    let message = match message.split_once(IT_SAID) {
        Some((cause, _)) => format!("{cause}; `cairn logs` shows what it said"),
        None => message.to_owned(),
    };
    let line: String = printable(&message).replace('\n', " ").chars().take(MAX_CONSOLE_CHARS).collect();
    // A node without a console carries on.
    let _ = writeln!(std::io::stdout(), "cairn: {line}");
}
