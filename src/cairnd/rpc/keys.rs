//! The Keys service: data keys, and the rotation of the KMS provider's key.
//!
//! An API server changes keys in its own time and tells nobody. So each step is judged by what etcd then holds.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use cairn_api::keys_client::KeysClient;
use cairn_api::{self as api, keys_server};
use cairn_kube::kms::{self, secrets};
use cairn_model::Record;
use cairn_registry::kms::{KmsState, Rotation};
use futures::future::join_all;
use tonic::{Request, Response, Status};

use super::{Reply, Target, audit, open};
use crate::control_plane::{ControlPlane, within};

/// Secrets in one step.
const PAGE: i64 = 50;

#[tonic::async_trait]
impl keys_server::Keys for Target {
    async fn get_data_key(&self, request: Request<api::GetDataKeyRequest>) -> Reply<api::GetDataKeyResponse> {
        let (caller, request) = open(request)?;
        audit::about(format!("the data key {}", request.id));
        self.node.data_key(&caller.who, request).map(Response::new)
    }

    async fn get_kms_state(&self, _: Request<api::GetKmsStateRequest>) -> Reply<api::KmsState> {
        let state = state(self.plane()?).await?;
        Ok(Response::new(api::KmsState { epoch: state.epoch, rotating: state.rotation.is_some() }))
    }

    async fn rotate_kms_key(&self, request: Request<api::RotateKmsKeyRequest>) -> Reply<api::RotateKmsKeyResponse> {
        audit::about(format!("epoch {}", request.get_ref().epoch));
        match request.get_ref().epoch {
            0 => Err(api::missing("epoch").into()),
            epoch => rotate(self.plane()?, epoch).await.map(Response::new),
        }
    }

    async fn probe_kms_key(&self, _: Request<api::ProbeKmsKeyRequest>) -> Reply<api::ProbeKmsKeyResponse> {
        Ok(Response::new(api::ProbeKmsKeyResponse { epoch: probe(self.plane()?).await? }))
    }
}

async fn state(plane: &ControlPlane) -> Result<KmsState, Status> {
    plane.store.catch_up().await?;
    Ok(plane.store.view().kms.clone())
}

/// Takes one step towards having every Secret under `epoch`, and records it.
async fn rotate(plane: &ControlPlane, epoch: u32) -> Result<api::RotateKmsKeyResponse, Status> {
    let (state, mut step) = (state(plane).await?, api::RotateKmsKeyResponse::default());
    let new_pass = Rotation::Rewriting { after: String::new(), rewritten: false };
    let rotation = match &state.rotation {
        _ if epoch.saturating_sub(1) > state.epoch => {
            let cause = format!("the key's epoch is {}, so {epoch} cannot be the next", state.epoch);
            return Err(Status::failed_precondition(cause));
        }
        _ if epoch > state.epoch => Some(Rotation::Switching),
        None => return Ok(api::RotateKmsKeyResponse { finished: true, ..step }),
        Some(Rotation::Switching) => {
            step.waiting_for = laggards(plane, state.epoch).await;
            if !step.waiting_for.is_empty() {
                return Ok(step);
            }
            Some(new_pass)
        }
        Some(Rotation::Rewriting { after, rewritten }) => {
            let mut names = plane.store.stored_names(secrets::PREFIX, after, PAGE).await?;
            for name in &names {
                step.rewritten += u32::from(rewrite(plane, name, state.epoch).await?);
            }
            match names.pop() {
                Some(after) => Some(Rotation::Rewriting { after, rewritten: *rewritten || step.rewritten > 0 }),
                // A write from before the switch may have arrived behind the pass. The last pass finds nothing.
                None => rewritten.then_some(new_pass),
            }
        }
    };
    let next = KmsState { epoch: epoch.max(state.epoch), rotation };
    let recorded = plane.store.write(None, |view, writes| {
        // Someone else may have moved it on.
        if view.kms == state {
            writes.put_kms(&next);
        }
    });
    recorded.await.map(|()| step)
}

/// The epoch with which this control plane's API server writes.
async fn probe(plane: &ControlPlane) -> Result<u32, Status> {
    let writing = secrets::probe(&plane.kubernetes, plane.peers.id);
    let (key, revision) = within(plane.store.timing.etcd * 2, "no answer", writing)
        .await
        .map_err(|error| Status::unavailable(format!("its API server cannot write a Secret: {error:#}")))?;
    let epoch = plane.store.stored_value(&key, Some(revision)).await?.as_deref().and_then(kms::stored_epoch);
    epoch.ok_or_else(|| Status::failed_precondition("its API server does not encrypt with a key of Cairn's"))
}

/// A control plane that is admitted later has never known an earlier epoch.
async fn laggards(plane: &ControlPlane, epoch: u32) -> BTreeMap<String, String> {
    let all = plane.store.records(Record::is_control_plane);
    let asked = all.iter().map(|other| async move {
        let error =
            within(plane.store.timing.etcd * 4, "no answer", check_switched(plane, other, epoch)).await.err()?;
        Some((other.name.to_string(), format!("{error:#}")))
    });
    join_all(asked).await.into_iter().flatten().collect()
}

async fn check_switched(plane: &ControlPlane, other: &Record, epoch: u32) -> Result<()> {
    ensure!(other.is_live(), "it is still being removed");
    let used = if other.id == plane.peers.id {
        probe(plane).await
    } else {
        let channel = plane.peers.dial(other).await?;
        KeysClient::new(channel).probe_kms_key(api::ProbeKmsKeyRequest {}).await.map(|reply| reply.into_inner().epoch)
    };
    let used = used.map_err(|status| anyhow!(api::explain(&status)))?;
    ensure!(used >= epoch, "its API server still writes with the key of epoch {used}");
    Ok(())
}

/// Brings one Secret under `epoch`. Returns whether it was under another.
async fn rewrite(plane: &ControlPlane, name: &str, epoch: u32) -> Result<bool, Status> {
    let key = format!("{}{name}", secrets::PREFIX);
    let is_behind = || async {
        let value = plane.store.stored_value(&key, None).await?;
        Ok::<_, Status>(value.is_some_and(|value| kms::stored_epoch(&value).is_none_or(|stored| stored < epoch)))
    };
    if !is_behind().await? {
        return Ok(false);
    }
    let writing = secrets::rewrite(&plane.kubernetes, name);
    let cause = match within(plane.store.timing.etcd * 2, "the API server does not answer", writing).await {
        Ok(()) if !is_behind().await? => return Ok(true),
        Ok(()) => "the API server left it under its old key".into(),
        Err(error) => format!("{error:#}"),
    };
    let advice = "`cairn key rotate` goes on from there once that is mended";
    Err(Status::failed_precondition(format!("cannot rewrite the Secret {name}: {cause}; {advice}")))
}
