//! Who holds each name, machine and mesh address, so that an admission need not look at every record.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use cairn_model::{Addresses, MachineId, NodeId, NodeName, Ranges, Record};

#[derive(Default)]
pub struct Index {
    names: BTreeSet<(NodeName, NodeId)>,
    machines: BTreeSet<(MachineId, NodeId)>,
    /// Each with its node, or with none if it is held back after a removal.
    addresses: BTreeSet<(u32, Option<NodeId>)>,
    /// Each free address that follows a taken one.
    gaps: BTreeSet<u32>,
}

impl Index {
    /// Notes that the record of `id` has come, or gone.
    pub fn set(&mut self, id: NodeId, record: &Record, present: bool) {
        mark(&mut self.names, (record.name.clone(), id), present);
        if let Some(node) = &record.node {
            mark(&mut self.machines, (node.machine, id), present);
        }
        self.set_address(record.addresses.mesh, Some(id), present);
    }

    /// Notes that a node, or else a hold, has taken an address or given it up.
    pub fn set_address(&mut self, address: Ipv4Addr, node: Option<NodeId>, present: bool) {
        let address = address.to_bits();
        mark(&mut self.addresses, (address, node), present);
        for address in [address, address.wrapping_add(1)] {
            let is_gap = self.is_taken(address.wrapping_sub(1)) && !self.is_taken(address);
            mark(&mut self.gaps, address, is_gap);
        }
    }

    pub fn named(&self, name: &NodeName) -> Vec<NodeId> {
        holders(&self.names, name.clone())
    }

    pub fn on_machine(&self, machine: MachineId) -> Vec<NodeId> {
        holders(&self.machines, machine)
    }

    /// The lowest addresses that neither a record nor a hold has.
    pub fn lowest_free(&self, ranges: &Ranges) -> Option<Addresses> {
        let first = ranges.addresses(0)?.mesh.to_bits();
        let free = if self.is_taken(first) { *self.gaps.range(first..).next()? } else { first };
        ranges.addresses(free - first)
    }

    fn is_taken(&self, address: u32) -> bool {
        self.addresses.range((address, None)..).next().is_some_and(|(first, _)| *first == address)
    }
}

fn mark<T: Ord>(set: &mut BTreeSet<T>, value: T, present: bool) {
    if present {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}

fn holders<K: Ord + Clone>(set: &BTreeSet<(K, NodeId)>, key: K) -> Vec<NodeId> {
    set.range((key.clone(), NodeId([0; 16]))..=(key, NodeId([u8::MAX; 16]))).map(|(_, id)| *id).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::View;
    use super::super::view::Entry;
    use super::super::view::tests::record;
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each write gives a node the name and addresses of some slot, which another may have too, or deletes it.
        #[test]
        fn the_index_agrees_with_a_search(writes in prop::collection::vec((0..12_u32, prop::option::of(0..5_u32)), 1..80)) {
            let ranges = Ranges { pods: "10.32.0.0/22".parse().unwrap(), ..Ranges::default() };
            let (mut view, name) = (View::default(), record(0).name);
            for (node, slot) in writes {
                let id = record(node).id;
                view.apply(1, Entry::Record(id, slot.map(|slot| Arc::new(Record { id, ..record(slot) }))));
                let is_free = |free: &Addresses| view.records.values().all(|held| held.addresses.mesh != free.mesh);
                let lowest = (0..).map_while(|slot| ranges.addresses(slot)).find(is_free);
                prop_assert_eq!(view.index.lowest_free(&ranges), lowest);
                let named: Vec<_> = view.records.values().filter(|held| held.name == name).map(|held| held.id).collect();
                prop_assert_eq!(view.index.named(&name), named);
            }
        }
    }
}
