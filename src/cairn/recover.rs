//! `cairn recover`: unlocks control planes from the workspace, and tells them where the others are.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use cairn_api as api;
use cairn_attest::{AttestationResult, Refusal, refusal, refuse};
use cairn_channel::{Error, Unreachable};
use cairn_model::{Assurance, Endpoint, Identity, Invalid, JoinConfig, NodeId, Role};
use clap::Args;
use futures::future::join_all;
use serde_json::json;

use super::cluster::Cluster;
use super::context::Context;
use super::direct::{self, Caller, Reached};
use super::workspace::{Contact, Contacts, NODES_FILE, Owner, Workspace};

/// From the key to the measured identity, on an emulated machine.
const UNLOCK_SECONDS: u32 = 120;

#[derive(Args)]
pub struct Arguments {
    /// Where the nodes are now. A worker is only told where the control planes are [default: the known control planes]
    endpoints: Vec<Endpoint>,
    /// How long to wait for a node that does not answer
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    wait: u32,
    /// What a control plane was admitted with, where nodes.toml does not say: tpm or confidential
    /// [default: the best that its platform can give]
    #[arg(long, value_name = "LEVEL")]
    assurance: Option<Assurance>,
}

/// All that decides whether a node gets its key. None of it comes from the node or its disk.
pub struct Terms<'a> {
    owner: &'a Owner,
    caller: Caller,
    contacts: Contacts,
    revocations: u64,
    /// The assurance of a control plane for which `contacts` has none.
    assumed: Option<Assurance>,
}

pub struct Found {
    node: Reached,
    identity: Identity,
    /// Whether this command gave it its key.
    unlocked: bool,
}

pub async fn run(Arguments { mut endpoints, wait, assurance }: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let owner = workspace.owner()?;
    let terms = Terms::of(&workspace, &owner, assurance)?;
    if endpoints.is_empty() {
        endpoints = workspace.control_planes()?.into_iter().map(|contact| contact.endpoint).collect();
        ensure!(!endpoints.is_empty(), Invalid("this workspace knows no control plane; name their addresses".into()));
    }
    let listed: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
    context.output.step(format_args!("Attesting {}", listed.join(", ")));
    let outcomes = join_all(endpoints.iter().map(|endpoint| unlock(endpoint, wait, &terms))).await;

    let (mut rows, mut text) = (Vec::new(), String::new());
    for (endpoint, outcome) in endpoints.iter().zip(&outcomes) {
        let found = outcome.as_ref().ok();
        let contact = found.and_then(|found| terms.contact(found.identity.node));
        if let Some(contact) = contact.filter(|contact| contact.endpoint != *endpoint) {
            workspace.remember(Contact { endpoint: endpoint.clone(), ..contact.clone() })?;
        }
        let result = match outcome {
            Ok(Found { unlocked: true, .. }) => "unlocked".into(),
            Ok(Found { node, .. }) => node.state(),
            Err(error) => format!("{error:#}"),
        };
        text +=
            &format!("{}: {result}\n", contact.map_or_else(|| endpoint.to_string(), |known| known.name.to_string()));
        rows.push(json!({
            "endpoint": endpoint,
            "name": contact.map(|contact| &contact.name),
            "id": found.map(|found| found.identity.node),
            "unlocked": found.is_some_and(|found| found.unlocked),
            "error": found.is_none().then_some(result),
            "code": if let Err(Error::Refused(refusal)) = outcome { Some(refusal.code) } else { None },
        }));
    }
    let introduced = introduce(outcomes.iter().flatten().collect(), context).await;
    let failed = outcomes.into_iter().zip(&endpoints).find_map(|(outcome, endpoint)| Some((outcome.err()?, endpoint)));
    let outcome = match failed {
        Some((error, endpoint)) => Err(error.context(format_args!("{endpoint} was not recovered")).into()),
        None => introduced,
    };
    context.output.conclude(json!({ "nodes": rows }), text, outcome)
}

/// Unlocks one control plane, if it is locked and its evidence passes.
pub async fn unlock(endpoint: &Endpoint, wait: u32, terms: &Terms<'_>) -> Result<Found, Error> {
    let Terms { owner, caller, contacts, .. } = terms;
    let look = async || {
        let node = caller.attest(endpoint).await?;
        if node.description.node_state() == api::NodeState::Starting {
            return Err(Error::from(Unreachable(node.state())));
        }
        let identity = node.identity.with_context(|| format!("it has no disk of this cluster; {}", node.state()))?;
        let is_locked = node.verdict.as_ref().is_some_and(|verdict| verdict.identity.is_none());
        Ok((Found { node, identity, unlocked: false }, is_locked))
    };
    let (Found { node, identity, .. }, is_locked) = direct::persist(wait, look).await?;
    if contacts.removed.contains(&identity.node) {
        refuse!(Removed, "node {} was removed; `cairn node reset` lets it join again", identity.node);
    }
    if !is_locked || identity.role == Role::Worker {
        return Ok(Found { node, identity, unlocked: false });
    }
    if node.generation < Some(owner.credentials.generation()) {
        refuse!(
            OldGeneration,
            "node {} is from before a restore; `cairn node reset` lets it join again",
            identity.node
        );
    }
    let verdict = node.verdict.as_ref().context("the node gave no evidence")?;
    verdict.image.check_role(identity.role)?;
    terms.check_assurance(identity.node, verdict)?;
    let key = api::DiskKey { revocations: terms.revocations, ..(&owner.secrets.disk_key(identity.node)).into() };
    match direct::reply(node.client().recover(key)).await {
        // The node closes the connection as soon as it has the key. Its register tells whether it took it.
        Ok(_) | Err(Error::Unreachable(_)) => {}
        Err(error) => return Err(error),
    }
    let measured = async || match look().await? {
        (found, false) if found.identity == identity => Ok(Found { unlocked: true, ..found }),
        _ => Err(Unreachable("the node has not measured its identity; run this again".into()).into()),
    };
    direct::persist(UNLOCK_SECONDS, measured).await
}

impl<'a> Terms<'a> {
    pub fn of(workspace: &Workspace, owner: &'a Owner, assumed: Option<Assurance>) -> Result<Self> {
        let caller = Caller::of(workspace)?;
        Ok(Self { owner, caller, contacts: workspace.contacts()?, revocations: workspace.revocations()?, assumed })
    }

    fn contact(&self, id: NodeId) -> Option<&Contact> {
        self.contacts.nodes.iter().find(|contact| contact.id == id)
    }

    /// A policy may accept less than a node was admitted with. Its host could then restart the same machine
    /// without its protection, and read the key.
    fn check_assurance(&self, id: NodeId, verdict: &AttestationResult) -> Result<(), Refusal> {
        let recorded = self.contact(id).and_then(|contact| contact.assurance);
        let shown = verdict.assurance;
        match recorded.or(self.assumed) {
            Some(admitted) if shown < admitted => Err(refusal!(
                LowAssurance,
                "node {id} was admitted with assurance {admitted}, and its evidence now gives {shown}; \
                 start it as the kind of machine that it was, under the policy that it had"
            )),
            None if shown < verdict.platform.best_assurance() => Err(refusal!(
                LowAssurance,
                "node {id} gives the assurance {shown}, and {NODES_FILE} does not say whether it was admitted \
                 with more; if you know that it was not, add --assurance {shown}"
            )),
            _ => Ok(()),
        }
    }
}

/// Tells each node where the control planes are, in case they have moved.
async fn introduce(found: Vec<&Found>, context: &Context) -> Result<()> {
    let planes = found.iter().filter(|found| found.identity.role == Role::ControlPlane);
    let mut places: BTreeMap<_, _> =
        planes.map(|found| (found.identity.node, found.node.description.address.clone())).collect();
    if places.is_empty() && !found.is_empty() {
        let records =
            Cluster::open(context)?.overview().await?.records.into_iter().filter(|record| record.is_control_plane());
        places = records.filter_map(|record| Some((record.id, record.status()?.address.to_string()))).collect();
    }
    let places = places.into_iter().take(JoinConfig::MAX_ENDPOINTS).map(|(id, address)| (id.to_string(), address));
    let request = api::AnnounceRequest { control_planes: places.collect() };
    let told = found.iter().map(async |found| direct::reply(found.node.client().announce(request.clone())).await);
    let told = join_all(told).await.into_iter();
    // A node that has found a control plane by itself ends its connections.
    match told.filter_map(Result::err).find(|error| !matches!(error, Error::Unreachable(_))) {
        Some(error) => Err(error.into()),
        None => Ok(()),
    }
}
