//! The tasks of one agent, which can die together at any write.

use std::cell::RefCell;
use std::fmt::Debug;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, Once, mpsc};
use std::task::Poll;

use cairn_os::tasks::filled;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, spawn_blocking};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

thread_local! {
    /// The process whose code this thread runs.
    static RUNNING: RefCell<Option<Arc<Process>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// The agent dies. `/run`, the registers and the mount stay.
    Crash,
    /// Only the disk stays.
    PowerCut,
}

/// Lets a machine's agents pass so many points, and strikes at the next.
#[derive(Clone, Copy, Debug)]
pub struct Fuse {
    pub points: u32,
    pub outage: Outage,
}

#[derive(Clone)]
pub enum Death {
    At(String, Outage),
    Panic,
    Killed,
}

pub struct Process {
    fuse: Arc<Mutex<Option<Fuse>>>,
    tasks: Mutex<Vec<AbortHandle>>,
    death: watch::Sender<Option<Death>>,
}

/// Its time is paused, and its blocking work has one thread, on which [`Process::alone`] relies.
pub fn runtime() -> Runtime {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| {
        let writers = [("cairn_os::files", Level::TRACE), ("cairn_host::state_disk::header", Level::TRACE)];
        let subscriber = Registry::default().with(Writes.with_filter(Targets::new().with_targets(writers)));
        tracing::subscriber::set_global_default(subscriber).unwrap();
    });
    Builder::new_current_thread().enable_time().start_paused(true).max_blocking_threads(1).build().unwrap()
}

/// A point at which the running process may die. If it does, this does not return.
pub fn reach(point: &str) {
    let Some(process) = RUNNING.with_borrow(Clone::clone) else { return };
    let blown = process.fuse.lock().unwrap().take_if(|fuse| {
        let is_spent = fuse.points == 0;
        fuse.points = fuse.points.saturating_sub(1);
        is_spent
    });
    if let Some(fuse) = blown {
        process.end(Death::At(point.into(), fuse.outage));
        resume_unwind(Box::new(()));
    }
}

impl Process {
    pub fn new(fuse: Arc<Mutex<Option<Fuse>>>) -> Arc<Self> {
        Arc::new(Self { fuse, tasks: Mutex::default(), death: watch::Sender::default() })
    }

    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        if self.death.borrow().is_some() {
            return;
        }
        let process = self.clone();
        let task = tokio::spawn(async move {
            let mut work = pin!(work);
            poll_fn(|context| process.alone(|| work.as_mut().poll(context))).await;
        });
        self.tasks.lock().unwrap().push(task.abort_handle());
    }

    /// Serves a call, until the caller goes away. `None` if the process dies first.
    pub async fn serve<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (mut sender, reply) = oneshot::channel();
        self.spawn(async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                value = work => drop(sender.send(value)),
            }
        });
        reply.await.ok()
    }

    /// The first death stands.
    pub fn end(&self, death: Death) {
        self.death.send_modify(|held| *held = held.take().or(Some(death)));
        self.tasks.lock().unwrap().drain(..).for_each(|task| task.abort());
    }

    pub async fn ended(&self) -> Death {
        filled(&self.death).await
    }

    /// Polls a task, and then runs the blocking work that it has started, while nothing else runs.
    ///
    /// So the order does not depend on the host's scheduler, and no write lands after a crash.
    fn alone(self: &Arc<Self>, poll: impl FnOnce() -> Poll<()>) -> Poll<()> {
        let (polling, until_polled) = mpsc::channel::<()>();
        let (draining, until_drained) = mpsc::channel::<()>();
        let process = self.clone();
        spawn_blocking(move || {
            RUNNING.set(Some(process));
            until_polled.recv().ok();
        });
        RUNNING.set(Some(self.clone()));
        let outcome = catch_unwind(AssertUnwindSafe(poll));
        RUNNING.set(None);
        spawn_blocking(move || {
            RUNNING.set(None);
            drop(draining);
        });
        drop(polling);
        until_drained.recv().ok();
        outcome.unwrap_or_else(|_| {
            self.end(Death::Panic);
            Poll::Ready(())
        })
    }
}

/// Makes a point of the moments just before and just after each write of a file or of the disk's header.
struct Writes;

impl<S: Subscriber> Layer<S> for Writes {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, message: &dyn Debug| reach(&format!("{message:?}")));
    }
}
