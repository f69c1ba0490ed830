//! How far the lifecycle has come, for the calls that arrive meanwhile.

use std::sync::Arc;

use cairn_channel::{ConnectionId, DiskKeyBinding};
use tokio::sync::watch;

use crate::authority::Authority;
use crate::bundle::JoinBundle;
use crate::joining::Invitation;
use crate::member::Member;
use crate::unlocking::Lock;

#[derive(Clone)]
pub(crate) enum Phase {
    /// It has not looked at its state disk yet.
    Starting,
    /// Its state disk is not blank, and no key can open it.
    Unusable,
    Unprovisioned(watch::Sender<Option<Invitation>>),
    Locked(Arc<Lock>),
    /// It has measured its identity again, and its state disk is not open yet.
    Unlocked(Arc<DiskKeyBinding>),
    Claimed(Claim),
    Member(Arc<Member>),
    /// A member whose registry serves.
    ControlPlane(Arc<Authority>),
}

/// A node's join bundle, from whichever of Init and Join came first.
#[derive(Clone)]
pub(crate) struct Claim {
    pub bundle: Arc<JoinBundle>,
    /// The attested connection that brought it, which may stay open to follow the progress.
    pub connection: Option<ConnectionId>,
}

impl Phase {
    pub fn bundle(&self) -> Option<&Arc<JoinBundle>> {
        match self {
            Self::Claimed(claim) => Some(&claim.bundle),
            _ => self.member().map(|member| &member.bundle),
        }
    }

    pub fn member(&self) -> Option<&Arc<Member>> {
        match self {
            Self::Member(member) => Some(member),
            _ => self.authority().map(|authority| &authority.member),
        }
    }

    pub fn authority(&self) -> Option<&Arc<Authority>> {
        if let Self::ControlPlane(authority) = self { Some(authority) } else { None }
    }

    /// Whose disk this is, or is to be.
    pub fn binding(&self) -> Option<DiskKeyBinding> {
        match self {
            Self::Locked(lock) => Some(lock.header.binding.clone()),
            Self::Unlocked(binding) => Some(DiskKeyBinding::clone(binding)),
            Self::Claimed(claim) => Some(claim.bundle.binding.clone()),
            _ => self.member().map(|member| member.binding.borrow().clone()),
        }
    }
}
