//! The open connections, and the ways to close them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cairn_model::{MachineId, NodeId, OperatorId};
use cairn_os::tasks::lock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::unproven::{Room, Unproven};
use crate::{ConnectionId, Principal};

/// A node needs a handful. The limit keeps one that was taken over from using up descriptors.
const MAX_PER_NODE: usize = 64;
/// A candidate chooses its own node ID, but not its TPM. It needs one connection, and a reboot may leave another.
const MAX_PER_MACHINE: usize = 8;
/// Anyone can buy more TPMs of a manufacturer's CA.
const MAX_FOREIGN_CANDIDATES: usize = 256;
/// How often a full server looks for room again.
const ROOM_POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Connections {
    table: Mutex<Table>,
    closed: Notify,
}

#[derive(Default)]
struct Table {
    next_id: u64,
    open: BTreeMap<ConnectionId, Entry>,
    /// Follows `open`, so that a new connection need not look at all the others.
    marked: BTreeSet<(Mark, ConnectionId)>,
    unproven: Unproven,
    pauses: usize,
}

struct Entry {
    close: CancellationToken,
    marks: Vec<Mark>,
}

/// What connections are counted and closed by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// The server gives evidence on it.
    Attested,
    Node(NodeId),
    Operator(OperatorId),
    /// The client gave evidence, from this machine.
    Machine(MachineId),
    /// That machine is not one of ours.
    Foreign,
}

/// A connection's place in the table. Each of its tasks holds a clone, and the last to end frees the place.
#[derive(Clone)]
pub struct Slot(Arc<Place>);

struct Place {
    connections: Arc<Connections>,
    id: ConnectionId,
    close: CancellationToken,
}

/// While this lives, the server takes no attested connection.
#[must_use = "attested connections resume when this is dropped"]
pub struct Paused(Arc<Connections>);

impl Connections {
    /// Makes room for one more unproven connection, by waiting or by closing another, unless its source has too many.
    pub async fn open(self: &Arc<Self>, from: IpAddr, close: CancellationToken) -> Option<Slot> {
        loop {
            if let Poll::Ready(id) = self.try_open(from, &close) {
                return id.map(|id| Slot(Arc::new(Place { connections: self.clone(), id, close })));
            }
            tokio::time::sleep(ROOM_POLL).await;
        }
    }

    fn try_open(&self, from: IpAddr, close: &CancellationToken) -> Poll<Option<ConnectionId>> {
        let (mut table, now) = (lock(&self.table), Instant::now());
        match table.unproven.make_room(from, now) {
            Room::Free => {}
            Room::Evicted(id) => table.close(id),
            Room::Wait => return Poll::Pending,
            Room::TurnAway => return Poll::Ready(None),
        }
        let id = ConnectionId(table.next_id);
        table.next_id += 1;
        table.unproven.insert(id, from, now);
        table.open.insert(id, Entry { close: close.clone(), marks: Vec::new() });
        Poll::Ready(Some(id))
    }

    pub async fn pause_attested(self: &Arc<Self>, except: Option<ConnectionId>) -> Paused {
        lock(&self.table).pauses += 1;
        let paused = Paused(self.clone());
        loop {
            let closed = self.closed.notified();
            if self.close_where(|mark, id| mark == Mark::Attested && Some(id) != except) == 0 {
                return paused;
            }
            closed.await;
        }
    }

    pub fn disconnect(&self, node: NodeId) {
        let table = lock(&self.table);
        table.with(Mark::Node(node)).for_each(|id| table.close(id));
    }

    /// Returns how many such connections are still there.
    pub fn close_where(&self, chosen: impl Fn(Mark, ConnectionId) -> bool) -> usize {
        let table = lock(&self.table);
        table.marked.iter().filter(|(mark, id)| chosen(*mark, *id)).inspect(|(_, id)| table.close(*id)).count()
    }
}

impl Table {
    fn with(&self, mark: Mark) -> impl Iterator<Item = ConnectionId> {
        self.marked.range((mark, ConnectionId(0))..=(mark, ConnectionId(u64::MAX))).map(|(_, id)| *id)
    }

    fn mark(&mut self, id: ConnectionId, mark: Mark) {
        self.marked.insert((mark, id));
        self.open.entry(id).and_modify(|entry| entry.marks.push(mark));
    }

    fn close(&self, id: ConnectionId) {
        if let Some(entry) = self.open.get(&id) {
            entry.close.cancel();
        }
    }
}

impl Slot {
    pub fn id(&self) -> ConnectionId {
        self.0.id
    }

    /// Runs a task until it ends or the connection is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Unboxed, the task would take its room twice: as a capture, and in the `select!`.
        let (slot, task) = (self.clone(), Box::pin(task));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = slot.0.close.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Returns whether the handshake must wait its turn, because many from this source have come to nothing.
    pub fn begin_handshake(&self) -> bool {
        lock(&self.0.connections.table).unproven.begin_handshake(self.id(), Instant::now())
    }

    /// Notes bytes that have arrived, which may close this connection or others. Returns whether to go on counting.
    pub fn count(&self, bytes: usize) -> bool {
        let (mut table, now) = (lock(&self.0.connections.table), Instant::now());
        let is_unproven = table.unproven.count(self.id(), bytes, now);
        while let Some(id) = table.unproven.shed(now) {
            table.close(id);
        }
        is_unproven
    }

    pub fn mark_attested(&self) -> Result<()> {
        let mut table = lock(&self.0.connections.table);
        ensure!(table.pauses == 0, "attested connections are paused");
        table.mark(self.id(), Mark::Attested);
        Ok(())
    }

    /// Frees the connection from the limits on unauthenticated peers.
    pub fn prove(&self, holder: Principal) -> Result<()> {
        let mut table = lock(&self.0.connections.table);
        let limited = match holder {
            Principal::Owner => None,
            // It has a node's limit, since the credential may have been revoked.
            Principal::Operator { id } => Some(Mark::Operator(id)),
            Principal::Node { id, .. } => Some(Mark::Node(id)),
        };
        if let Some(mark) = limited {
            let open = table.with(mark).count();
            ensure!(open < MAX_PER_NODE, "{holder} already has {open} connections");
            table.mark(self.id(), mark);
        }
        table.unproven.prove(self.id());
        Ok(())
    }

    /// Like [`Self::prove`], for a node that has shown evidence and no certificate.
    pub fn prove_candidate(&self, node: NodeId, machine: MachineId, is_ours: bool) -> Result<()> {
        let mut table = lock(&self.0.connections.table);
        let open = table.with(Mark::Machine(machine)).count();
        ensure!(open < MAX_PER_MACHINE, "machine {machine} already has {open} connections");
        if !is_ours {
            let open = table.with(Mark::Foreign).count();
            ensure!(open < MAX_FOREIGN_CANDIDATES, "machines that are not ours already have {open} connections");
            table.mark(self.id(), Mark::Foreign);
        }
        table.mark(self.id(), Mark::Node(node));
        table.mark(self.id(), Mark::Machine(machine));
        table.unproven.prove(self.id());
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut table = lock(&self.connections.table);
        for mark in table.open.remove(&self.id).into_iter().flat_map(|entry| entry.marks) {
            table.marked.remove(&(mark, self.id));
        }
        table.unproven.give_up(self.id, Instant::now());
        self.connections.closed.notify_waiters();
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        lock(&self.0.table).pauses -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn foreign_candidates_share_one_limit_that_spares_ours() -> Result<()> {
        let connections = Arc::<Connections>::default();
        let join = async |n: usize, ours| {
            let slot = connections.open([192, 0, 2, 1].into(), CancellationToken::new()).await.unwrap();
            let id = MachineId(cairn_model::Digest::of(n.to_be_bytes()).0);
            slot.prove_candidate(NodeId([0; 16]), id, ours).map(|()| slot)
        };
        let mut held = vec![join(1000, true).await?];
        for n in 0..MAX_FOREIGN_CANDIDATES {
            held.push(join(n, false).await?);
        }
        assert!(join(1001, false).await.is_err());
        join(1002, true).await?;
        held.pop();
        join(1001, false).await.map(drop)
    }

    #[tokio::test]
    async fn a_node_has_its_own_limit_and_gets_a_closed_connections_place_back() -> Result<()> {
        let connections = Arc::<Connections>::default();
        let dial = async |node: u8| {
            let slot = connections.open([192, 0, 2, 1].into(), CancellationToken::new()).await.unwrap();
            slot.prove(Principal::Node { id: NodeId([node; 16]), role: cairn_model::Role::Worker }).map(|()| slot)
        };
        let mut held = Vec::new();
        for _ in 0..MAX_PER_NODE {
            held.push(dial(1).await?);
        }
        assert!(dial(1).await.is_err());
        let other = dial(2).await?;
        held.pop();
        held.push(dial(1).await?);
        connections.disconnect(NodeId([1; 16]));
        assert!(held.iter().all(|slot| slot.0.close.is_cancelled()) && !other.0.close.is_cancelled());
        Ok(())
    }
}
