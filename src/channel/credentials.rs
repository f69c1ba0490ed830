//! A key with the certificates that say whose it is.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_attest::refusal;
use cairn_model::{ClusterId, PublicKey, SigningKey};

use super::certificates::{Chain, Principal, certify_owner};
use super::trust::{Dates, Trust};

#[derive(Clone, Debug)]
pub struct Credentials(Arc<Held>);

#[derive(Debug)]
struct Held {
    owner: PublicKey,
    cluster: ClusterId,
    principal: Principal,
    generation: u32,
    key: SigningKey,
    chain: Chain,
}

impl Credentials {
    pub fn for_owner(key: &SigningKey, cluster: ClusterId) -> Result<Self> {
        Self::for_owner_since(key, cluster, 0)
    }

    /// They accept no node of a lower generation.
    pub fn for_owner_since(key: &SigningKey, cluster: ClusterId, generation: u32) -> Result<Self> {
        let (chain, principal) = (certify_owner(key, cluster)?, Principal::Owner);
        Ok(Self(Arc::new(Held { owner: key.public(), cluster, principal, generation, key: key.clone(), chain })))
    }

    /// Checks that the chain is for this key and cluster. Dates are ignored, since a new node's clock may be wrong.
    pub fn for_node(owner: PublicKey, cluster: ClusterId, key: SigningKey, chain: Chain) -> Result<Self> {
        let trust = Trust { owner, cluster: Some(cluster), generation: 0, dates: Dates::Ignored };
        let certified = trust.verify(&chain.to_rustls()).context("cannot use the node's certificate")?;
        let principal = certified.principal;
        ensure!(
            certified.key == key.public() && matches!(principal, Principal::Node { .. }),
            refusal!(
                UntrustedCertificate,
                "the certificate is for {principal}, not for node {}",
                key.public().node_id()
            )
        );
        Ok(Self(Arc::new(Held { owner, cluster, principal, generation: certified.generation, key, chain })))
    }

    /// Checks that the chain is for this key and cluster. The nodes judge its dates.
    pub fn for_operator(owner: PublicKey, cluster: ClusterId, key: SigningKey, chain: Chain) -> Result<Self> {
        let trust = Trust { owner, cluster: Some(cluster), generation: 0, dates: Dates::Ignored };
        let certified = trust.verify(&chain.to_rustls()).context("cannot use the operator's certificate")?;
        let principal = certified.principal;
        ensure!(
            certified.key == key.public() && matches!(principal, Principal::Operator { .. }),
            refusal!(UntrustedCertificate, "the certificate is for {principal}, not for this operator's key")
        );
        Ok(Self(Arc::new(Held { owner, cluster, principal, generation: certified.generation, key, chain })))
    }

    pub fn owner(&self) -> PublicKey {
        self.0.owner
    }

    pub fn cluster(&self) -> ClusterId {
        self.0.cluster
    }

    pub fn principal(&self) -> Principal {
        self.0.principal
    }

    /// The holder refuses all lower ones.
    pub fn generation(&self) -> u32 {
        self.0.generation
    }

    pub fn chain(&self) -> &Chain {
        &self.0.chain
    }

    pub(super) fn key(&self) -> &SigningKey {
        &self.0.key
    }

    /// The peers that the holder accepts.
    pub(super) fn trust(&self) -> Trust {
        Trust {
            owner: self.owner(),
            cluster: Some(self.cluster()),
            generation: self.generation(),
            dates: Dates::Checked,
        }
    }
}
