//! A key with the certificates that say whose it is.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::certificates::{Chain, Principal, certify_owner};
use super::trust::{Dates, Trust};
use crate::evidence::Refusal;
use crate::model::{ClusterId, PublicKey, SigningKey};

#[derive(Clone, Debug)]
pub struct Credentials(Arc<Held>);

#[derive(Debug)]
struct Held {
    owner: PublicKey,
    cluster: ClusterId,
    principal: Principal,
    key: SigningKey,
    chain: Chain,
}

impl Credentials {
    pub fn for_owner(key: &SigningKey, cluster: ClusterId) -> Result<Self> {
        let chain = certify_owner(key, cluster)?;
        Ok(Self(Arc::new(Held { owner: key.public(), cluster, principal: Principal::Owner, key: key.clone(), chain })))
    }

    /// Checks that the chain is for this key and cluster. Dates are ignored, since a new node's clock may be wrong.
    pub fn for_node(owner: PublicKey, cluster: ClusterId, key: SigningKey, chain: Chain) -> Result<Self> {
        let trust = Trust { owner, cluster: Some(cluster), dates: Dates::Ignored };
        let certified = trust.verify(&chain.to_rustls()).context("cannot use the node's certificate")?;
        let principal = certified.principal;
        ensure!(
            certified.key == key.public() && matches!(principal, Principal::Node { .. }),
            Refusal(format!("the certificate is for {principal}, not for node {}", key.public().node_id()))
        );
        Ok(Self(Arc::new(Held { owner, cluster, principal, key, chain })))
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

    pub fn chain(&self) -> &Chain {
        &self.0.chain
    }

    pub(super) fn key(&self) -> &SigningKey {
        &self.0.key
    }

    /// The peers that the holder accepts.
    pub(super) fn trust(&self) -> Trust {
        Trust { owner: self.owner(), cluster: Some(self.cluster()), dates: Dates::Checked }
    }
}
