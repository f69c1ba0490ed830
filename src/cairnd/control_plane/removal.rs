//! What a removal must not lose or leak: the node's volumes before it, and its successor's traffic after it.

use anyhow::Result;
use cairn_api::volumes_client::VolumesClient;
use cairn_api::{self as api, Reason};
use cairn_kube::volumes::inventory;
use cairn_model::text::some_of;
use cairn_model::{NodeId, Record, VolumeName};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::gathering::Gatherer;
use super::{ControlPlane, within};

/// Refuses a node that has volumes, and any node while Kubernetes cannot say.
pub async fn check_no_volumes(plane: &ControlPlane, record: &Record) -> Result<(), Status> {
    let (name, timing) = (&record.name, plane.store.timing);
    let inventory = within(timing.silence, "the API server does not answer", inventory::read(&plane.kubernetes));
    let inventory = inventory.await.map_err(|error| {
        Status::unavailable(format!(
            "cannot tell whether {name} has volumes: {error:#}; try again, or add --delete-volumes"
        ))
    })?;
    // A retained volume outlasts its PersistentVolume, and only the node knows of it then. One that is down cannot say.
    let on_disk = within(timing.etcd, "no answer", list_on_disk(plane, record)).await.unwrap_or_default();
    let at_stake = inventory::lost_with(&inventory, record, &on_disk);
    if at_stake.is_empty() {
        return Ok(());
    }
    Err(Reason::Volumes.attach(Status::failed_precondition(format!(
        "{name} has the only copy of {}; copy the data elsewhere and delete these, or add --delete-volumes",
        some_of(&at_stake)
    ))))
}

async fn list_on_disk(plane: &ControlPlane, record: &Record) -> Result<Vec<VolumeName>> {
    if !record.healthy {
        return Ok(Vec::new());
    }
    let listed = VolumesClient::new(plane.peers.dial(record).await?).list_volumes(api::ListVolumesRequest {}).await?;
    Ok(api::fields("names", &listed.get_ref().names)?)
}

/// Gives the members that are up one silence to acknowledge a removal. Returns the names of all that have not.
pub async fn await_acknowledgements(plane: &ControlPlane, id: NodeId) -> Result<Vec<String>, Status> {
    let timing = plane.store.timing;
    let (mut gatherer, deadline) = (Gatherer::default(), Instant::now() + timing.silence);
    loop {
        gatherer.gather(plane).await;
        let missing = plane.acknowledgements.missing(id, &plane.store.view());
        if missing.iter().all(|member| !member.healthy) || Instant::now() >= deadline {
            // Ahead of the leader, so that the addresses are free by the time that the caller hears so.
            release_addresses(plane).await?;
            let mut names: Vec<_> = missing.iter().map(|member| member.name.to_string()).collect();
            names.sort();
            return Ok(names);
        }
        sleep(timing.round / 2).await;
    }
}

/// It needs no term, since an acknowledgement stays true whoever has heard it.
pub async fn release_addresses(plane: &ControlPlane) -> Result<(), Status> {
    if plane.store.view().holds.count() == 0 {
        return Ok(());
    }
    plane.store.write(None, |view, writes| plane.acknowledgements.release(view, writes)).await
}
