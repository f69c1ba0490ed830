//! `cairn config check`: finds out what kind a file is, checks it, and prints it as understood.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context as _, Result};
use cairn_attest::{HardwarePolicy, Policy};
use cairn_cloud::user_data;
use cairn_model::{ClusterFile, Invalid, NodeConfig, text};
use cairn_os::net_settings::{self as settings, Settings};
use serde::Serialize;

use crate::context::Context;
use crate::input::read;
use crate::manifest;
use crate::workspace::{CLUSTER_FILE, parse_cluster};

#[derive(Serialize)]
#[serde(untagged)]
enum File {
    Cluster(Box<ClusterFile>),
    Policy(Box<Policy>),
    Hardware(Box<HardwarePolicy>),
    Node(Box<NodeConfig>),
}

#[derive(Clone, Copy)]
enum Kind {
    Cluster,
    Policy,
    /// What `cairn evidence --policy` takes.
    Hardware,
    Node,
}

/// The keys at the top of each kind. The last wins a tie.
const KEYS: [(Kind, &str); 4] = [
    (Kind::Hardware, "platforms require_report allow_any_acpi roots intermediates svsm snp tdx azure gcp nitro aws"),
    (
        Kind::Policy,
        "version owner_key cluster_id admission minimum_assurance images endorsement firmware reattestation hardware \
         collateral",
    ),
    (
        Kind::Cluster,
        "name endpoint api_server_sans conformance control_plane_namespaces unlock ranges kubernetes cloud settings traffic",
    ),
    (Kind::Node, "owner_key name ntp join network collateral"),
];

pub fn run(path: &Path, context: &Context) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let file = read(path, |bytes| parse(bytes, folder))?;
    match &file {
        File::Policy(policy) => {
            if let Err(missing) = policy.check_usable() {
                context.output.note(format_args!("warning: {missing}"));
            }
        }
        File::Node(config) => {
            let places = [context.workspace.as_deref().unwrap_or(Path::new(".")), folder];
            if let Some(workspace) = places.into_iter().find(|place| is_workspace_of(config, place)) {
                against_ranges(config, workspace, context).with_context(|| path.display().to_string())?;
            }
        }
        File::Cluster(_) | File::Hardware(_) => {}
    }
    context.output.result(&file, toml::to_string_pretty(&file)?)
}

/// A fault in `cluster.toml` is not the configuration's, and only gets a warning.
pub fn against_ranges(config: &NodeConfig, workspace: &Path, context: &Context) -> Result<(), Invalid> {
    match read(&workspace.join(CLUSTER_FILE), ClusterFile::parse) {
        Ok(cluster) => config.check_against(&cluster.ranges),
        Err(error) => {
            context.output.note(format_args!("warning: no address was compared with the cluster's ranges: {error:#}"));
            Ok(())
        }
    }
}

/// With the checks that the node makes as it sets up its network, when it is too late to correct the file.
pub fn parse_node(bytes: &[u8]) -> Result<NodeConfig, Invalid> {
    let config = NodeConfig::parse(bytes)?;
    let Some(network) = &config.network else { return Ok(config) };
    Settings::try_from(network.clone())?;
    let is_nobody = |server: &&IpAddr| match server {
        IpAddr::V4(address) => !settings::is_unicast(*address),
        IpAddr::V6(_) => false,
    };
    if let Some(server) = network.dns.iter().find(is_nobody) {
        return Err(Invalid(format!("{server} cannot be a name server; correct network.dns")));
    }
    Ok(config)
}

fn is_workspace_of(config: &NodeConfig, folder: &Path) -> bool {
    let is_anothers = matches!(manifest::load(folder), Ok(Some(facts)) if facts.owner_key != config.owner_key);
    folder.join(CLUSTER_FILE).exists() && !is_anothers
}

fn parse(bytes: &[u8], folder: &Path) -> Result<File, Invalid> {
    // Only a node's configuration may be wrapped, so the other kinds are read from `bytes`.
    let content = user_data::content(bytes.to_vec())?;
    let table = text::parse_pasted_toml(&content)?;
    let check_certificates =
        |policy: &HardwarePolicy| policy.check_certificates().map_err(|refusal| Invalid(refusal.cause));
    Ok(match kind_of(&table)? {
        Kind::Cluster => {
            let cluster = parse_cluster(bytes, folder)?;
            cluster.check_endpoint()?;
            cluster.cloud.iter().try_for_each(|cloud| cloud.check_images(&cluster.kubernetes))?;
            File::Cluster(cluster.into())
        }
        Kind::Policy => {
            let policy = Policy::parse(bytes)?;
            check_certificates(&policy.hardware)?;
            File::Policy(policy.into())
        }
        Kind::Hardware => {
            let policy: HardwarePolicy = text::parse_toml(bytes)?;
            check_certificates(&policy)?;
            File::Hardware(policy.into())
        }
        Kind::Node => File::Node(parse_node(&content)?.into()),
    })
}

/// The kind with the most of these keys. Misspelt ones count too, so that they get the right suggestion.
fn kind_of(table: &toml::Table) -> Result<Kind, Invalid> {
    let fit = |known: &str| {
        let near = table.keys().filter_map(|key| Some((key, text::closest(key, known.split(' '))?)));
        near.map(|(key, meant)| if key == meant { 2 } else { 1 }).sum::<usize>()
    };
    let best = KEYS.into_iter().max_by_key(|(_, known)| fit(known)).filter(|_| !table.is_empty());
    best.map(|(kind, _)| kind).ok_or_else(|| Invalid("the file sets nothing".into()))
}
