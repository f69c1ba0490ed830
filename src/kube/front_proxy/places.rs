//! Bounds the proxy's connections, so that whoever floods it pushes out only their own.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Mutex;

use cairn_os::tasks::lock;
use tokio::sync::oneshot;

const MAX_CONNECTIONS: usize = 2048;

#[derive(PartialEq, Eq, Hash)]
pub enum Holder {
    Address(IpAddr),
    User(String),
}

impl Holder {
    fn is_user(&self) -> bool {
        matches!(self, Self::User(_))
    }
}

/// The places that each address or user holds, oldest first.
#[derive(Default)]
pub struct Places(Mutex<HashMap<Holder, VecDeque<oneshot::Sender<()>>>>);

impl Places {
    /// The receiver resolves when the place is lost. Dropping it gives the place back.
    pub fn take(&self, holder: Holder) -> oneshot::Receiver<()> {
        let mut holders = lock(&self.0);
        holders.retain(|_, places| {
            places.retain(|place| !place.is_closed());
            !places.is_empty()
        });
        if holders.values().map(VecDeque::len).sum::<usize>() >= MAX_CONNECTIONS {
            // Addresses are cheap, so together they count as one against the users.
            let of_users = holders.iter().filter(|(holder, _)| holder.is_user()).map(|(_, places)| places.len());
            let users_have_more = of_users.sum::<usize>() > MAX_CONNECTIONS / 2;
            let side = holders.iter_mut().filter(|(holder, _)| holder.is_user() == users_have_more);
            side.map(|(_, places)| places).max_by_key(|places| places.len()).and_then(VecDeque::pop_front);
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
        let mut owner = places.take(Holder::User("cairn:owner".into()));
        let mut flood: Vec<_> =
            (0..MAX_CONNECTIONS + 9).map(|_| places.take(Holder::Address([192, 0, 2, 1].into()))).collect();
        let is_lost = |place: &mut oneshot::Receiver<()>| place.try_recv() == Err(TryRecvError::Closed);
        let lost: Vec<_> = (0..flood.len()).filter(|index| is_lost(&mut flood[*index])).collect();
        assert_eq!(lost, Vec::from_iter(0..10));
        assert!(!is_lost(&mut owner));
    }

    #[test]
    fn many_addresses_push_out_no_user() {
        let places = Places::default();
        let mut owner: Vec<_> = (0..20).map(|_| places.take(Holder::User("cairn:owner".into()))).collect();
        let _flood: Vec<_> = (0..2100_u32).map(|n| places.take(Holder::Address(IpAddr::V4(n.into())))).collect();
        assert!(owner.iter_mut().all(|place| place.try_recv() == Err(TryRecvError::Empty)));
    }
}
