//! A key with the certificates that say whose it is.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cairn_attest::refusal;
use cairn_model::{ClusterId, PublicKey, SigningKey};

use super::certificates::{Chain, Principal, certify_owner};
use super::trust::{Certified, Dates, Trust};

#[derive(Clone, Debug)]
pub struct Credentials(Arc<Held>);

#[derive(Debug)]
struct Held {
    owner: PublicKey,
    certified: Certified,
    key: SigningKey,
    chain: Chain,
}

impl Credentials {
    /// They accept no node of a lower generation.
    pub fn for_owner(key: &SigningKey, cluster: ClusterId, generation: u32) -> Result<Self> {
        let (owner, chain) = (key.public(), certify_owner(key, cluster)?);
        let certified = Certified { cluster, principal: Principal::Owner, key: owner, generation };
        Ok(Self(Arc::new(Held { owner, certified, key: key.clone(), chain })))
    }

    /// Checks that the chain is for this key and cluster. Dates are ignored, since a new node's clock may be wrong.
    pub fn for_node(owner: PublicKey, cluster: ClusterId, key: SigningKey, chain: Chain) -> Result<Self> {
        let trust = Trust { owner, cluster: Some(cluster), generation: 0, dates: Dates::Ignored };
        let certified = trust.verify(&chain.0).context("cannot use the node's certificate")?;
        let (principal, node) = (certified.principal, key.public().node_id());
        if certified.key != key.public() || !matches!(principal, Principal::Node { .. }) {
            bail!(refusal!(UntrustedCertificate, "the certificate is for {principal}, not for node {node}"));
        }
        Ok(Self(Arc::new(Held { owner, certified, key, chain })))
    }

    /// Checks that the chain is for this key and cluster. The nodes judge its dates.
    pub fn for_operator(owner: PublicKey, cluster: ClusterId, key: SigningKey, chain: Chain) -> Result<Self> {
        let trust = Trust { owner, cluster: Some(cluster), generation: 0, dates: Dates::Ignored };
        let certified = trust.verify(&chain.0).context("cannot use the operator's certificate")?;
        let principal = certified.principal;
        if certified.key != key.public() || !matches!(principal, Principal::Operator { .. }) {
            bail!(refusal!(UntrustedCertificate, "the certificate is for {principal}, not for this operator's key"));
        }
        Ok(Self(Arc::new(Held { owner, certified, key, chain })))
    }

    pub fn owner(&self) -> PublicKey {
        self.0.owner
    }

    pub fn cluster(&self) -> ClusterId {
        self.0.certified.cluster
    }

    pub fn principal(&self) -> Principal {
        self.0.certified.principal
    }

    /// The holder refuses all lower ones.
    pub fn generation(&self) -> u32 {
        self.0.certified.generation
    }

    pub fn chain(&self) -> &Chain {
        &self.0.chain
    }

    pub(super) fn key(&self) -> &SigningKey {
        &self.0.key
    }

    /// The peers that the holder accepts.
    pub(super) fn trust(&self) -> Trust {
        let Certified { cluster, generation, .. } = self.0.certified;
        Trust { owner: self.owner(), cluster: Some(cluster), generation, dates: Dates::Checked }
    }
}
