//! `cairn key`: data keys, and the key for Kubernetes' Secrets.

use std::time::Duration;

use anyhow::{Result, ensure};
use cairn_api as api;
use cairn_api::keys_client::KeysClient;
use cairn_model::{DataKeyId, DataKeyLength};
use clap::Subcommand;
use serde_json::json;
use tokio::time::{Instant, sleep};
use zeroize::Zeroizing;

use super::cluster::Cluster;
use super::context::Context;

/// For a page of Secrets, or for a silent control plane, under emulation.
const STEP_LIMIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_secs(3);

#[derive(Subcommand)]
pub enum Command {
    /// Print a key of the owner's as hex. The same ID and length always give the same key
    Get {
        /// Your name for it
        id: DataKeyId,
        /// From 16 to 1024
        #[arg(long, default_value_t = 32, value_name = "BYTES")]
        length: u32,
    },
    /// Show which key encrypts Kubernetes' Secrets
    Status,
    /// Encrypt Kubernetes' Secrets under a new key. Run it again to resume
    Rotate {
        /// How long the API servers may take to change keys
        #[arg(long, default_value_t = 300, value_name = "SECONDS")]
        wait: u32,
    },
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Get { id, length } => {
            DataKeyLength::try_from(length)?;
            let cluster = Cluster::open(context)?;
            let request = api::GetDataKeyRequest { id: id.as_str().into(), length };
            let reply = cluster.call(KeysClient::new, async |mut it| it.get_data_key(request.clone()).await).await?;
            let key = Zeroizing::new(hex::encode(reply.key));
            context.output.result(&json!({ "id": id.as_str(), "length": length, "key": *key }), &*key)
        }
        Command::Status => {
            let api::KmsState { epoch, rotating } = state(&Cluster::open(context)?).await?;
            let text = if rotating {
                format!("The rotation to epoch {epoch} is unfinished. `cairn key rotate` resumes it.")
            } else {
                format!("Secrets are encrypted under the key of epoch {epoch}.")
            };
            context.output.result(&json!({ "epoch": epoch, "rotating": rotating }), text)
        }
        Command::Rotate { wait } => rotate(Duration::from_secs(wait.into()), context).await,
    }
}

async fn rotate(wait: Duration, context: &Context) -> Result<()> {
    let (cluster, output) = (Cluster::open(context)?, &context.output);
    let state = state(&cluster).await?;
    // Every call names the epoch, so one that is repeated begins no second rotation.
    let epoch = if state.rotating { state.epoch } else { state.epoch.saturating_add(1) };
    let verb = if state.rotating { "Resuming" } else { "Beginning" };
    output.step(format_args!("{verb} the rotation to epoch {epoch}"));
    let (request, deadline) = (api::RotateKmsKeyRequest { epoch }, Instant::now() + wait);
    let (mut rewritten, mut shown) = (0_u64, String::new());
    loop {
        let step =
            cluster.call_within(STEP_LIMIT, KeysClient::new, async |mut it| it.rotate_kms_key(request).await).await?;
        if step.finished {
            let text = format!("Secrets are encrypted under the key of epoch {epoch}. This run rewrote {rewritten}.");
            return output.result(&json!({ "epoch": epoch, "rewritten": rewritten }), text);
        }
        if step.rewritten > 0 {
            rewritten += u64::from(step.rewritten);
            output.step(format_args!("Rewriting Secrets: {rewritten} so far"));
        }
        if step.waiting_for.is_empty() {
            continue;
        }
        let causes: Vec<_> = step.waiting_for.iter().map(|(name, cause)| format!("{name} ({cause})")).collect();
        let causes = causes.join(", ");
        let advice = "run this again to resume, and first mend or remove a node that is down";
        ensure!(Instant::now() < deadline, "gave up waiting for {causes}; {advice}");
        output.step_if_new(&mut shown, format!("Waiting for {causes}"));
        sleep(POLL).await;
    }
}

async fn state(cluster: &Cluster) -> Result<api::KmsState> {
    Ok(cluster.call(KeysClient::new, async |mut it| it.get_kms_state(api::GetKmsStateRequest {}).await).await?)
}
