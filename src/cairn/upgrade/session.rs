//! Calls to the cluster and to its nodes, any of which may be rebooting.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_api::upgrade_client::UpgradeClient;
use cairn_attest::Policy;
use cairn_channel::{self as channel, Error, Expect, Unreachable};
use cairn_model::changes::Change;
use cairn_model::{Endpoint, Phase, Record};
use futures::StreamExt;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::Arguments;
use crate::cluster::{CALL_LIMIT, Cluster};
use crate::context::Context;
use crate::direct::{persist, reply};
use crate::policy;
use crate::recover::{self, Terms};
use crate::workspace::{Contact, Owner, POLICY_FILE, edit};

const NODES_AT_ONCE: usize = 32;
/// In seconds. Enough for a reboot, and all that a silent worker can hold up the others.
const WORKER_PATIENCE: u32 = 300;

pub struct Session<'a> {
    pub cluster: Cluster,
    pub owner: Owner,
    pub context: &'a Context,
    pub arguments: &'a Arguments,
    has_refused: Cell<bool>,
}

pub struct Survey {
    pub nodes: Vec<Node>,
    /// The nodes that are joining, or wait for approval after a restore.
    pub outsiders: Vec<Record>,
    pub etcd: Vec<api::EtcdMember>,
}

pub struct Node {
    pub record: Record,
    pub endpoint: Endpoint,
    /// An earlier command began with it and did not finish.
    pub held: bool,
    pub slots: Result<api::GetSlotsResponse, Error>,
}

impl<'a> Session<'a> {
    pub fn open(arguments: &'a Arguments, context: &'a Context) -> Result<Self> {
        let cluster = Cluster::open(context)?;
        let owner = cluster.workspace.owner()?;
        Ok(Self { cluster, owner, context, arguments, has_refused: Cell::new(false) })
    }

    /// Asks every member for its slots. It waits for those that an earlier command left rebooting.
    pub async fn survey(&self) -> Result<Survey> {
        self.context.output.step("Asking the cluster and its nodes");
        let has_said = Cell::new(false);
        let overview = persist(self.patience(), async || {
            let overview = self.cluster.overview().await.and_then(|overview| match overview.report.quorum {
                true => Ok(overview),
                false => Err(Unreachable("etcd has no quorum; see `cairn status`".into()).into()),
            });
            if let Err(error) = &overview {
                if !has_said.replace(true) {
                    self.context.output.step(format!("Waiting for the cluster: {error:#}"));
                }
                self.unlock(None).await;
            }
            overview
        });
        let overview = overview.await?;
        let request = api::GetRolloutRequest {};
        let held = self.ask(CALL_LIMIT, async |mut client| client.get_rollout(request).await).await?.held;

        let contacts = self.cluster.workspace.contacts()?.nodes;
        let known: HashMap<_, _> = contacts.iter().rev().map(|contact| (contact.id, &contact.endpoint)).collect();
        let staying = overview.records.into_iter().filter(|it| it.node.is_some() && it.phase != Phase::Leaving);
        let (members, outsiders): (Vec<_>, Vec<_>) = staying.partition(|record| record.phase == Phase::Member);
        let asked = members.into_iter().filter_map(|record| {
            let endpoint = known.get(&record.id).copied().cloned().or_else(|| record.agent())?;
            let held = held.contains(&record.name.to_string());
            Some(async move {
                let patience = match (held, record.is_control_plane()) {
                    (false, _) => 0,
                    (true, true) => self.patience(),
                    (true, false) => self.patience().min(WORKER_PATIENCE),
                };
                let slots = persist(patience, async || self.slots(&record, &endpoint).await).await;
                Node { record, endpoint, held, slots }
            })
        });
        let nodes = futures::stream::iter(asked).buffered(NODES_AT_ONCE).collect().await;
        Ok(Survey { nodes, outsiders, etcd: overview.report.etcd })
    }

    /// Calls a control plane, and waits for one that can serve the call.
    pub async fn ask<T>(
        &self,
        limit: Duration,
        rpc: impl AsyncFn(UpgradeClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let rpc = &rpc;
        persist(self.patience(), async || self.cluster.call_within(limit, UpgradeClient::new, rpc).await).await
    }

    /// A node that is locked has no certificate, so every failure is worth a retry.
    pub async fn dial(&self, record: &Record, endpoint: &Endpoint) -> Result<UpgradeClient<Channel>, Error> {
        let dialled = channel::dial_member(endpoint, &self.owner.credentials, Expect::Node(record.id)).await;
        if dialled.is_err() && record.is_control_plane() {
            self.unlock(Some(record)).await;
        }
        Ok(UpgradeClient::new(dialled.map_err(|error| Unreachable(format!("{error:#}")))?))
    }

    pub async fn slots(&self, record: &Record, endpoint: &Endpoint) -> Result<api::GetSlotsResponse, Error> {
        let mut client = self.dial(record, endpoint).await?;
        reply(client.get_slots(api::GetSlotsRequest {})).await
    }

    /// Has the control planes try a policy, and shows how it differs from theirs: by the owner's own edits too.
    pub async fn preview(&self, wanted: &Policy) -> Result<()> {
        let checked = persist(self.patience(), async || policy::send(&self.cluster, wanted, true).await).await?;
        policy::warn(&checked, self.context);
        let changes: Vec<Change> = checked.changes.into_iter().map(Into::into).collect();
        if !changes.is_empty() {
            self.context.output.note(policy::listed(POLICY_FILE, &changes).trim_end());
        }
        Ok(())
    }

    /// Puts a policy in the workspace, and leaves the cluster as it is.
    pub fn save_policy(&self, wanted: &Policy) -> Result<()> {
        edit(&self.cluster.workspace.path(POLICY_FILE), Policy::parse, |written| written.clone_from(wanted))
    }

    /// Puts a policy in force, and leaves the workspace as it is.
    pub async fn send_policy(&self, wanted: &Policy) -> Result<()> {
        persist(self.patience(), async || policy::send(&self.cluster, wanted, false).await).await?;
        Ok(())
    }

    /// Does what `cairn recover` would. If that fails, the node is down, or is about to go back to its old slot.
    async fn unlock(&self, record: Option<&Record>) {
        // Where there are several, another control plane unlocks it.
        let [Contact { endpoint, .. }] = &self.cluster.control_planes[..] else { return };
        if self.arguments.dry_run {
            return;
        }
        let admitted = record.and_then(|record| record.node.as_ref()).map(|node| node.assurance);
        // Waiting does not mend a refusal, so the owner must hear of it.
        if let Ok(terms) = Terms::of(&self.cluster.workspace, &self.owner, admitted)
            && let Err(Error::Refused(refusal)) = recover::unlock(endpoint, 0, &terms).await
            && !self.has_refused.replace(true)
        {
            self.context.output.note(format_args!("{endpoint} stays locked: {refusal:#}"));
        }
    }

    pub fn patience(&self) -> u32 {
        if self.arguments.dry_run { 0 } else { self.arguments.wait }
    }
}
