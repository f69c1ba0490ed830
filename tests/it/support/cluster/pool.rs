//! Clusters that pass from one test to the next, since making one takes longer than most tests do.

use std::ops::Deref;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::Turn;

/// An idle cluster still costs memory and time, so it is dropped when its tests seem to be over.
const IDLE_LIFE: Duration = Duration::from_secs(90);

/// A cluster serves one test at a time. One that is idle when the tests end is never dropped, but its hosts and TPMs
/// end with this process, and its folders go then too.
pub struct Pool<T> {
    idle: Mutex<Vec<(Instant, T)>>,
    make: fn() -> T,
    /// What must hold after every test.
    check: fn(&T),
}

/// The use of a cluster, until it is dropped.
pub struct Loan<T: Send + 'static> {
    pool: &'static Pool<T>,
    cluster: Option<T>,
    goes_back: bool,
    _turn: Option<Turn>,
}

impl<T: Send> Pool<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self::checked(make, |_| ())
    }

    pub const fn checked(make: fn() -> T, check: fn(&T)) -> Self {
        Self { idle: Mutex::new(Vec::new()), make, check }
    }

    /// A cluster that other tests may have used, for a test that leaves it fit for them.
    pub fn shared(&'static self) -> Loan<T> {
        let turn = Turn::wait();
        let idle = self.idle.lock().unwrap().pop();
        let cluster = idle.map_or_else(self.make, |(_, cluster)| cluster);
        Loan { pool: self, cluster: Some(cluster), goes_back: true, _turn: turn }
    }

    /// A cluster that no other test has used, or will.
    pub fn own(&'static self) -> Loan<T> {
        let turn = Turn::wait();
        Loan { pool: self, cluster: Some((self.make)()), goes_back: false, _turn: turn }
    }

    fn take_back(&'static self, cluster: T) {
        self.idle.lock().unwrap().push((Instant::now(), cluster));
        thread::spawn(|| {
            thread::sleep(IDLE_LIFE);
            let is_stale = |(since, _): &mut (Instant, T)| since.elapsed() >= IDLE_LIFE;
            // Dropped once the lock is free again.
            let _stale: Vec<_> = self.idle.lock().unwrap().extract_if(.., is_stale).collect();
        });
    }
}

impl<T: Send> Deref for Loan<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.cluster.as_ref().unwrap()
    }
}

impl<T: Send> Drop for Loan<T> {
    fn drop(&mut self) {
        // A failed test may have left its cluster in any state. Dropped here, its nodes also print their logs.
        let Some(cluster) = self.cluster.take().filter(|_| !thread::panicking()) else { return };
        (self.pool.check)(&cluster);
        if self.goes_back {
            self.pool.take_back(cluster);
        }
    }
}
