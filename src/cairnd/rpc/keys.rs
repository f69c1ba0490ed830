//! The Keys service.

use cairn_api::{self as api, keys_server};
use tonic::{Request, Response, Status};

use super::{Target, audit, open};
use crate::control_plane::kms;

/// It is served wherever the registry is.
pub struct KeysService(pub Target);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl keys_server::Keys for KeysService {
    async fn get_data_key(&self, request: Request<api::GetDataKeyRequest>) -> Reply<api::GetDataKeyResponse> {
        let (caller, request) = open(request)?;
        audit::about(format!("the data key {}", request.id));
        self.0.node.data_key(&caller.who, request).map(Response::new)
    }

    async fn get_kms_state(&self, _: Request<api::GetKmsStateRequest>) -> Reply<api::KmsState> {
        let state = kms::state(self.0.plane()?).await?;
        Ok(Response::new(api::KmsState { epoch: state.epoch, rotating: state.rotation.is_some() }))
    }

    async fn rotate_kms_key(&self, request: Request<api::RotateKmsKeyRequest>) -> Reply<api::RotateKmsKeyResponse> {
        audit::about(format!("epoch {}", request.get_ref().epoch));
        match request.get_ref().epoch {
            0 => Err(api::missing("epoch").into()),
            epoch => kms::rotate(self.0.plane()?, epoch).await.map(Response::new),
        }
    }

    async fn probe_kms_key(&self, _: Request<api::ProbeKmsKeyRequest>) -> Reply<api::ProbeKmsKeyResponse> {
        Ok(Response::new(api::ProbeKmsKeyResponse { epoch: kms::probe(self.0.plane()?).await? }))
    }
}
