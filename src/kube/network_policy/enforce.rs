//! Keeps a node's nftables in step with its rules and its pods.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_host::net::attachments::Attachments;
use cairn_host::net::firewall::run_script;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::compile::{compile, hooks};

const RETRY: Duration = Duration::from_secs(1);

/// From here on a pod gets no traffic before it has rules. Those that an earlier agent gave rules keep them.
pub async fn hold_new_pods() -> Result<()> {
    run_script(&hooks()).await.context("cannot set up the table for NetworkPolicy")
}

/// Changes nothing until there are rules. `root` is `/`, except in tests.
pub async fn enforce(root: &Path, rules: &watch::Sender<Option<api::NetworkRules>>) -> Infallible {
    let mut last_cause = String::new();
    loop {
        let Err(error) = follow(root, rules.subscribe()).await;
        let cause = format!("{error:#}");
        if cause != last_cause {
            tracing::error!("cannot apply NetworkPolicy, so new pods get no traffic: {cause}");
            last_cause = cause;
        }
        sleep(RETRY).await;
    }
}

async fn follow(root: &Path, mut rules: watch::Receiver<Option<api::NetworkRules>>) -> Result<Infallible> {
    let (attachments, mut applied) = (Arc::new(Attachments::watch(root)?), None);
    loop {
        let (current, pods) = (rules.borrow_and_update().clone(), attachments.clone());
        let script = spawn_blocking(move || current.map(|rules| anyhow::Ok(compile(&rules, &pods.list()?)))).await?;
        if let Some(script) = script.transpose()?.filter(|script| Some(script) != applied.as_ref()) {
            run_script(&script).await?;
            applied = Some(script);
        }
        tokio::select! {
            changed = rules.changed() => changed?,
            changed = attachments.changed() => changed?,
        }
    }
}
