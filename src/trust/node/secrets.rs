//! The calls that yield a key or a signature. Each has passed the gate, and the caller alone says whose key it is.

use std::sync::Arc;
use std::time::Duration;

use cairn_api::{self as api, field};
use cairn_attest::UnprovisionedNode;
use cairn_channel::statement::{Member, Statement};
use cairn_channel::{Principal, Who};
use cairn_kube::operators::{Holder, kubeconfig};
use cairn_model::{Digest, KeyScope, Record};
use cairn_registry::etcd::Etcd;
use cairn_registry::now;
use prost::bytes::Bytes;
use tonic::Status;

use super::Node;
use crate::admission::{self, Admitted};
use crate::gate;

const MAX_KUBECONFIG_SECONDS: u64 = 365 * 24 * 3600;

impl Node {
    pub async fn admit(
        &self,
        candidate: &UnprovisionedNode,
        request: api::JoinRequest,
    ) -> Result<Option<Admitted>, Status> {
        self.authority()?.admit(candidate, request).await
    }

    pub async fn release_key(
        &self,
        candidate: &UnprovisionedNode,
        request: api::RejoinRequest,
    ) -> Result<(api::DiskKey, Arc<Record>), Status> {
        let phase = self.phase.borrow().clone();
        admission::release_key(phase, candidate, request).await
    }

    pub fn data_key(&self, who: &Who, request: api::GetDataKeyRequest) -> Result<api::GetDataKeyResponse, Status> {
        let authority = self.authority()?;
        let scope = match *who {
            Who::Certified { principal: Principal::Owner, .. } => KeyScope::Owner,
            Who::Certified { principal: Principal::Node { id, .. }, .. } => KeyScope::Node(id),
            _ => return Err(Status::permission_denied("only the owner and nodes have data keys")),
        };
        let key = authority.issuer.data_key(scope, &field("id", &request.id)?, request.length.try_into()?)?;
        Ok(api::GetDataKeyResponse { key: Bytes::from_owner(key) })
    }

    pub async fn kubeconfig(&self, who: &Who, seconds: u64) -> Result<api::IssuedKubeconfig, Status> {
        let authority = self.authority()?;
        if !(1..=MAX_KUBECONFIG_SECONDS).contains(&seconds) {
            return Err(Status::invalid_argument("a kubeconfig is valid for a second at least, and 365 days at most"));
        }
        let (holder, limit) = match who {
            Who::Certified { principal: Principal::Owner, .. } => {
                // It may not have heard of a revocation elsewhere yet. Without quorum the owner needs a way in still.
                let _ = authority.store.catch_up_together().await;
                (Holder::Owner { series: authority.store.view().owner_series.clone() }, i64::MAX)
            }
            Who::Certified { principal: Principal::Operator { .. }, .. } => {
                let operator = gate::valid_operator(&self.known(who))?.clone();
                let expires = operator.expires;
                (Holder::Operator(operator), expires)
            }
            _ => return Err(Status::permission_denied("only the owner and operators have kubeconfigs")),
        };
        let now = now();
        let expires = now.saturating_add_unsigned(seconds).min(limit).max(now);
        let lifetime = Duration::from_secs(expires.abs_diff(now));
        let text = kubeconfig(&authority.issuer.pki, &authority.member.bundle.spec.get(), &holder, lifetime);
        let kubeconfig = text.map_err(api::internal)?.to_string();
        Ok(api::IssuedKubeconfig { kubeconfig, user: holder.user_name(), expires })
    }

    /// What an Init ends with. It lasts as long as any may.
    pub async fn first_kubeconfig(&self, who: &Who) -> Result<String, Status> {
        Ok(self.kubeconfig(who, MAX_KUBECONFIG_SECONDS).await?.kubeconfig)
    }

    /// What a backup holds besides etcd's data, and the way to that. It needs no registry, which may never have started in this boot.
    pub fn begin_backup(&self) -> Result<(api::BackupHeader, Etcd), Status> {
        let bundle = self.member()?.bundle.clone();
        let issuer = bundle.require_issuer()?;
        let header = api::BackupHeader {
            spec: Some(bundle.spec.get().as_ref().into()),
            pki: Some((&issuer.pki).into()),
            generation: issuer.generation(),
            time: now(),
            source: bundle.record.name.to_string(),
            ..Default::default()
        };
        Ok((header, issuer.etcd(self.own.boot.timing).map_err(api::internal)?))
    }

    /// Signs the policy and Kubernetes' CA for the connection that `quoted_value` stands for.
    pub fn statement(&self, members: Vec<Member>, quoted_value: Digest) -> Result<api::SignedStatement, Status> {
        let authority = self.authority()?;
        let statement = Statement {
            policy: authority.policy().as_ref().clone(),
            kubernetes_ca: authority.issuer.pki.kubernetes.certificate().into(),
            members,
        };
        Ok(statement.sign(&self.own.keys.identity, quoted_value))
    }
}
