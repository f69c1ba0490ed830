//! Keeps etcd's members equal to the registry's control planes, one change at a time and never at the cost of quorum.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use cairn_model::{Phase, Record, ports};
use etcd_client::{Client, MemberAddOptions};
use futures::future::join_all;
use tonic::Status;

use super::etcd::Etcd;
use super::{Store, Term, membership};

#[derive(Clone, Debug)]
pub struct Member {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    /// Its mesh address. A member that Cairn did not add may have none.
    pub address: Option<Ipv4Addr>,
    pub learner: bool,
    /// False until it was probed.
    pub reachable: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Change {
    AddLearner(Ipv4Addr),
    Promote(u64),
    Remove(u64),
}

impl Member {
    pub fn is(&self, record: &Record) -> bool {
        self.address == Some(record.addresses.mesh)
    }
}

pub fn peer_url(address: Ipv4Addr) -> String {
    format!("https://{address}:{}", ports::ETCD_PEER)
}

impl Etcd {
    /// The members, as the one behind `client` knows them.
    pub async fn members(&self, client: &Client) -> Result<Vec<Member>, Status> {
        let list = self.call(client.cluster_client().member_list()).await?;
        let address = |url: &String| Some(*url.strip_prefix("https://")?.parse::<SocketAddrV4>().ok()?.ip());
        let members = list.members().iter().map(|member| Member {
            id: member.id(),
            name: member.name().to_owned(),
            address: member.peer_urls().iter().find_map(address),
            learner: member.is_learner(),
            reachable: false,
        });
        Ok(members.collect())
    }

    async fn probe(&self, members: &mut [Member]) {
        let answers = async |address| self.call(self.client(address).await?.status()).await;
        let probes = members.iter_mut().map(|member| async {
            if let Some(address) = member.address {
                member.reachable = answers(address).await.is_ok();
            }
        });
        join_all(probes).await;
    }
}

impl Store {
    /// etcd's members, each asked whether it is there.
    pub async fn etcd_members(&self) -> Result<Vec<Member>, Status> {
        let mut members = self.etcd.members(&self.client).await?;
        self.etcd.probe(&mut members).await;
        Ok(members)
    }

    /// Fails if etcd would lose quorum without this control plane.
    pub async fn check_spare(&self, record: &Record) -> Result<(), Status> {
        let mut members = self.etcd_members().await?;
        // Those on their way out are no help.
        for leaving in self.view().control_planes().filter(|other| !other.is_live()) {
            members.retain(|member| !member.is(leaving));
        }
        if members.iter().any(|member| member.is(record) && !is_spare(member, &members)) {
            return Err(Status::failed_precondition(format!(
                "etcd would lose quorum without {}; first bring back or remove the control plane that is down",
                record.name
            )));
        }
        Ok(())
    }

    pub async fn is_in_etcd(&self, record: &Record) -> Result<bool, Status> {
        Ok(self.etcd.members(&self.client).await?.iter().any(|member| member.is(record)))
    }

    /// Makes the next change, if one is due. etcd refuses it while a learner lags or a link is new.
    pub async fn reconcile_etcd(&self, term: &Term) -> Result<(), Status> {
        let mut members = self.etcd.members(&self.client).await?;
        // After the list, so that no member is newer than the records.
        self.catch_up().await?;
        let planes = self.records(|record| record.is_control_plane() && record.is_live());
        let settled = |member: &Member| !member.learner && planes.iter().any(|record| member.is(record));
        if members.len() == planes.len() && members.iter().all(settled) {
            return Ok(());
        }
        self.etcd.probe(&mut members).await;
        // It was healthy when it was added. Waiting for its deadline would expire those in line behind it, too.
        let is_dead_learner = |record: &&Arc<Record>| {
            !record.healthy && members.iter().any(|member| member.is(record) && member.learner && !member.reachable)
        };
        if let Some(dead) = planes.iter().find(is_dead_learner) {
            return self.transact(Some(term), |view, writes| membership::dismiss(dead.id, view, writes)).await;
        }
        let Some(change) = plan(&planes, &members) else { return Ok(()) };
        self.confirm(term).await?;
        let mut cluster = self.client.cluster_client();
        match change {
            Change::AddLearner(address) => {
                let options = MemberAddOptions::new().with_is_learner();
                self.etcd.call(cluster.member_add([peer_url(address)], Some(options))).await?;
            }
            Change::Promote(id) => drop(self.etcd.call(cluster.member_promote(id)).await?),
            Change::Remove(id) => drop(self.etcd.call(cluster.member_remove(id)).await?),
        }
        tracing::info!("changed etcd's members: {change:?}");
        Ok(())
    }
}

fn plan(planes: &[Arc<Record>], members: &[Member]) -> Option<Change> {
    let record_of = |member: &Member| planes.iter().find(|record| member.is(record));
    if let Some(stray) = members.iter().find(|member| record_of(member).is_none() && is_spare(member, members)) {
        return Some(Change::Remove(stray.id));
    }
    if let Some(learner) = members.iter().find(|member| member.learner) {
        return learner.reachable.then_some(Change::Promote(learner.id));
    }
    let next = planes.iter().filter(|record| record.healthy && !members.iter().any(|member| member.is(record)));
    let first = next.filter_map(|record| match record.phase {
        Phase::Joining { deadline } => Some((deadline, record.addresses.mesh)),
        _ => None,
    });
    first.min().map(|(_, address)| Change::AddLearner(address))
}

/// Whether the other voters that answer are a majority of the other voters.
fn is_spare(member: &Member, members: &[Member]) -> bool {
    let others = members.iter().filter(|other| !other.learner && other.id != member.id);
    member.learner || 2 * others.clone().filter(|other| other.reachable).count() > others.count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::view::tests::record;
    use super::*;

    fn has_quorum(members: &[Member]) -> bool {
        let (up, down): (Vec<_>, Vec<_>) =
            members.iter().filter(|member| !member.learner).partition(|member| member.reachable);
        up.len() > down.len()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Each step gives six machines a record or none, and power or none. Then the leader makes one change.
        #[test]
        fn no_change_costs_quorum_or_adds_a_second_learner(steps in prop::collection::vec(any::<[(bool, bool); 6]>(), 1..60)) {
            let address = |slot: u64| record(slot as u32).addresses.mesh;
            let member = |id, learner| Member { id, name: String::new(), address: Some(address(id)), learner, reachable: false };
            let mut members: Vec<_> = (0..3).map(|id| member(id, false)).collect();
            for machines in steps {
                members.iter_mut().for_each(|member| member.reachable = machines[member.id as usize].1);
                if !has_quorum(&members) {
                    continue;
                }
                let recorded = (0..).zip(machines).filter(|(_, (recorded, _))| *recorded);
                let planes: Vec<_> = recorded.map(|(slot, (_, healthy))| Arc::new(Record { healthy, ..record(slot) })).collect();
                match plan(&planes, &members) {
                    Some(Change::AddLearner(new)) => {
                        prop_assert!(members.iter().all(|member| member.address != Some(new)));
                        members.push(member((0..6).find(|slot| address(*slot) == new).unwrap(), true));
                    }
                    Some(Change::Promote(id)) => members.iter_mut().for_each(|member| member.learner &= member.id != id),
                    Some(Change::Remove(id)) => {
                        prop_assert!(!machines[id as usize].0, "a control plane was removed");
                        members.retain(|member| member.id != id);
                    }
                    None => {}
                }
                prop_assert!(has_quorum(&members), "{members:?}");
                prop_assert!(members.iter().filter(|member| member.learner).count() <= 1);
            }
        }
    }
}
