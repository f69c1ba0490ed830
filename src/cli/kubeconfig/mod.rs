//! `cairn kubeconfig`: issues and revokes kubeconfigs, and is kubectl's credential plug-in.

mod file;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::json;
use zeroize::Zeroizing;

use super::cluster::Cluster;
use super::operator::call;
use super::{Context, times};
use crate::channel::api;
use crate::model::{Digest, Secret};
pub use file::{File, take_key_out};

#[derive(Args)]
pub struct Arguments {
    /// At most 365d. An operator's ends with the credential, if that is sooner
    #[arg(long, default_value = "30d", value_name = "TIME", value_parser = times::span)]
    valid_for: Duration,
    /// A new file, a kubeconfig to add to, or - for standard output [default: kubeconfig in the workspace]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// First end all of the owner's kubeconfigs, with their open connections
    #[arg(long)]
    revoke: bool,
    /// Print a new certificate and key for kubectl, which runs this as its credential plug-in
    #[arg(long, conflicts_with_all = ["output", "revoke"])]
    exec_credential: bool,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let cluster = Cluster::open(context)?;
    let request = api::IssueKubeconfigRequest { seconds: arguments.valid_for.as_secs() };
    let issue = || call(&cluster, async move |mut client| client.issue_kubeconfig(request).await);
    if arguments.exec_credential {
        let issued = issue().await?;
        let credential = file::exec_credential(&Zeroizing::new(issued.kubeconfig), &times::show(issued.expires))?;
        return context.output.result(&credential, &credential);
    }

    let file = File::open(&cluster.workspace, arguments.output.as_deref())?;
    if arguments.revoke {
        let request = api::RevokeOwnerKubeconfigsRequest { series: Digest::of(Secret::random().expose()).to_string() };
        let revoked = call(&cluster, async |mut client| client.revoke_owner_kubeconfigs(request.clone()).await);
        revoked.await.context("cannot revoke the owner's kubeconfigs")?;
        context.output.note("Revoked the owner's earlier kubeconfigs.");
    }
    let api::IssuedKubeconfig { kubeconfig, user, expires } = issue().await?;
    let (path, plugin) = (file.path().to_owned(), file.needs_plugin());
    file.write(&Zeroizing::new(kubeconfig))?;

    let expires = (!plugin).then(|| times::show(expires));
    let text = match &expires {
        Some(expires) => format!("{path} names {user}, until {expires}."),
        None => format!("{path} names {user}. It holds no key: kubectl runs `cairn`, which opens this workspace."),
    };
    context.output.result(&json!({ "kubeconfig": path, "user": user, "expires": expires, "plugin": plugin }), text)
}
