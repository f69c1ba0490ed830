//! A node's states. Each is a type that holds only what exists in it, and that the next step consumes.
//!
//! Every step can be repeated, so an agent that dies is followed by one that starts at [`Booted`] again.

use std::future::pending;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_api::{self as api, NodeState};
use cairn_channel::{self as channel, DiskKeyBinding};
use cairn_host::state_disk::Volume;
use cairn_host::tpm::Measured;
use cairn_model::Identity;
use cairn_os::tasks::{blocking, filled};
use prost::Message;
use tokio::sync::watch;

use crate::boot::Boot;
use crate::bundle::JoinBundle;
use crate::disk::Content;
use crate::folder::Mark;
use crate::joining::{self, Invitation};
use crate::member::Member;
use crate::node::Node;
use crate::operators::Operators;
use crate::own::Own;
use crate::peers::Peers;
use crate::phase::Phase;
use crate::stored::Stored;
use crate::unlocking::Lock;

/// It has keys and gives evidence, and has not looked at its state disk.
pub struct Booted {
    node: Node,
    /// The identity of a node that was unlocked in this boot.
    returning: Option<Measured>,
}

/// What a node finds itself to be.
pub enum Found {
    Unprovisioned(Unprovisioned),
    Locked(Locked),
    Enrolled(Enrolled),
}

/// Its state disk is blank, and it has no identity.
pub struct Unprovisioned {
    node: Node,
    invitation: watch::Sender<Option<Invitation>>,
}

/// Its state disk is of a member on this machine, and it has neither the key nor an identity.
pub struct Locked {
    node: Node,
    lock: Arc<Lock>,
}

/// It has measured its identity, which is what it takes to mount or run anything.
pub struct Enrolled {
    node: Node,
    measured: Measured,
    /// Present in its first boot. In later ones it is on the state disk.
    new: Option<Arc<JoinBundle>>,
}

/// Its state disk is open.
pub struct Mounted {
    pub stored: Stored,
    node: Node,
    measured: Measured,
    bundle: Arc<JoinBundle>,
}

impl Booted {
    /// Goes on from what earlier agents of this boot have left in `/run`.
    pub async fn new(boot: Arc<Boot>) -> Result<Self> {
        let owner = boot.config.owner_key;
        if boot.status.state() != NodeState::Starting {
            boot.status.restart();
        }
        let (keys, phase, returning) = match boot.saved.unlocked()? {
            None => (boot.saved.new_keys()?, Phase::Starting, None),
            // Before anything is served, so that a member's keys never appear in an unprovisioned node's evidence.
            Some(unlocked) => {
                let binding = DiskKeyBinding::read(api::Deed::decode(unlocked.binding.as_slice())?, owner)?;
                let measured = measure(&boot, binding.identity).await?;
                (unlocked.keys, Phase::Unlocked(binding.into()), Some(measured))
            }
        };
        let node = Node {
            boot_id: boot.saved.boot()?,
            own: Own::new(boot, keys)?.into(),
            phase: watch::Sender::new(phase),
            is_returning: returning.is_some(),
        };
        if let Some(message) = node.own.boot.saved.folder.bundle()? {
            let bundle = JoinBundle::check(message, owner, &node.own.keys)?;
            node.own.server.set_credentials(bundle.credentials.clone());
            node.claim(bundle, None);
        }
        Ok(Self { node, returning })
    }

    pub fn node(&self) -> Node {
        self.node.clone()
    }

    /// It does not return on a node that only a reset can help, or that is being reset.
    pub async fn look_at_disk(self) -> Result<Found> {
        let Self { node, returning } = self;
        let Own { boot, disk, server, .. } = &*node.own.clone();
        let status = &boot.status;
        if boot.saved.folder.has(Mark::RESET_BEGUN)? {
            status.step("finishing the reset", || disk.reset()).await;
            return pending().await;
        }
        if let Some(measured) = returning {
            status.set_state(NodeState::Rejoining);
            return Ok(Found::Enrolled(Enrolled { node, measured, new: None }));
        }
        let configured = boot.config.join.clone().map(|cluster| Invitation { cluster, approval: None });
        let invitation = watch::Sender::new(configured);
        // An earlier agent of this boot found the disk blank, and got a join bundle.
        if node.bundle().is_some() {
            return Ok(Found::Unprovisioned(Unprovisioned { node, invitation }));
        }
        match status.step("looking at the state disk", || disk.look()).await {
            Content::Blank => {
                boot.surroundings.online().await;
                node.phase.send_replace(Phase::Unprovisioned(invitation.clone()));
                status.set_state(NodeState::Unprovisioned);
                Ok(Found::Unprovisioned(Unprovisioned { node, invitation }))
            }
            Content::Ours(header) => {
                server.expect_cluster(header.binding.identity.cluster);
                let lock = Arc::new(Lock::new(*header));
                node.phase.send_replace(Phase::Locked(lock.clone()));
                Ok(Found::Locked(Locked { node, lock }))
            }
            Content::Unusable(cause) => {
                boot.surroundings.online().await;
                status.set_state(NodeState::Locked);
                status.fail(&format!("the state disk is not blank, and {cause}; `cairn node reset` wipes it"));
                node.phase.send_replace(Phase::Unusable);
                pending().await
            }
        }
    }
}

impl Unprovisioned {
    /// Waits for Init or joins a cluster, and measures the identity that it gets.
    pub async fn enrol(self) -> Result<Enrolled> {
        let Self { node, invitation } = self;
        let Own { boot, server, .. } = &*node.own.clone();
        let mut phases = node.phase.subscribe();
        let claimed = async {
            loop {
                if let Phase::Claimed(claim) = &*phases.borrow_and_update() {
                    return anyhow::Ok(claim.clone());
                }
                phases.changed().await?;
            }
        };
        // If Init comes first, this drops the Join with its connection.
        let claim = tokio::select! {
            biased;
            claim = claimed => claim?,
            bundle = joining::obtain_bundle(&node.own, &invitation) => node.claim(bundle, None),
        };
        boot.status.set_state(NodeState::Joining);
        boot.status.progress("measuring the node's identity");
        // First, so that an agent that dies during the extend still knows who it was becoming.
        boot.saved.folder.save_bundle(&claim.bundle.message)?;
        let _paused = server.pause_attested(claim.connection).await;
        let measured = measure(boot, claim.bundle.identity()).await?;
        server.set_credentials(claim.bundle.credentials.clone());
        Ok(Enrolled { node, measured, new: Some(claim.bundle) })
    }
}

impl Locked {
    /// Resolves once the node has its own keys again. It must stop serving, and start again as [`Booted`] with those.
    pub async fn unlock(self) {
        self.lock.open(&self.node.own).await;
    }
}

impl Enrolled {
    pub async fn mount(self) -> Mounted {
        let status = &self.node.own.boot.status;
        let (stored, bundle) = match &self.new {
            Some(bundle) => (status.step("preparing the state disk", || self.format(bundle)).await, bundle.clone()),
            None => status.step("opening the state disk", || self.open()).await,
        };
        Mounted { stored, node: self.node, measured: self.measured, bundle }
    }

    async fn format(&self, bundle: &JoinBundle) -> Result<Stored> {
        let disk = &self.node.own.disk;
        let stored = disk.mount(&self.measured, Volume::Format).await?;
        stored.folder.save_bundle(&bundle.message)?;
        disk.seal(bundle).await?;
        Ok(stored)
    }

    async fn open(&self) -> Result<(Stored, Arc<JoinBundle>)> {
        let Own { boot, keys, disk, server, .. } = &*self.node.own;
        let stored = disk.mount(&self.measured, Volume::Open).await?;
        // Within a boot, the bundle in /run is never the older one.
        if let Some(bundle) = self.node.bundle() {
            stored.folder.save_bundle(&bundle.message)?;
            return Ok((stored, bundle));
        }
        let message = stored.folder.bundle()?.context("it holds no join bundle")?;
        let bundle = JoinBundle::check(message, boot.config.owner_key, keys)?;
        ensure!(bundle.identity() == self.measured.identity(), "its join bundle is not for the measured identity");
        boot.saved.folder.save_bundle(&bundle.message)?;
        server.set_credentials(bundle.credentials.clone());
        Ok((stored, self.node.claim(bundle, None).bundle))
    }
}

impl Mounted {
    /// Whether the policy accepts the running image. A worker has its disk key only because it does.
    pub async fn check_image(&self) -> Result<(), channel::Error> {
        let Some(issuer) = &self.bundle.issuer else { return Ok(()) };
        filled(&self.node.own.boot.machine).await;
        let saved = self.stored.policy().map_err(channel::Error::Local)?;
        let verdict = self.node.own.judge_self(saved.map_or_else(|| issuer.policy(), Arc::new)).await?;
        verdict.image.check_role(self.bundle.role).map_err(channel::Error::Refused)
    }

    /// Loads what the node knew of the cluster, and writes the header, from which on the disk is not blank.
    pub async fn into_member(self) -> Result<Arc<Member>> {
        let Self { stored, node, measured, bundle } = self;
        let Own { boot, disk, server, .. } = &*node.own;
        bundle.spec.load(&stored)?;
        // A TPM that will not seal must not keep a cluster down.
        if node.is_returning
            && let Err(error) = disk.seal(&bundle).await
        {
            boot.status.fail(&format!("{error:#}"));
        }
        if let Some((issuer, policy)) = bundle.issuer.as_ref().zip(stored.policy()?) {
            issuer.enforce(policy.into());
        }
        let control_planes = stored.control_planes()?.unwrap_or_else(|| bundle.peers.clone());
        let member = Arc::new(Member {
            peers: Peers::new(bundle.record.id, boot.timing, bundle.credentials.clone(), control_planes).into(),
            operators: Operators::load(&boot.saved, &stored, server.clone())?.into(),
            binding: watch::Sender::new(bundle.binding.clone()),
            is_returning: node.is_returning,
            own: node.own.clone(),
            bundle,
            measured,
            stored,
        });
        boot.status
            .step("writing the disk's header", || member.write_header(member.peers.other_control_planes()))
            .await;
        node.phase.send_replace(Phase::Member(member.clone()));
        Ok(member)
    }
}

async fn measure(boot: &Boot, identity: Identity) -> Result<Measured> {
    let hardware = boot.hardware.clone();
    blocking(move || hardware.measure_identity(identity)).await
}
