//! `cairn vpn`: puts the operator's machine on the mesh.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_api::{self as api, field, required};
use cairn_model::{NodeName, Record, Secret, ports, text};
use clap::Args;
use ipnet::Ipv4Net;
use serde_json::json;
use zeroize::Zeroizing;

use super::cluster::{Cluster, registry};
use super::context::Context;
use super::destination::Destination;
use super::input::read;

/// Fits every cloud's underlay, of which the smallest has 1460.
const MTU: u16 = 1380;
/// In the workspace.
pub const FILE: &str = "cairn.conf";
/// How the lines that [`wg_quick`] writes begin.
const LINES: [&str; 8] =
    ["[", "# ", "PrivateKey = ", "Address = ", "MTU = ", "PublicKey = ", "Endpoint = ", "AllowedIPs = "];

#[derive(Args)]
pub struct Arguments {
    /// This machine's name in the cluster. `cairn node remove` ends its access
    #[arg(long, default_value = "operator")]
    name: NodeName,
    /// The file for wg-quick, or - for standard output [default: cairn.conf in the workspace, unless that is encrypted]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let cluster = Cluster::open(context)?;
    let workspace = &cluster.workspace;
    let secrets = workspace.owner()?.secrets;
    let keys = workspace.secrets().vpn_keys(&secrets)?;
    let named = arguments.output.unwrap_or_else(|| workspace.path(FILE));
    let kind = "what `cairn vpn` wrote for this cluster";
    let destination = Destination::choose(&named, kind, |file| is_ours(file, &keys))?;
    if let Some(file) = &destination.file {
        workspace.check_key_allowed_at(file)?;
    }
    // Kept, so that running this again gives the same address with the nodes of today.
    let key = workspace.secrets().vpn_key(&arguments.name, &secrets)?;
    let request =
        api::EnrolPeerRequest { name: arguments.name.to_string(), wireguard_key: key.wireguard_key().to_string() };
    let reply = cluster.call(registry, async |mut client| client.enrol_peer(request.clone()).await).await?;
    let own: Record = required("record", reply.record)?;
    let nodes = api::NodeRecord::check_all(reply.nodes)?;

    destination.write_key(wg_quick(&key, &own, &nodes, field("service_range", &reply.service_range)?))?;
    let (name, address, path) = (&own.name, own.addresses.mesh, &destination.path);
    context.output.result(
        &json!({ "name": name, "id": own.id, "mesh_address": address, "file": path }),
        format_args!("{name} is {address} on the mesh. Connect with: sudo wg-quick up {path}"),
    )
}

/// Whether the workspace has the file's key, and the user has added no setting to it.
fn is_ours(file: &Path, keys: &[(String, Secret)]) -> bool {
    read(file, text::decode).map(Zeroizing::new).is_ok_and(|text| {
        let is_generated = |line: &str| line.is_empty() || LINES.iter().any(|start| line.starts_with(start));
        let has_key = |key: &Secret| text.contains(Zeroizing::new(BASE64_STANDARD.encode(key.expose())).as_str());
        text.lines().all(is_generated) && keys.iter().any(|(_, key)| has_key(key))
    })
}

/// wg-quick runs commands from its file, so only checked values go into it.
fn wg_quick(key: &Secret, own: &Record, nodes: &[Record], services: Ipv4Net) -> Zeroizing<String> {
    let private = Zeroizing::new(BASE64_STANDARD.encode(key.expose()));
    let address = own.addresses.mesh;
    let mut text =
        Zeroizing::new(format!("[Interface]\nPrivateKey = {}\nAddress = {address}/32\nMTU = {MTU}\n", *private));
    // Any node can pass on a Service's traffic, and a control plane is trusted to.
    let gateway =
        nodes.iter().filter(|node| node.is_control_plane()).max_by_key(|node| node.healthy).map(|node| node.id);
    for (node, status) in nodes.iter().filter_map(|node| Some((node, node.status()?))) {
        let services = if Some(node.id) == gateway { format!(", {services}") } else { String::new() };
        text.push_str(&format!(
            "\n# {}\n[Peer]\nPublicKey = {}\nEndpoint = {}\nAllowedIPs = {}/32, {}{services}\n",
            node.name,
            BASE64_STANDARD.encode(node.wireguard.0),
            SocketAddr::new(status.address, ports::WIREGUARD),
            node.addresses.mesh,
            node.addresses.pods,
        ));
    }
    text
}
