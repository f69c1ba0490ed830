//! `cairn init`: makes a pristine node the first control plane.

use std::cell::RefCell;
use std::error::Error;

use anyhow::{Context as _, Result, ensure};
use cairn_api as api;
use cairn_api::init_event::Event;
use cairn_attest::AttestationResult;
use cairn_channel::ClusterCa;
use cairn_model::{CloudCredential, CloudSpec, ClusterSpec, Endpoint, Role};
use futures::StreamExt;
use tonic::Status;
use zeroize::Zeroizing;

use super::cluster::error_of;
use super::context::Context;
use super::enrol::{Enrolled, Enrolment, Target};
use super::input::read;
use super::kubeconfig;
use super::workspace::{Contacts, Founding, NODES_FILE, Workspace, cloud_images};

/// Filled by the last event of an Init.
#[derive(Default)]
pub struct Kubeconfig(RefCell<Zeroizing<String>>);

pub async fn run(target: Target, context: &Context) -> Result<()> {
    let enrolment = Enrolment::open(&target, Role::ControlPlane, context)?;
    let workspace = &enrolment.workspace;
    let file = workspace.cluster()?;
    let is_new = workspace.contacts()?.nodes.is_empty();
    if is_new {
        file.check_endpoint()?;
        file.ranges.check_outside("the node's address", &target.endpoint.host)?;
    }
    let mut spec = file.into_spec(&target.endpoint.host);
    let credential = cloud_credential(workspace, &spec)?;
    if is_new {
        cloud_images::pin(workspace, &mut spec, None, &context.output).await?;
    }
    let request = request(&enrolment, &spec, credential.as_ref(), enrolment.owner.credentials.generation())?;

    let kubeconfig = Kubeconfig::default();
    let as_progress = |event| kubeconfig.take_from(event);
    let start = async |mut client: api::node_client::NodeClient<_>, verdict: &AttestationResult| {
        let earlier = reserve(workspace, verdict, &target.endpoint)?;
        let reply = client.init(request.clone()).await;
        // A refusal changes nothing on the node. After a broken connection there is no telling.
        if reply.as_ref().is_err_and(|status| status.source().is_none()) {
            workspace.change_contacts(|contacts| contacts.founding = earlier)?;
        }
        Ok(reply.map_err(error_of)?.into_inner().map(&as_progress))
    };
    let node = enrolment.run(start).await?;

    let path = kubeconfig.write(workspace)?;
    let Enrolled { name, assurance, cluster_id, owner_id, .. } = &node;
    let text = format!(
        "{name} is the first control plane of {}, with assurance {assurance}.\n\
         cluster ID  {cluster_id}\nowner ID    {owner_id}\nkubeconfig  {path}",
        spec.name
    );
    let mut value = serde_json::to_value(&node)?;
    value["kubeconfig"] = path.into();
    context.output.result(&value, text)
}

pub fn request(
    Enrolment { owner, policy, .. }: &Enrolment<'_>,
    spec: &ClusterSpec,
    credential: Option<&CloudCredential>,
    generation: u32,
) -> Result<api::InitRequest> {
    let ca = ClusterCa::certify(&owner.key, &owner.secrets, generation)?;
    let secrets =
        api::ClusterSecrets::new(&owner.secrets, ca.certificate().to_vec(), policy).with_credential(credential);
    Ok(api::InitRequest { spec: Some(spec.into()), secrets: Some(secrets), restore: None })
}

pub fn cloud_credential(workspace: &Workspace, spec: &ClusterSpec) -> Result<Option<CloudCredential>> {
    let Some(CloudSpec { provider, credential: Some(name), .. }) = &spec.cloud else { return Ok(None) };
    read(&workspace.path("secrets").join(name), |bytes| CloudCredential::parse(*provider, bytes)).map(Some)
}

impl Kubeconfig {
    /// Returns the rest of the event.
    pub fn take_from(&self, event: Result<api::InitEvent, Status>) -> Result<api::Progress, Status> {
        Ok(match event?.event {
            Some(Event::Progress(progress)) => api::Progress { member: false, ..progress },
            Some(Event::Result(result)) => {
                self.0.replace(result.kubeconfig.into());
                api::Progress { name: result.name, member: true, ..Default::default() }
            }
            None => api::Progress::default(),
        })
    }

    /// Returns the file's path.
    pub fn write(&self, workspace: &Workspace) -> Result<String> {
        let written = kubeconfig::File::open(workspace, None).and_then(|file| file.write(&self.0.take()));
        written.context("the cluster runs, but `cairn kubeconfig` has yet to write its kubeconfig")
    }
}

/// Notes which node is to found the cluster, and returns the earlier note.
///
/// Two nodes with one cluster ID would be two registries that honour each other's certificates.
fn reserve(workspace: &Workspace, verdict: &AttestationResult, endpoint: &Endpoint) -> Result<Option<Founding>> {
    let Contacts { nodes: known, founding: earlier, .. } = workspace.contacts()?;
    ensure!(
        earlier.as_ref().is_none_or(|begun| begun.backup.is_none()),
        "this workspace has begun a restore; run `cairn restore` again to finish it"
    );
    if known.iter().any(|contact| contact.id == verdict.node_id()) {
        return Ok(earlier);
    }
    ensure!(
        known.is_empty(),
        "this workspace has a cluster already; add the node with `cairn node add`, \
         or make another cluster with `cairn new`"
    );
    // By its TPM, since the network decides who answers at an endpoint. A blank one has lost the earlier Init.
    if let Some(Founding { machine, endpoint, .. }) = &earlier {
        ensure!(
            *machine == verdict.machine,
            "this workspace has begun a cluster at {endpoint}, on another machine than this; resume it there, \
             or destroy that machine and delete [founding] from {NODES_FILE}"
        );
    }
    workspace.forget_revocations()?;
    let founding = Founding { machine: verdict.machine, endpoint: endpoint.clone(), backup: None };
    workspace.change_contacts(|contacts| contacts.founding = Some(founding))?;
    Ok(earlier)
}
