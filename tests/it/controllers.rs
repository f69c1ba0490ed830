//! The runner of all controllers, on paused time.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use cairn_registry::Timing;
use cairnd::controller::{self, Controller, Next, Runner};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// When each round of a controller began.
#[derive(Clone, Default)]
struct Rounds(Arc<Mutex<Vec<Instant>>>);

impl Rounds {
    /// `round` is given the number of its round, from 0.
    fn of<F>(controller: Controller, round: impl Fn(usize) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Next>> + Send,
    {
        let rounds = Self::default();
        controller.start_with(rounds.clone(), move |rounds| {
            rounds.0.lock().unwrap().push(Instant::now());
            round(rounds.count() - 1)
        });
        rounds
    }

    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn pauses(&self) -> Vec<Duration> {
        self.0.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}

fn health(runner: &Runner) -> Vec<(String, String, u64)> {
    runner.health().reports().into_iter().map(|report| (report.name, report.error, report.failures)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_controller_rests_until_an_input_changes_and_misses_no_change_during_a_round() {
    let (runner, input) = (Runner::new(Timing::default()), watch::Sender::new(()));
    let rounds = Rounds::of(runner.controller("slow").input(input.subscribe()), |_| async {
        sleep(SECOND * 10).await;
        Ok(Next::OnChange)
    });
    sleep(HOUR).await;
    assert_eq!(rounds.count(), 1);

    input.send_replace(());
    sleep(SECOND).await;
    assert_eq!(rounds.count(), 2);
    for _ in 0..3 {
        input.send_replace(());
    }
    sleep(HOUR).await;
    assert_eq!(rounds.count(), 3, "changes during a round cause one more");

    drop(input);
    sleep(HOUR).await;
    assert_eq!(rounds.count(), 3, "an input that has ended is no change");
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_with_jitter_up_to_the_bound_and_a_success_begins_anew() {
    let runner = Runner::new(Timing::default());
    let flaky = |name| {
        Rounds::of(runner.controller(name).retry(SECOND * 2, SECOND * 16), |round| async move {
            match round {
                6 => Ok(Next::After(SECOND * 100)),
                8 => Ok(Next::OnChange),
                _ => Err(anyhow!("no")),
            }
        })
    };
    let (one, other) = (flaky("one"), flaky("other"));
    sleep(HOUR).await;
    let pauses = one.pauses();
    assert_eq!(pauses.len(), 8);
    for (pause, bound) in pauses.iter().zip([2, 4, 8, 16, 16, 16, 100, 2].map(Duration::from_secs)) {
        // Timers fire on whole milliseconds.
        assert!((bound / 2..=bound + Duration::from_millis(1)).contains(pause), "{pauses:?}");
    }
    assert_ne!(pauses, other.pauses());
}

#[tokio::test(start_paused = true)]
async fn health_has_the_last_error_until_a_round_works() {
    let runner = Runner::new(Timing::default());
    let session = Rounds::of(runner.controller("session").retry(SECOND, SECOND), |round| async move {
        if round < 2 {
            return Err(tonic::Status::unavailable("no quorum").into());
        }
        sleep(HOUR).await;
        controller::working();
        pending().await
    });
    sleep(SECOND * 10).await;
    assert_eq!(health(&runner), [("session".into(), "no quorum".into(), 2)]);
    sleep(HOUR).await;
    assert_eq!(health(&runner), [("session".into(), String::new(), 2)]);
    assert_eq!(session.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_group_ends_alone() {
    let runner = Runner::new(Timing::default());
    let (all, group) = (runner.health(), runner.group());
    let ticking = |controller| Rounds::of(controller, |_| async { Ok(Next::After(SECOND)) });
    let (lasting, duty) = (ticking(runner.controller("lasting")), ticking(group.controller("duty")));
    Rounds::of(runner.controller("once"), |_| async { Ok(Next::Never) });
    let names = || all.reports().into_iter().map(|report| report.name).collect::<Vec<_>>();
    sleep(SECOND / 2).await;
    assert_eq!(names(), ["duty", "lasting"]);

    group.stop().await;
    assert_eq!(names(), ["lasting"]);
    sleep(SECOND * 3).await;
    assert_eq!((lasting.count(), duty.count()), (4, 1));
}
