//! The one runner of all continuous work.
//!
//! A controller has a name, declared inputs and a [`Reconcile`]. It reconciles at its start, whenever an input has
//! changed, and when it asked to. After a failure it reconciles again with jittered back-off. The name is the same in
//! the log, in `cairn status NODE` and in the metrics.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use cairn_api::{self as api, ControllerReport};
use cairn_os::backoff::Backoff;
use cairn_os::tasks::lock;
use cairn_registry::Timing;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::console;

tokio::task_local! {
    static RUNNING: Arc<Entry>;
}

/// Brings one thing into the state that its inputs ask for. It holds those inputs, and never the whole node.
pub trait Reconcile: Send + 'static {
    fn reconcile(&mut self) -> impl Future<Output = Result<Next>> + Send;
}

/// When a controller is to reconcile again, if no input changes before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    OnChange,
    After(Duration),
    /// Its work is done, and it leaves the list.
    Never,
}

/// Runs controllers until it is stopped or dropped.
pub struct Runner {
    health: Health,
    timing: Timing,
    tasks: Mutex<JoinSet<()>>,
}

/// How each running controller fares.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<BTreeMap<&'static str, ControllerReport>>>);

/// A controller that is being declared.
#[must_use]
pub struct Controller<'a> {
    runner: &'a Runner,
    name: &'static str,
    inputs: SelectAll<BoxStream<'static, ()>>,
    backoff: Backoff,
    is_on_console: bool,
}

/// A controller's place in [`Health`], for as long as it runs.
struct Entry {
    name: &'static str,
    health: Health,
    has_worked: AtomicBool,
}

impl Runner {
    pub fn new(timing: Timing) -> Self {
        Self { health: Health::default(), timing, tasks: Mutex::default() }
    }

    /// For controllers that end together, such as the leader's.
    pub fn group(&self) -> Self {
        Self { health: self.health(), timing: self.timing, tasks: Mutex::default() }
    }

    pub fn health(&self) -> Health {
        self.health.clone()
    }

    pub fn controller(&self, name: &'static str) -> Controller<'_> {
        let backoff = Backoff::new(self.timing.round, self.timing.heartbeat);
        Controller { runner: self, name, inputs: SelectAll::new(), backoff, is_on_console: false }
    }

    /// Returns once its controllers are gone.
    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        tasks.shutdown().await;
    }
}

impl Controller<'_> {
    pub fn input<T: Send + Sync + 'static>(self, receiver: watch::Receiver<T>) -> Self {
        self.events(stream::unfold(receiver, async |mut receiver| Some((receiver.changed().await.ok()?, receiver))))
    }

    pub fn events(mut self, events: impl Stream<Item = ()> + Send + 'static) -> Self {
        self.inputs.push(events.boxed());
        self
    }

    /// The shortest and the longest pause after a failure.
    pub fn retry(self, first: Duration, last: Duration) -> Self {
        Self { backoff: Backoff::new(first, last), ..self }
    }

    /// Its failures go to the console too, since they may keep the owner from reaching the log.
    pub fn on_console(self) -> Self {
        Self { is_on_console: true, ..self }
    }

    pub fn start(self, mut work: impl Reconcile) {
        let Self { runner, name, mut inputs, mut backoff, is_on_console } = self;
        let entry = Arc::new(Entry::new(name, runner.health()));
        // Without it, a controller that has no input would take the end of the stream for a change.
        inputs.push(stream::pending().boxed());
        lock(&runner.tasks).spawn(RUNNING.scope(entry.clone(), async move {
            loop {
                // This round sees whatever has changed so far.
                while inputs.next().now_or_never().is_some() {}
                let outcome = work.reconcile().await;
                if outcome.is_ok() {
                    entry.set_working();
                }
                if entry.has_worked.swap(false, Ordering::Relaxed) {
                    backoff.reset();
                }
                let pause = match outcome {
                    Ok(Next::Never) => return,
                    Ok(Next::OnChange) => Duration::MAX,
                    Ok(Next::After(pause)) => pause,
                    Err(error) => {
                        entry.set_failed(cause_of(&error), is_on_console);
                        backoff.next_pause()
                    }
                };
                tokio::select! {
                    _ = inputs.next() => {}
                    () = sleep(pause) => {}
                }
            }
        }));
    }

    /// For a controller that keeps nothing from one round to the next.
    pub fn start_with<T, F>(self, inputs: T, reconcile: impl Fn(T) -> F + Send + 'static)
    where
        T: Clone + Send + 'static,
        F: Future<Output = Result<Next>> + Send,
    {
        self.start(move || reconcile(inputs.clone()));
    }

    /// For work that takes its events by itself, such as a listener.
    pub fn serve<T>(self, work: impl Future<Output = T> + Send + 'static) {
        let entry = Entry::new(self.name, self.runner.health());
        lock(&self.runner.tasks).spawn(async move {
            work.await;
            drop(entry);
        });
    }
}

impl<R: Fn() -> F + Send + 'static, F: Future<Output = Result<Next>> + Send> Reconcile for R {
    fn reconcile(&mut self) -> impl Future<Output = Result<Next>> + Send {
        self()
    }
}

/// A round that lasts, such as a session, says with this that it works. That clears its last error and its back-off.
pub fn working() {
    let _ = RUNNING.try_with(|entry| entry.set_working());
}

/// An error in words. A gRPC status is shown as its sender put it, since its own text is made for programmers.
pub fn cause_of(error: &anyhow::Error) -> String {
    error.downcast_ref().map_or_else(|| format!("{error:#}"), api::explain)
}

impl Health {
    pub fn reports(&self) -> Vec<ControllerReport> {
        lock(&self.0).values().cloned().collect()
    }
}

impl Entry {
    fn new(name: &'static str, health: Health) -> Self {
        lock(&health.0).insert(name, ControllerReport { name: name.into(), ..Default::default() });
        Self { name, health, has_worked: AtomicBool::default() }
    }

    fn set_working(&self) {
        self.has_worked.store(true, Ordering::Relaxed);
        lock(&self.health.0).entry(self.name).and_modify(|report| report.error.clear());
    }

    /// A failure that repeats is logged once.
    fn set_failed(&self, cause: String, is_on_console: bool) {
        let mut reports = lock(&self.health.0);
        let Some(report) = reports.get_mut(self.name) else { return };
        report.failures += 1;
        if report.error != cause {
            report.error.clone_from(&cause);
            drop(reports);
            tracing::warn!("{}: {cause}", self.name);
            if is_on_console {
                console::say(&format!("warning: {cause}"));
            }
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.health.0).remove(self.name);
    }
}
