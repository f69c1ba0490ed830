//! The Keys service.

use cairn_api::{self as api, field, keys_server};
use cairn_channel::{Principal, Who};
use cairn_model::KeyScope;
use prost::bytes::Bytes;
use tonic::{Request, Response, Status};

use super::registry::RegistryService;
use super::{audit, open};
use crate::control_plane::kms;

/// It is served wherever the registry is.
pub struct KeysService(pub RegistryService);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl keys_server::Keys for KeysService {
    async fn get_data_key(&self, request: Request<api::GetDataKeyRequest>) -> Reply<api::GetDataKeyResponse> {
        let (plane, (caller, request)) = (self.0.plane()?, open(request)?);
        // The certificate alone says whose key it is.
        let scope = match caller.who {
            Who::Certified { principal: Principal::Owner, .. } => KeyScope::Owner,
            Who::Certified { principal: Principal::Node { id, .. }, .. } => KeyScope::Node(id),
            _ => return Err(Status::permission_denied("only the owner and nodes have data keys")),
        };
        audit::about(format!("the data key {}", request.id));
        let key = plane.issuer.secrets.data_key(scope, &field("id", &request.id)?, request.length.try_into()?)?;
        Ok(Response::new(api::GetDataKeyResponse { key: Bytes::from_owner(key) }))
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
