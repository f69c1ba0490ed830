//! The Volumes service.

use cairn_api::{self as api, field, volumes_server};
use cairn_kube::volumes::MIN_BYTES;
use cairn_model::VolumeName;
use tokio::sync::OwnedMutexGuard;
use tonic::{Request, Response, Status};

use super::{Reply, Target, finish};
use crate::member::volumes::{SharedVolumes, Volumes};

#[tonic::async_trait]
impl volumes_server::Volumes for Target {
    async fn get_room(&self, _: Request<api::GetRoomRequest>) -> Reply<api::GetRoomResponse> {
        let volumes = self.volumes()?;
        let bytes = volumes.room().await.map_err(api::internal)?;
        Ok(Response::new(api::GetRoomResponse { bytes }))
    }

    async fn list_volumes(&self, _: Request<api::ListVolumesRequest>) -> Reply<api::ListVolumesResponse> {
        let names = self.shared()?.lock().await.names().map_err(api::internal)?;
        Ok(Response::new(api::ListVolumesResponse { names: names.iter().map(ToString::to_string).collect() }))
    }

    async fn make_volume(&self, request: Request<api::MakeVolumeRequest>) -> Reply<api::MakeVolumeResponse> {
        let request = request.into_inner();
        let (name, bytes): (VolumeName, u64) = (field("name", &request.name)?, request.bytes);
        if bytes < MIN_BYTES {
            return Err(Status::invalid_argument(format!("a volume has at least {MIN_BYTES} bytes")));
        }
        let volumes = self.volumes()?;
        finish(async move { volumes.make(&name, bytes).await.map_err(api::internal) }).await?;
        Ok(Response::new(api::MakeVolumeResponse {}))
    }

    async fn delete_volume(&self, request: Request<api::DeleteVolumeRequest>) -> Reply<api::DeleteVolumeResponse> {
        let request = request.into_inner();
        let name: VolumeName = field("name", &request.name)?;
        let volumes = self.volumes()?;
        finish(async move { volumes.delete(&name).await.map_err(api::internal) }).await?;
        Ok(Response::new(api::DeleteVolumeResponse {}))
    }
}

impl Target {
    fn shared(&self) -> Result<&SharedVolumes, Status> {
        self.running.volumes.get().ok_or_else(|| Status::unavailable("this node has no state disk yet"))
    }

    /// Calls do not queue, so none that was given up can take effect after a later one.
    fn volumes(&self) -> Result<OwnedMutexGuard<Volumes>, Status> {
        self.shared()?.clone().try_lock_owned().map_err(|_| Status::unavailable("it is busy with another volume"))
    }
}
