//! `cairn upgrade --retire`: the end of an old image, in the slots, the seals and the policy.

use anyhow::{Context as _, Result, bail};
use cairn_api as api;
use cairn_attest::Policy;
use cairn_model::text::quoted;
use cairn_model::{Digest, Invalid};
use futures::StreamExt;
use serde_json::json;

use super::plan::{attested, root_hash};
use super::session::{Node, Session, Survey};
use crate::direct::reply;

const NODES_AT_ONCE: usize = 32;

pub async fn run(session: &Session<'_>, survey: &Survey, name: &str) -> Result<()> {
    let (output, mut policy) = (&session.context.output, session.cluster.workspace.policy()?);
    let image = check(survey, &policy, name)?;
    policy.images.retain(|entry| root_hash(entry) != Some(image));
    session.preview(&policy).await?;
    let dry_run = session.arguments.dry_run;
    let value = json!({ "retired": name, "dry_run": dry_run });
    if dry_run {
        return output.result(&value, format_args!("No node runs {name}, so it can be retired. Nothing was changed."));
    }

    // First, or the host could boot the image once its seal is gone, have it unlocked, and so get a new seal.
    session.send_policy(&policy).await?;
    output.step("Emptying the slots, and replacing the seals");
    let retire_on = &async |node: &Node| {
        let mut client = session.dial(&node.record, &node.endpoint).await?;
        reply(client.retire_slot(api::RetireSlotRequest { root_hash: image.to_string() })).await.map(drop)
    };
    let outcomes: Vec<_> = futures::stream::iter(&survey.nodes).map(retire_on).buffered(NODES_AT_ONCE).collect().await;
    for (node, outcome) in survey.nodes.iter().zip(outcomes) {
        let node_name = &node.record.name;
        match outcome {
            Err(error) if !node.record.is_control_plane() => {
                output.step(format_args!("warning: {node_name} keeps a slot that will not be unlocked: {error:#}"))
            }
            outcome => outcome.with_context(|| format!("{node_name} may have kept its seal; run this again"))?,
        }
    }
    // Last, so that the name is still there for another run.
    session.save_policy(&policy)?;
    output.result(&value, format_args!("{name} is retired."))
}

/// Returns the root hash of the image, unless something keeps it from being retired.
pub fn check(survey: &Survey, policy: &Policy, name: &str) -> Result<Digest> {
    let unknown =
        || Invalid(format!("policy.toml has no image {} with a root hash; give a name from [[images]]", quoted(name)));
    let image = policy.images.iter().find(|image| image.name == name).and_then(root_hash).ok_or_else(unknown)?;
    for node in &survey.nodes {
        let is_control_plane = node.record.is_control_plane();
        // A worker's word alone would let one that was taken over keep a flawed image accepted.
        let says_so = is_control_plane && node.slots.as_ref().is_ok_and(|slots| slots.running == image.to_string());
        if says_so || attested(policy, node).and_then(root_hash) == Some(image) {
            bail!("{} runs {name}; upgrade or remove it first", node.record.name);
        }
        if node.held {
            bail!("the upgrade of {} has not ended; run that command again first", node.record.name);
        }
        if let (true, Err(error)) = (is_control_plane, &node.slots) {
            bail!("{} would keep its seal for {name}: {error:#}", node.record.name);
        }
    }
    Ok(image)
}

/// For each of the images, the command that retires it, or why that has to wait.
pub fn advice(survey: &Survey, policy: &Policy, names: impl IntoIterator<Item = String>) -> String {
    let line = |name: String| match check(survey, policy, &name) {
        Ok(_) => format!("Once you will not roll back, end the old image:\n  cairn upgrade --retire {name}\n"),
        Err(obstacle) => format!("{name} cannot be retired yet: {obstacle}\n"),
    };
    let is_accepted = |name: &String| policy.images.iter().any(|image| image.name == *name);
    names.into_iter().filter(is_accepted).map(line).collect()
}

#[cfg(test)]
mod tests {
    use cairn_model::Role;

    use super::super::plan::tests::{NEW, OLD, node, policy, survey};
    use super::*;

    fn advice_with(plane: Digest, worker: Node) -> String {
        advice(&survey(vec![node("first", Role::ControlPlane, plane), worker]), &policy(), ["old".to_owned()])
    }

    #[test]
    fn only_a_retirement_that_would_pass_is_suggested() {
        let worker = |image| node("worker", Role::Worker, image);
        assert!(advice_with(NEW, worker(NEW)).contains("cairn upgrade --retire old"));
        for (advice, cause) in [(advice_with(OLD, worker(NEW)), "first"), (advice_with(NEW, worker(OLD)), "worker")] {
            assert!(!advice.contains("--retire") && advice.contains(&format!("{cause} runs old")), "{advice}");
        }
    }

    #[test]
    fn a_workers_word_keeps_no_image_accepted() {
        let mut worker = node("worker", Role::Worker, NEW);
        worker.slots.as_mut().unwrap().running = OLD.to_string();
        assert_eq!(check(&survey(vec![worker]), &policy(), "old").unwrap(), OLD);
    }
}
