//! `cairn logs`: the recent output of a node's services.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::Context;
use super::cluster::{CALL_LIMIT, error_of, locate};
use super::workspace::Workspace;
use crate::channel::api::{self, node_client::NodeClient};
use crate::channel::{self, Unreachable};
use crate::model::{Invalid, NodeName};

#[derive(Args)]
pub struct Arguments {
    /// A member's name, or any node's endpoint
    node: String,
    /// Such as agent, kubelet or kube-apiserver [default: all]
    service: Option<String>,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let owner = workspace.owner()?;
    let endpoint = match arguments.node.parse::<NodeName>() {
        Ok(_) => locate(&arguments.node, context).await?.1,
        Err(_) => arguments.node.parse()?,
    };
    // Attested, since a node that failed to join has no certificate.
    let (channel, _) = channel::dial_attested(&endpoint, &workspace.policy()?, Some(&owner.credentials)).await?;
    let mut logs = fetch(NodeClient::new(channel)).await?;
    if let Some(service) = arguments.service {
        let known = logs.keys().cloned().collect::<Vec<_>>().join(", ");
        // A pod's name goes on after the program's.
        logs.retain(|name, _| name.strip_prefix(&service).is_some_and(|rest| rest.is_empty() || rest.starts_with('-')));
        if logs.is_empty() {
            return Err(Invalid(format!("the node has no log of {service:.80?}; it has {known}")).into());
        }
    }
    context.output.result(&serde_json::json!({ "logs": logs }), concatenate(&logs))
}

pub async fn fetch(client: NodeClient<Channel>) -> Result<BTreeMap<String, String>> {
    let mut client = client.max_decoding_message_size(api::MAX_REPLY_BYTES);
    let reply = timeout(CALL_LIMIT, client.get_logs(api::GetLogsRequest {})).await;
    let reply = reply.map_err(|_| Unreachable("the node does not answer".into()))?;
    Ok(reply.map_err(|status| error_of(&status))?.into_inner().logs)
}

pub fn concatenate(logs: &BTreeMap<String, String>) -> String {
    logs.iter().map(|(service, text)| format!("==> {service} <==\n{}\n\n", text.trim_end())).collect()
}
