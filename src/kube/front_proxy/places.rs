//! Bounds the proxy's connections, so that whoever floods it pushes out only their own.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};

use tokio::sync::oneshot;

const MAX_CONNECTIONS: usize = 2048;

/// The places that each address or user holds, oldest first.
#[derive(Default)]
pub struct Places(Mutex<HashMap<String, VecDeque<oneshot::Sender<()>>>>);

impl Places {
    /// The receiver resolves when the place is lost. Dropping it gives the place back.
    pub fn take(&self, holder: String) -> oneshot::Receiver<()> {
        let mut holders = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        holders.retain(|_, places| {
            places.retain(|place| !place.is_closed());
            !places.is_empty()
        });
        if holders.values().map(VecDeque::len).sum::<usize>() >= MAX_CONNECTIONS
            && let Some(busiest) = holders.values_mut().max_by_key(|places| places.len())
        {
            busiest.pop_front();
        }
        let (place, lost) = oneshot::channel();
        holders.entry(holder).or_default().push_back(place);
        lost
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn a_flood_pushes_out_only_its_own_oldest() {
        let places = Places::default();
        let mut owner = places.take("user cairn:owner".into());
        let mut flood: Vec<_> = (0..MAX_CONNECTIONS + 9).map(|_| places.take("192.0.2.1".into())).collect();
        let is_lost = |place: &mut oneshot::Receiver<()>| place.try_recv() == Err(TryRecvError::Closed);
        let lost: Vec<_> = (0..flood.len()).filter(|index| is_lost(&mut flood[*index])).collect();
        assert_eq!(lost, Vec::from_iter(0..10));
        assert!(!is_lost(&mut owner));
    }
}
