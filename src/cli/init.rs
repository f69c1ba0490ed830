//! `cairn init`: makes a pristine node the first control plane.

use std::cell::RefCell;
use std::error::Error;

use anyhow::{Result, ensure};
use futures::StreamExt;
use serde::Serialize;
use tonic::Status;
use zeroize::Zeroizing;

use super::Context;
use super::cluster::error_of;
use super::enrol::{Enrolled, Enrolment, Target};
use super::workspace::{Founding, NODES_FILE, Workspace};
use crate::channel::api::{self, init_event::Event};
use crate::channel::certify_cluster_ca;
use crate::evidence::Verdict;
use crate::host::files;
use crate::model::{Endpoint, Role};

#[derive(Serialize)]
struct Initialised {
    #[serde(flatten)]
    node: Enrolled,
    kubeconfig: String,
}

pub async fn run(target: Target, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let (owner, policy) = (workspace.owner()?, workspace.policy()?);
    let spec = workspace.cluster()?.into_spec(&target.endpoint.host);
    let secrets = &owner.secrets;
    let request = api::InitRequest {
        spec: Some((&spec).into()),
        secrets: Some(api::ClusterSecrets::new(
            secrets,
            certify_cluster_ca(&owner.key, secrets.cluster_id(), &secrets.ca_key().public())?,
            &policy,
        )),
    };

    let kubeconfig = RefCell::new(Zeroizing::new(String::new()));
    let as_progress = |event: Result<api::InitEvent, Status>| {
        Ok(match event?.event {
            Some(Event::Progress(progress)) => api::Progress { member: false, ..progress },
            Some(Event::Result(result)) => {
                kubeconfig.replace(result.kubeconfig.into());
                api::Progress { name: result.name, member: true, ..Default::default() }
            }
            None => api::Progress::default(),
        })
    };
    let enrolment = Enrolment {
        target: &target,
        role: Role::ControlPlane,
        workspace: &workspace,
        owner: &owner,
        policy: &policy,
        output: &context.output,
    };
    let start = async |mut client: api::node_client::NodeClient<_>, verdict: &Verdict| {
        let earlier = reserve(&workspace, verdict, &target.endpoint)?;
        let reply = client.init(request.clone()).await;
        // A refusal changes nothing on the node. After a broken connection there is no telling.
        if reply.as_ref().is_err_and(|status| status.source().is_none()) {
            workspace.set_founding(earlier)?;
        }
        Ok(reply.map_err(|status| error_of(&status))?.into_inner().map(&as_progress))
    };
    let node = enrolment.run(start).await?;

    let path = workspace.path("kubeconfig");
    files::write(&path, kubeconfig.take(), files::SECRET)?;
    let text = format!(
        "{} is the first control plane of {}, with assurance {}.\ncluster ID  {}\nowner ID    {}\nkubeconfig  {}",
        node.name,
        spec.name,
        node.assurance,
        node.cluster_id,
        node.owner_id,
        path.display()
    );
    context.output.result(&Initialised { node, kubeconfig: path.to_string_lossy().into_owned() }, text)
}

/// Notes which node is to found the cluster, and returns the earlier note.
///
/// Two nodes with one cluster ID would be two registries that honour each other's certificates.
fn reserve(workspace: &Workspace, verdict: &Verdict, endpoint: &Endpoint) -> Result<Option<Founding>> {
    let (known, earlier) = (workspace.contacts()?, workspace.founding()?);
    if known.iter().any(|contact| contact.id == verdict.node_id()) {
        return Ok(earlier);
    }
    ensure!(
        known.is_empty(),
        "this workspace has a cluster already; add the node with `cairn node add`, \
         or make another cluster with `cairn new`"
    );
    // By its TPM, since the network decides who answers at an endpoint. Pristine again, it has lost the earlier Init.
    if let Some(Founding { machine, endpoint }) = &earlier {
        ensure!(
            *machine == verdict.machine(),
            "this workspace has begun a cluster at {endpoint}, on another machine than this; resume it there, \
             or destroy that machine and delete [founding] from {NODES_FILE}"
        );
    }
    workspace.set_founding(Some(Founding { machine: verdict.machine(), endpoint: endpoint.clone() }))?;
    Ok(earlier)
}
