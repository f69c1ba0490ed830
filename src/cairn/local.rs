//! `cairn local`: a cluster under QEMU on this machine.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use cairn_image::local::{self, Cairn, Cluster, Node, Options};
use clap::Subcommand;
use serde_json::{Value, json};

use super::context::{Context, block_on};
use super::output::Output;

const DEFAULT_WORKSPACE: &str = "local";

#[derive(Subcommand)]
pub enum Command {
    /// Make a cluster in the workspace (default: ./local), or resume it, and wait until all nodes are Ready and DNS answers
    Up(Options),
    /// Power the cluster off and delete it
    Down,
    /// Cut the power of one node, or of all
    Stop { node: Option<String> },
    /// Press the power button of one node, or of all, and wait until they are off
    Shutdown { node: Option<String> },
    /// Restore the power of one node, or of all
    Start { node: Option<String> },
    /// Put the images of an archive on the nodes, where they stay until they are unloaded
    Load { file: PathBuf },
    /// Delete a loaded image from the nodes
    Unload { image: String },
    #[command(hide = true)]
    Supervise,
}

pub fn workspace(context: &Context) -> &Path {
    context.workspace.as_deref().unwrap_or(Path::new(DEFAULT_WORKSPACE))
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    let workspace = workspace(context);
    super::manifest::load(workspace)?;
    let cairn = Cairn(std::env::current_exe().context("cannot find the running executable")?);
    let output = &context.output;
    let progress = &|step: &str| output.step(step);
    let open = |name: Option<String>| -> Result<(Cluster, Vec<Node>)> {
        let cluster = Cluster::open(workspace)?;
        let nodes = cluster.select(name.as_deref())?;
        Ok((cluster, nodes))
    };
    match command {
        Command::Up(options) => show_cluster(output, &block_on(local::up(&cairn, workspace, &options, progress))?),
        Command::Down => {
            let removed = block_on(local::down(workspace))?;
            let text = if removed { "Removed the cluster in" } else { "There is no local cluster in" };
            output.result(&json!({ "removed": removed }), format_args!("{text} {}", workspace.display()))
        }
        Command::Stop { node } => {
            let (cluster, nodes) = open(node)?;
            block_on(local::stop(&cluster, &nodes))?;
            show_nodes(output, &cluster, &nodes, "Off")
        }
        Command::Shutdown { node } => {
            let (cluster, nodes) = open(node)?;
            block_on(local::shutdown(&cluster, &nodes, progress))?;
            show_nodes(output, &cluster, &nodes, "Off")
        }
        Command::Start { node } => {
            let (mut cluster, nodes) = open(node)?;
            block_on(local::start(&cairn, &mut cluster, &nodes, progress))?;
            show_nodes(output, &cluster, &nodes, "On")
        }
        Command::Load { file } => {
            let cluster = Cluster::open(workspace)?;
            let (nodes, mut result) = block_on(local::load(&cairn, &cluster, &file, progress))?;
            let names: Vec<String> = nodes.iter().map(Node::name).collect();
            let by_digest = result["by_digest"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let listed: String = by_digest.map(|image| format!("\n  {image}")).collect();
            result["nodes"] = nodes.iter().map(|node| shown(&cluster, node)).collect();
            output.result(&result, format_args!("Loaded on: {}{listed}", names.join(", ")))
        }
        Command::Unload { image } => {
            let cluster = Cluster::open(workspace)?;
            let nodes = block_on(local::unload(&cairn, &cluster, &image, progress))?;
            show_nodes(output, &cluster, &nodes, "Unloaded from")
        }
        Command::Supervise => local::supervisor::run(workspace),
    }
}

fn shown(cluster: &Cluster, node: &Node) -> Value {
    json!({
        "name": node.name(),
        "role": node.role,
        "endpoint": node.endpoint(),
        "address": node.address(),
        "console": cluster.console(node).display().to_string(),
    })
}

fn show_cluster(output: &Output, cluster: &Cluster) -> Result<()> {
    let members = || cluster.plan.nodes.iter().filter(|node| node.member);
    let nodes: Vec<_> = members().map(|node| shown(cluster, node)).collect();
    let kubeconfig = cluster.kubeconfig().display().to_string();
    let row = |node: &Node| format!("{:<17}{:<17}{}\n", node.name(), node.endpoint(), cluster.console(node).display());
    let text = format!(
        "{:<17}{:<17}CONSOLE\n{}\nAll nodes are Ready. To use the cluster:\n  export KUBECONFIG='{}'",
        "NODE",
        "AGENT",
        members().map(row).collect::<String>(),
        kubeconfig.replace('\'', r"'\''"),
    );
    let workspace = cluster.workspace.display().to_string();
    output.result(&json!({ "workspace": workspace, "kubeconfig": kubeconfig, "nodes": nodes }), text)
}

fn show_nodes(output: &Output, cluster: &Cluster, nodes: &[Node], label: &str) -> Result<()> {
    let names: Vec<String> = nodes.iter().map(Node::name).collect();
    let nodes: Vec<_> = nodes.iter().map(|node| shown(cluster, node)).collect();
    output.result(&json!({ "nodes": nodes }), format_args!("{label}: {}", names.join(", ")))
}
