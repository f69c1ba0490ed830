//! The Keys service.

use cairn_api::{self as api, keys_server};
use tonic::{Request, Response};

use super::{Reply, Target, audit, open};
use crate::control_plane::kms;

#[tonic::async_trait]
impl keys_server::Keys for Target {
    async fn get_data_key(&self, request: Request<api::GetDataKeyRequest>) -> Reply<api::GetDataKeyResponse> {
        let (caller, request) = open(request)?;
        audit::about(format!("the data key {}", request.id));
        self.node.data_key(&caller.who, request).map(Response::new)
    }

    async fn get_kms_state(&self, _: Request<api::GetKmsStateRequest>) -> Reply<api::KmsState> {
        let state = kms::state(self.plane()?).await?;
        Ok(Response::new(api::KmsState { epoch: state.epoch, rotating: state.rotation.is_some() }))
    }

    async fn rotate_kms_key(&self, request: Request<api::RotateKmsKeyRequest>) -> Reply<api::RotateKmsKeyResponse> {
        audit::about(format!("epoch {}", request.get_ref().epoch));
        match request.get_ref().epoch {
            0 => Err(api::missing("epoch").into()),
            epoch => kms::rotate(self.plane()?, epoch).await.map(Response::new),
        }
    }

    async fn probe_kms_key(&self, _: Request<api::ProbeKmsKeyRequest>) -> Reply<api::ProbeKmsKeyResponse> {
        Ok(Response::new(api::ProbeKmsKeyResponse { epoch: kms::probe(self.plane()?).await? }))
    }
}
