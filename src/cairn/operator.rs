//! `cairn operator`: credentials that let the owner key stay offline.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use cairn_api as api;
use cairn_api::operators_client::OperatorsClient;
use cairn_channel::ClusterCa;
use cairn_model::{ClusterFile, Invalid, Level, Operator, OperatorName, Settings, SigningKey};
use cairn_os::files;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::cluster::Cluster;
use super::context::Context;
use super::input::MAX_FILE_BYTES;
use super::output::table;
use super::workspace::user::{self, OperatorFile};
use super::workspace::{CLUSTER_FILE, NODES_FILE, POLICY_FILE};
use super::{manifest, private_keys, times};

/// In the workspace.
pub const FOLDER: &str = "operators";

#[derive(Subcommand)]
pub enum Command {
    /// Issue a credential, in a workspace folder that holds none of the owner's secrets
    Add(Add),
    /// List the credentials, and when they end
    List,
    /// End a credential, with its kubeconfigs and its open connections
    Revoke { name: OperatorName },
}

#[derive(Args)]
pub struct Add {
    name: OperatorName,
    /// admin or reader
    #[arg(long, default_value = "reader")]
    level: Level,
    /// Such as 12h or 30d
    #[arg(long, default_value = "90d", value_name = "TIME", value_parser = times::span)]
    valid_for: Duration,
    /// A new folder [default: operators/NAME in the workspace, unless that is encrypted]
    #[arg(long, value_name = "DIR", value_parser = files::output_folder)]
    output: Option<PathBuf>,
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    let cluster = Cluster::open(context)?;
    match command {
        Command::Add(arguments) => add(&cluster, arguments, context).await,
        Command::List => {
            let list = cluster
                .call(OperatorsClient::new, async |mut it| it.list_operators(api::ListOperatorsRequest {}).await);
            let rows: Vec<_> = list.await?.check()?.iter().map(row).collect();
            let text = table(&rows, &["name", "level", "state", "expires", "id"]);
            context.output.result(&json!({ "operators": rows }), text)
        }
        Command::Revoke { name } => {
            let request = api::RevokeOperatorRequest { name: name.to_string() };
            cluster.call(OperatorsClient::new, async |mut it| it.revoke_operator(request.clone()).await).await?;
            context.output.result(&json!({ "name": name }), format_args!("Revoked {name}."))
        }
    }
}

async fn add(cluster: &Cluster, Add { name, level, valid_for, output }: Add, context: &Context) -> Result<()> {
    let (workspace, owner) = (&cluster.workspace, cluster.workspace.owner()?);
    let folder = std::path::absolute(output.unwrap_or_else(|| workspace.path(FOLDER).join(name.as_str())))?;
    let policy = files::read(&workspace.path(POLICY_FILE), MAX_FILE_BYTES)?;
    let nodes = files::read(&workspace.path(NODES_FILE), MAX_FILE_BYTES)?;
    // The settings name logins, and files that the operator does not get.
    let public = toml::to_string_pretty(&ClusterFile { settings: Settings::default(), ..workspace.cluster_alone()? })?;
    workspace.check_key_allowed_at(&folder)?;
    make_empty(&folder)?;

    let (key, expires) = (SigningKey::random(), times::now().saturating_add_unsigned(valid_for.as_secs()));
    let ca = ClusterCa::certify(&owner.key, &owner.secrets, owner.credentials.generation())?;
    let certificates = ca.issue_operator(&key.public(), expires)?;
    let operator = Operator { id: key.public().operator_id(), name: name.clone(), level, expires, revoked: false };
    let request = api::Operator::from(&operator);
    cluster.call(OperatorsClient::new, async |mut it| it.add_operator(request.clone()).await).await?;

    let write = || {
        private_keys::cover_workspace(&folder)?;
        let credential = Zeroizing::new(toml::to_string(&OperatorFile { name: name.clone(), key, certificates })?);
        files::create(&folder.join(user::FILE), credential, files::SECRET)?;
        manifest::create(&folder, &workspace.facts()?)?;
        files::create(&folder.join(CLUSTER_FILE), &public, files::PUBLIC)?;
        files::create(&folder.join(POLICY_FILE), &policy, files::PUBLIC)?;
        files::create(&folder.join(NODES_FILE), &nodes, files::PUBLIC)
    };
    write().with_context(|| format!("{name} has no workspace; revoke the credential, and add it again"))?;
    let (mut value, path) = (row(&operator), folder.display().to_string());
    let text = format!("The {level} {name} has access until {}. Hand over in private: {path}", times::show(expires));
    value["workspace"] = path.into();
    context.output.result(&value, text)
}

fn make_empty(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| folder.read_dir());
    if made.map_err(|error| Invalid(format!("cannot make {}: {error}", folder.display())))?.next().is_some() {
        bail!(Invalid(format!("{} is not empty; remove it, or name another with --output", folder.display())));
    }
    Ok(())
}

fn row(operator: &Operator) -> Value {
    json!({
        "name": operator.name,
        "id": operator.id,
        "level": operator.level,
        "state": operator.state(times::now()),
        "expires": times::show(operator.expires),
    })
}
