//! From a node's rules to nftables. Nothing but numbers gets into the script.
//!
//! A packet costs the same however many rules there are: a map finds its pod by the link, another map its port, and a
//! set its peer. Sets are anonymous and chains are numbered, so flushing the table leaves only empty chains for the
//! next script to fill. Deleting the table instead would unhook it, and lose packets at each change.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;

use cairn_api as api;
use cairn_host::net::attachments::Attachment;
use cairn_host::net::cni::POD_LINK_PREFIX;

use super::addresses::Addresses;

pub const TABLE: &str = "ip cairn_policy";
const HOOKS: &str = include_str!("hooks.nft");
const HOOKED_CHAINS: [&str; 4] = ["to_node", "from_pod", "to_pod", "allowed"];
const PROTOCOLS: [u32; 3] = [6, 17, 132];
/// Address and port ranges that one script may hold. Overlapping port ranges multiply those of a message.
const MAX_WORK: usize = 1 << 19;
/// So many comparisons of ports count as much as a range.
const COMPARISONS_FOR_A_RANGE: usize = 256;

/// The script that sets up the hooks, and leaves the pods that have rules as they are.
pub(super) fn hooks() -> String {
    let emptied = HOOKED_CHAINS.map(|chain| format!("flush chain {TABLE} {chain}\n")).concat();
    // Only a chain that exists can be flushed, so they are declared twice.
    [definitions(), table(HOOKS), emptied, table(HOOKS)].concat()
}

/// The script that replaces all rules in one transaction. A pod passes traffic only if it is in both arguments.
pub fn compile(rules: &api::NetworkRules, attachments: &[Attachment]) -> String {
    let mut compiler = Compiler { sets: &rules.sets, chains: HashMap::new(), peers: HashMap::new(), work: 0 };
    let (mut egress, mut ingress, mut newest) = (Vec::new(), Vec::new(), 0);
    for pod in &rules.pods {
        for attached in attachments.iter().filter(|attached| attached.uid == pod.uid) {
            // Other nodes would take this pod for the one that had its address before.
            if rules.pods.iter().any(|other| other.address == attached.address.to_bits() && other.uid != pod.uid) {
                continue;
            }
            let link = attached.link;
            egress.push(format!("{link} : {}", compiler.verdict(attached, "daddr", pod.egress.as_ref())));
            ingress.push(format!("{link} : {}", compiler.verdict(attached, "saddr", pod.ingress.as_ref())));
            newest = newest.max(link);
        }
    }
    let mut chains: Vec<_> = compiler.chains.into_iter().map(|(rules, number)| (number, rules)).collect();
    chains.sort();
    let chains: String = chains.into_iter().map(|(number, rules)| chain(&format!("c{number}"), &rules)).collect();
    let stamp = chain("stamp", &format!("ct mark set {newest}\n"));
    let entries = chain("egress", &lookup("iif", &egress)) + &chain("ingress", &lookup("oif", &ingress));
    let (declared, filled) = (table(&format!("{HOOKS}{chains}")), table(&(stamp + &entries)));
    format!("{}add table {TABLE}\nflush table {TABLE}\n{declared}{filled}", definitions())
}

struct Compiler<'a> {
    sets: &'a [api::AddressSet],
    /// Each chain's number, by its rules.
    chains: HashMap<String, usize>,
    /// The number of the chain that accepts a union of sets in one field of the header.
    peers: HashMap<(&'static str, BTreeSet<u32>), usize>,
    work: usize,
}

impl Compiler<'_> {
    /// `peer` is the field of the header that holds the other end's address.
    fn verdict(&mut self, pod: &Attachment, peer: &'static str, filter: Option<&api::Filter>) -> String {
        let Some(filter) = filter else { return "accept".into() };
        let granted = self.granted(peer, &filter.grants).unwrap_or_else(|| {
            tracing::warn!("closing the pod at {}: too many rules; simplify its NetworkPolicies", pod.address);
            String::new()
        });
        // Each flow is stamped with the newest link, and links are numbered upwards. So a flow with a lower mark was
        // an earlier pod's. Only answers pass unjudged: the caller's packets meet today's rules, whatever is tracked.
        let Attachment { link, address, .. } = pod;
        let own_flows =
            format!("ct mark >= {link} ct direction reply accept\nct mark >= {link} ct state related accept");
        format!("goto c{}", self.chain(format!("{own_flows}\nip {peer} {address} accept\n{granted}")))
    }

    fn granted(&mut self, peer: &'static str, grants: &[api::Grant]) -> Option<String> {
        let of = |protocol| grants.iter().filter(move |grant| grant.protocol == protocol);
        let (mut rules, on_any_port) = (String::new(), of(0).map(|grant| grant.peers).collect::<BTreeSet<_>>());
        if !on_any_port.is_empty() {
            rules += &format!("jump c{}\n", self.peers(peer, on_any_port)?);
        }
        for protocol in PROTOCOLS {
            // A map's ranges may not overlap, so they are cut wherever a grant starts or ends.
            let grants: Vec<_> = of(protocol).filter(|grant| grant.last_port <= u32::from(u16::MAX)).collect();
            let cuts: BTreeSet<_> = grants.iter().flat_map(|grant| [grant.first_port, grant.last_port + 1]).collect();
            self.spend(cuts.len() + cuts.len().saturating_mul(grants.len()) / COMPARISONS_FOR_A_RANGE)?;
            let mut entries = Vec::new();
            for (first, next) in cuts.iter().zip(cuts.iter().skip(1)) {
                let covering = grants.iter().filter(|grant| (grant.first_port..=grant.last_port).contains(first));
                let sets: BTreeSet<_> = covering.map(|grant| grant.peers).collect();
                if !sets.is_empty() {
                    entries.push(format!("{} : goto c{}", span(*first, next - 1), self.peers(peer, sets)?));
                }
            }
            rules += &lookup(&format!("meta l4proto {protocol} th dport"), &entries);
        }
        Some(rules)
    }

    fn peers(&mut self, peer: &'static str, sets: BTreeSet<u32>) -> Option<usize> {
        let (all, key) = (self.sets, (peer, sets));
        if let Some(number) = self.peers.get(&key) {
            return Some(*number);
        }
        let sets = key.1.iter().filter_map(|index| all.get(*index as usize));
        self.spend(sets.clone().map(|set| 1 + set.bounds.len() / 2).sum())?;
        let union: Addresses =
            sets.flat_map(|set| set.bounds.as_chunks().0).map(|[first, last]| (*first, *last)).collect();
        let ranges = union.ranges().iter().map(|(first, last)| span(Ipv4Addr::from(*first), Ipv4Addr::from(*last)));
        let ranges = ranges.collect::<Vec<_>>().join(", ");
        let rule = if ranges.is_empty() { String::new() } else { format!("ip {peer} {{ {ranges} }} accept\n") };
        let number = self.chain(rule);
        self.peers.insert(key, number);
        Some(number)
    }

    fn chain(&mut self, rules: String) -> usize {
        let next = self.chains.len();
        *self.chains.entry(rules).or_insert(next)
    }

    fn spend(&mut self, work: usize) -> Option<()> {
        self.work = Some(self.work.saturating_add(work)).filter(|total| *total <= MAX_WORK)?;
        Some(())
    }
}

fn definitions() -> String {
    format!("define pod_links = \"{POD_LINK_PREFIX}*\"\n")
}

fn table(chains: &str) -> String {
    format!("table {TABLE} {{\n{chains}}}\n")
}

fn chain(name: &str, rules: &str) -> String {
    format!("chain {name} {{\n{rules}}}\n")
}

fn lookup(key: &str, entries: &[String]) -> String {
    if entries.is_empty() { String::new() } else { format!("{key} vmap {{ {} }}\n", entries.join(", ")) }
}

fn span<T: PartialEq + std::fmt::Display>(first: T, last: T) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}
