//! What one node's pods may do, in addresses and ports.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use cairn_api as api;

use super::addresses::Addresses;

/// Grants and address ranges in one message, which then stays well under [`api::MAX_REPLY_BYTES`].
const MAX_ENTRIES: usize = 1 << 20;

#[derive(Default, PartialEq)]
pub struct NodeRules(pub(super) Vec<PodRules>);

#[derive(PartialEq)]
pub(super) struct PodRules {
    pub uid: String,
    pub address: Option<Ipv4Addr>,
    /// `None` where no policy isolates the pod.
    pub ingress: Option<Vec<Grant>>,
    pub egress: Option<Vec<Grant>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Grant {
    /// Equal sets are one and the same.
    pub peers: Arc<Addresses>,
    /// 0 for every protocol, and then the ports mean nothing.
    pub protocol: u8,
    pub first: u16,
    pub last: u16,
}

impl Grant {
    pub fn every_port(peers: Arc<Addresses>) -> Self {
        Self { peers, protocol: 0, first: 0, last: 0 }
    }
}

impl NodeRules {
    /// A filter that does not fit allows nothing. The smallest go first, so that one tenant cannot crowd out the others.
    pub fn message(&self) -> api::NetworkRules {
        let mut pods: Vec<_> = self.0.iter().collect();
        pods.sort_by_cached_key(|pod| {
            let grants = pod.ingress.iter().chain(&pod.egress).flatten();
            grants.map(|grant| 1 + grant.peers.ranges().len()).sum::<usize>()
        });
        let mut encoder = Encoder::default();
        let pods = pods.into_iter().map(|pod| api::PodRules {
            uid: pod.uid.clone(),
            address: pod.address.map_or(0, Ipv4Addr::to_bits),
            ingress: pod.ingress.as_ref().map(|grants| encoder.filter(&pod.uid, grants)),
            egress: pod.egress.as_ref().map(|grants| encoder.filter(&pod.uid, grants)),
        });
        let pods = pods.collect();
        api::NetworkRules { pods, sets: encoder.sets }
    }
}

#[derive(Default)]
struct Encoder {
    sets: Vec<api::AddressSet>,
    indexes: HashMap<*const Addresses, u32>,
    entries: usize,
}

impl Encoder {
    fn filter(&mut self, uid: &str, grants: &[Grant]) -> api::Filter {
        let grants: Option<_> = grants.iter().map(|grant| self.grant(grant)).collect();
        if grants.is_none() {
            tracing::warn!("closing the pod with UID {uid}: its node has too many rules; simplify its NetworkPolicies");
        }
        api::Filter { grants: grants.unwrap_or_default() }
    }

    fn grant(&mut self, &Grant { ref peers, protocol, first, last }: &Grant) -> Option<api::Grant> {
        let is_new = !self.indexes.contains_key(&Arc::as_ptr(peers));
        let entries = self.entries + 1 + if is_new { peers.ranges().len() } else { 0 };
        self.entries = (entries <= MAX_ENTRIES).then_some(entries)?;
        let index = self.indexes.entry(Arc::as_ptr(peers)).or_insert_with(|| {
            let bounds = peers.ranges().iter().flat_map(|(first, last)| [*first, *last]);
            self.sets.push(api::AddressSet { bounds: bounds.collect() });
            self.sets.len() as u32 - 1
        });
        Some(api::Grant { peers: *index, protocol: protocol.into(), first_port: first.into(), last_port: last.into() })
    }
}
