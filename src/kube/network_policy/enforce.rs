//! Keeps a node's nftables in step with its rules and its pods.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_host::net::attachments::Attachments;
use cairn_host::net::firewall::run_script;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::compile::{compile, hooks};

/// From here on a pod gets no traffic before it has rules. Those that an earlier agent gave rules keep them.
pub async fn hold_new_pods() -> Result<()> {
    run_script(&hooks()).await.context("cannot set up the table for NetworkPolicy")
}

/// Changes nothing until there are rules. It calls `in_step` whenever the kernel has them all.
pub async fn enforce(
    root: &Path,
    rules: &watch::Sender<Option<api::NetworkRules>>,
    in_step: impl Fn(),
) -> Result<Infallible> {
    let mut rules = rules.subscribe();
    let (attachments, mut applied) = (Arc::new(Attachments::watch(root)?), None);
    loop {
        let (current, pods) = (rules.borrow_and_update().clone(), attachments.clone());
        let script = spawn_blocking(move || current.map(|rules| anyhow::Ok(compile(&rules, &pods.list()?)))).await?;
        if let Some(script) = script.transpose()?.filter(|script| Some(script) != applied.as_ref()) {
            run_script(&script).await?;
            applied = Some(script);
        }
        in_step();
        tokio::select! {
            changed = rules.changed() => changed?,
            changed = attachments.changed() => changed?,
        }
    }
}
