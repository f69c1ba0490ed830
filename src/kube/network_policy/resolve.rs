//! From selectors and port names to addresses and numbers, for every node at once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::addresses::Addresses;
use super::objects::{Cluster, Endpoint};
use super::rules::{Grant, NodeRules, PodRules};

/// For all pods of a namespace. Policies multiply with pods, so a few large ones could fill a control plane's memory.
const MAX_GRANTS: usize = 1 << 21;

/// Each node's pod range, by the node's name, as the registry has it.
pub type PodRanges = HashMap<String, Ipv4Net>;

#[derive(Default)]
pub struct Resolved {
    nodes: HashMap<String, Arc<NodeRules>>,
    sets: HashSet<Arc<Addresses>>,
    /// The namespaces that have reached [`MAX_GRANTS`].
    full: HashSet<String>,
}

impl Resolved {
    /// The sets that `previous` has already are shared with it, which makes comparing the two quick.
    pub fn new(cluster: &Cluster, ranges: &PodRanges, previous: &Self) -> Self {
        let mut resolver = Resolver { cluster, ranges, previous, sets: HashSet::new(), peers: HashMap::new() };
        let has_policies = cluster.namespaces.values().any(|space| !space.policies.is_empty());
        let (mut nodes, mut full) = (HashMap::<&str, NodeRules>::new(), HashSet::new());
        for (namespace, space) in &cluster.namespaces {
            let policies: Vec<_> = space.policies.values().map(|spec| resolver.policy(namespace, spec)).collect();
            let mut room = MAX_GRANTS;
            for pod in space.pods.values() {
                let address = resolver.address(pod).filter(|_| has_policies);
                let mut rules = PodRules { uid: pod.uid.clone(), address, ingress: None, egress: None };
                for policy in policies.iter().filter(|policy| selects(&policy.subjects, &pod.labels)) {
                    if let Some(permits) = &policy.ingress {
                        isolate(&mut rules.ingress, permits.iter().flat_map(|permit| permit.to(pod)), &mut room);
                    }
                    if let Some(grants) = &policy.egress {
                        isolate(&mut rules.egress, grants.iter().cloned(), &mut room);
                    }
                }
                nodes.entry(&pod.node).or_default().0.push(rules);
            }
            if room == 0 && full.insert(namespace.clone()) && !previous.full.contains(namespace) {
                tracing::warn!("closing pods in {namespace}: it has too many rules; simplify its NetworkPolicies");
            }
        }
        let nodes = nodes.into_iter().map(|(name, rules)| (name.to_owned(), Arc::new(rules))).collect();
        Self { nodes, sets: resolver.sets, full }
    }

    pub fn node(&self, name: &str) -> Arc<NodeRules> {
        self.nodes.get(name).cloned().unwrap_or_default()
    }
}

struct Policy<'a> {
    subjects: Option<Selector>,
    /// `None` for a direction that the policy does not isolate.
    ingress: Option<Vec<Permit<'a>>>,
    egress: Option<Vec<Grant>>,
}

/// One port of one rule. What a port's name means depends on the pod that is called.
enum Permit<'a> {
    Numbered(Grant),
    Named { peers: Arc<Addresses>, protocol: u8, name: &'a str },
}

impl<'a> Permit<'a> {
    fn new(peers: Arc<Addresses>, port: &'a NetworkPolicyPort) -> Option<Self> {
        let protocol = protocol_number(port.protocol.as_deref())?;
        let (first, last) = match &port.port {
            None => (0, u16::MAX.into()),
            Some(IntOrString::Int(first)) => (*first, port.end_port.unwrap_or(*first)),
            Some(IntOrString::String(name)) => return Some(Self::Named { peers, protocol, name }),
        };
        Some(Self::Numbered(Grant { peers, protocol, first: first.try_into().ok()?, last: last.try_into().ok()? }))
    }

    fn to(&self, pod: &Endpoint) -> Vec<Grant> {
        match self {
            Self::Numbered(grant) => vec![grant.clone()],
            Self::Named { peers, protocol, name } => {
                numbers(pod, *protocol, name).map(|number| single(peers.clone(), *protocol, number)).collect()
            }
        }
    }
}

struct Resolver<'a> {
    cluster: &'a Cluster,
    ranges: &'a PodRanges,
    previous: &'a Resolved,
    sets: HashSet<Arc<Addresses>>,
    /// By the namespace, where it matters, and the peers as text. Many namespaces have the same rules.
    peers: HashMap<(Option<&'a str>, String), Arc<Addresses>>,
}

impl<'a> Resolver<'a> {
    fn policy(&mut self, namespace: &'a str, spec: &'a NetworkPolicySpec) -> Policy<'a> {
        let (ingress, egress) = (listed(&spec.ingress), listed(&spec.egress));
        let [isolates_ingress, isolates_egress] = match listed(&spec.policy_types) {
            [] => [true, !egress.is_empty()],
            types => ["Ingress", "Egress"].map(|direction| types.iter().any(|named| named == direction)),
        };
        let ingress = isolates_ingress.then(|| {
            ingress.iter().flat_map(|rule| self.permits(namespace, listed(&rule.from), listed(&rule.ports))).collect()
        });
        let egress = isolates_egress.then(|| {
            let permits = egress.iter().flat_map(|rule| self.permits(namespace, listed(&rule.to), listed(&rule.ports)));
            let permits: Vec<_> = permits.collect();
            permits.into_iter().flat_map(|permit| self.outward(permit)).collect()
        });
        Policy { subjects: selector(&spec.pod_selector), ingress, egress }
    }

    fn permits(
        &mut self,
        namespace: &'a str,
        peers: &[NetworkPolicyPeer],
        ports: &'a [NetworkPolicyPort],
    ) -> Vec<Permit<'a>> {
        let peers = self.peers(namespace, peers);
        match ports {
            [] => vec![Permit::Numbered(Grant::every_port(peers))],
            ports => ports.iter().filter_map(|port| Permit::new(peers.clone(), port)).collect(),
        }
    }

    /// A name stands for each peer's own port of that name.
    fn outward(&mut self, permit: Permit) -> Vec<Grant> {
        let (peers, protocol, name) = match permit {
            Permit::Numbered(grant) => return vec![grant],
            Permit::Named { peers, protocol, name } => (peers, protocol, name),
        };
        let mut by_number = BTreeMap::<u16, Vec<_>>::new();
        for pod in self.cluster.namespaces.values().flat_map(|space| space.pods.values()) {
            for number in numbers(pod, protocol, name) {
                let address = self.address(pod).map(Ipv4Addr::to_bits).filter(|address| peers.contains(*address));
                address.inspect(|address| by_number.entry(number).or_default().push((*address, *address)));
            }
        }
        let grant = |(number, pods)| single(self.share(Addresses::from_iter(pods)), protocol, number);
        by_number.into_iter().map(grant).collect()
    }

    fn peers(&mut self, namespace: &'a str, peers: &[NetworkPolicyPeer]) -> Arc<Addresses> {
        let is_local = |peer: &NetworkPolicyPeer| peer.pod_selector.is_some() && peer.namespace_selector.is_none();
        let key = (peers.iter().any(is_local).then_some(namespace), format!("{peers:?}"));
        if let Some(known) = self.peers.get(&key) {
            return known.clone();
        }
        let addresses = match peers {
            [] => Addresses::all(),
            peers => peers.iter().flat_map(|peer| self.peer(namespace, peer)).collect(),
        };
        let addresses = self.share(addresses);
        self.peers.insert(key, addresses.clone());
        addresses
    }

    fn peer(&self, namespace: &str, peer: &NetworkPolicyPeer) -> Vec<(u32, u32)> {
        let all = &self.cluster.namespaces;
        let [of_spaces, of_pods] = [&peer.namespace_selector, &peer.pod_selector].map(selector);
        let spaces: Vec<_> = match (&peer.ip_block, &peer.namespace_selector, &peer.pod_selector) {
            (Some(block), ..) => return Addresses::of_block(block).ranges().into(),
            (None, Some(_), _) => all
                .values()
                .filter(|space| space.labels.as_ref().is_some_and(|labels| selects(&of_spaces, labels)))
                .collect(),
            (None, None, Some(_)) => all.get(namespace).into_iter().collect(),
            // A later release's kind of peer.
            (None, None, None) => Vec::new(),
        };
        let pods = spaces.into_iter().flat_map(|space| space.pods.values());
        let chosen = pods.filter(|pod| selects(&of_pods, &pod.labels));
        chosen.filter_map(|pod| self.address(pod)).map(|address| (address.to_bits(), address.to_bits())).collect()
    }

    /// A kubelet can state any address, and speaks only for its node's range.
    fn address(&self, pod: &Endpoint) -> Option<Ipv4Addr> {
        pod.address.filter(|address| self.ranges.get(&pod.node).is_some_and(|range| range.contains(address)))
    }

    fn share(&mut self, addresses: Addresses) -> Arc<Addresses> {
        let known = self.sets.get(&addresses).or_else(|| self.previous.sets.get(&addresses)).cloned();
        let shared = known.unwrap_or_else(|| Arc::new(addresses));
        self.sets.insert(shared.clone());
        shared
    }
}

/// What does not fit is not allowed.
fn isolate(filter: &mut Option<Vec<Grant>>, grants: impl Iterator<Item = Grant>, room: &mut usize) {
    let filter = filter.get_or_insert_default();
    let before = filter.len();
    filter.extend(grants.take(*room));
    *room -= filter.len() - before;
}

/// An absent selector is an empty one, which selects everything. One that an API server refuses gives `None`.
fn selector(written: &Option<LabelSelector>) -> Option<Selector> {
    written.clone().unwrap_or_default().try_into().ok()
}

fn selects(selector: &Option<Selector>, labels: &BTreeMap<String, String>) -> bool {
    selector.as_ref().is_some_and(|selector| selector.matches(labels))
}

fn listed<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}

fn single(peers: Arc<Addresses>, protocol: u8, port: u16) -> Grant {
    Grant { peers, protocol, first: port, last: port }
}

fn numbers(pod: &Endpoint, protocol: u8, name: &str) -> impl Iterator<Item = u16> {
    let named = pod.named_ports.iter().filter(move |port| port.name.as_deref() == Some(name));
    let matching = named.filter(move |port| protocol_number(port.protocol.as_deref()) == Some(protocol));
    matching.filter_map(|port| port.container_port.try_into().ok())
}

fn protocol_number(name: Option<&str>) -> Option<u8> {
    match name {
        None | Some("TCP") => Some(6),
        Some("UDP") => Some(17),
        Some("SCTP") => Some(132),
        Some(_) => None,
    }
}
