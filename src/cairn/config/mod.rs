//! `cairn config`: checks and writes configuration files.

mod check;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use cairn_model::{Endpoint, JoinConfig, NodeConfig, NodeName, Role, StaticNetwork, Tag, VendorUrls};
use cairn_os::files;
use clap::{Args, Subcommand};
use ipnet::Ipv4Net;

use super::context::Context;
use super::destination::Destination;
use super::input::read;
use super::workspace::Workspace;

#[derive(Subcommand)]
pub enum Command {
    /// Check a cluster.toml, a policy or a node's configuration, and print it as understood
    Check { file: PathBuf },
    /// Write a node's configuration. It holds no secret
    Node(Box<Node>),
}

#[derive(Args)]
pub struct Node {
    /// The node's name [default: its instance's in a cloud, or its host name from DHCP]
    #[arg(long)]
    name: Option<NodeName>,
    /// Have the node ask this control plane, by itself, to join as a worker
    #[arg(long, value_name = "ENDPOINT")]
    join: Vec<Endpoint>,
    /// In a cloud, have it ask the instances with this tag [without a value: the tag that control planes give themselves]
    #[arg(long, value_name = "KEY=VALUE")]
    join_tag: Option<Option<Tag>>,
    /// A static address with its prefix length [default: DHCP]
    #[arg(long, value_name = "ADDRESS/LENGTH", value_parser = trimmed::<Ipv4Net>)]
    address: Option<Ipv4Net>,
    /// The default router
    #[arg(long, requires = "address", value_parser = trimmed::<Ipv4Addr>)]
    gateway: Option<Ipv4Addr>,
    /// A name server
    #[arg(long, requires = "address", value_parser = trimmed::<IpAddr>)]
    dns: Vec<IpAddr>,
    /// An NTP server [default: those from DHCP, or else the hypervisor's clock]
    #[arg(long, value_name = "HOST")]
    ntp: Vec<Endpoint>,
    /// On SEV-SNP, have it fetch its VCEK from AMD's key distribution service, or a mirror, at this URL
    #[arg(long, value_name = "URL")]
    amd_url: Option<String>,
    /// On TDX, have it fetch its collateral from Intel's provisioning service, or a PCCS, at this URL
    #[arg(long, value_name = "URL")]
    intel_url: Option<String>,
    /// Write it to this file instead of printing it
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Check { file } => check::run(&file, context),
        Command::Node(node) => write_node(*node, context),
    }
}

fn write_node(node: Node, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let facts = workspace.facts()?;
    let tag = node.join_tag.map(|tag| tag.unwrap_or_else(|| Tag::of_role(facts.cluster_id, Role::ControlPlane)));
    let join = JoinConfig { cluster_id: facts.cluster_id, endpoints: node.join, tag };
    let config = NodeConfig {
        owner_key: facts.owner_key,
        name: node.name,
        ntp: node.ntp,
        join: Some(join).filter(|join| !join.endpoints.is_empty() || join.tag.is_some()),
        network: node.address.map(|address| StaticNetwork { address, gateway: node.gateway, dns: node.dns, mtu: None }),
        collateral: VendorUrls { amd: node.amd_url, intel: node.intel_url },
    };
    let config = check::parse_node(toml::to_string(&config)?.as_bytes())?;
    check::against_ranges(&config, workspace.folder(), context)?;
    let text = toml::to_string(&config)?;
    match node.output {
        Some(path) => {
            let kind = "what `cairn config node` wrote for this cluster";
            Destination::choose(&path, kind, |file| is_ours(file, &config))?.write(text, files::PUBLIC)?;
            context.output.result(&config, format_args!("Wrote {}", path.display()))
        }
        None => context.output.result(&config, text),
    }
}

/// Whether this command can write the file again: it names the same owner, and nobody has edited it.
fn is_ours(file: &Path, new: &NodeConfig) -> bool {
    let check = |bytes: &[u8]| {
        let old = NodeConfig::parse(bytes)?;
        let is_generated = toml::to_string(&old).is_ok_and(|text| text.as_bytes() == bytes);
        Ok(is_generated && old.owner_key == new.owner_key && old.network.is_none_or(|network| network.mtu.is_none()))
    };
    read(file, check).unwrap_or(false)
}

fn trimmed<T: FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}
