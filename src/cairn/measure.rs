//! `cairn image measure`: what a boot of an image must leave in the TPM or the RTMRs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use cairn_attest::AcceptedImage;
use cairn_cloud::user_data;
use cairn_image::measure::{Rtmrs, image_file, measure};
use cairn_model::{AgentEvent, ClusterId, Digest384, Identity, Invalid, NodeConfig, NodeId, Role};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::context::Context;
use super::input::read;

#[derive(Args)]
pub struct Arguments {
    /// A disk image, a UKI, or the folder that holds cairn.raw
    file: PathBuf,
    /// Also predict PCR 15 of an unprovisioned node with this configuration
    #[arg(long, value_name = "NODE_CONFIG")]
    config: Option<PathBuf>,
    /// Also predict PCR 15 once the node is a member with this ID
    #[arg(long, value_name = "ID", requires_all = ["config", "role"])]
    node_id: Option<NodeId>,
    /// The member's role: control-plane or worker
    #[arg(long, requires = "node_id")]
    role: Option<Role>,
    /// The member's cluster [default: the one that the configuration joins]
    #[arg(long, value_name = "ID", requires = "node_id")]
    cluster_id: Option<ClusterId>,
}

/// Values in hex.
#[derive(Default, Serialize)]
struct Pcrs {
    sha256: BTreeMap<u8, String>,
    sha384: BTreeMap<u8, String>,
}

#[derive(Serialize)]
struct PolicyEntry {
    images: [AcceptedImage; 1],
}

pub fn run(arguments: &Arguments, context: &Context) -> Result<()> {
    let events = agent_events(arguments)?;
    let image = measure(&arguments.file)?;
    let sha256 = [(4, image.pcr4), (9, image.measurements.pcr9), (11, image.measurements.pcr11)];
    let mut pcrs = events.get(..1).map(Pcrs::after).unwrap_or_default();
    pcrs.sha256.extend(sha256.map(|(index, value)| (index, value.to_string())));
    pcrs.sha384.extend(image.sha384.iter().map(|(index, value)| (*index, hex::encode(value))));
    let member_pcrs = events.get(..2).map(Pcrs::after);

    let entry = toml::to_string(&PolicyEntry { images: [AcceptedImage::new(image.measurements.clone())] })?;
    let as_member = member_pcrs.as_ref().map(|pcrs| pcrs.comments(" as a member")).unwrap_or_default();
    let rtmrs = image.rtmrs.as_ref().map(|Rtmrs { rtmr1, rtmr2, rtmr2_with_tpm }| {
        format!("# RTMR 1: {rtmr1}\n# RTMR 2: {rtmr2}\n# RTMR 2 beside a TPM: {rtmr2_with_tpm}\n")
    });
    let rtmrs = rtmrs.unwrap_or_default();
    let text = format!("# systemd-stub {}\n{}{as_member}{rtmrs}{entry}", image.stub, pcrs.comments(""));
    let value = json!({
        "file": image_file(&arguments.file)?.to_string_lossy(),
        "stub": image.stub,
        "pcrs": pcrs,
        "member_pcrs": member_pcrs,
        "rtmrs": image.rtmrs,
        "measurements": image.measurements,
        "kubernetes": image.kubernetes,
    });
    context.output.result(&value, text)
}

/// As much of the agent's log as the arguments fix.
fn agent_events(arguments: &Arguments) -> Result<Vec<AgentEvent>> {
    let Some(path) = &arguments.config else { return Ok(Vec::new()) };
    let bytes = read(path, |bytes| user_data::unwrap(bytes.to_vec()))?;
    let config = NodeConfig::parse(&bytes).with_context(|| path.display().to_string())?;
    let mut events = vec![AgentEvent::Configuration(bytes)];
    if let (Some(node), Some(role)) = (arguments.node_id, arguments.role) {
        let cluster = match (arguments.cluster_id, config.join.map(|join| join.cluster_id)) {
            (Some(given), Some(joined)) if given != joined => {
                Err(Invalid(format!("the configuration joins cluster {joined} and no other; leave out --cluster-id")))
            }
            (Some(cluster), _) | (_, Some(cluster)) => Ok(cluster),
            (None, None) => Err(Invalid("the configuration names no cluster; add --cluster-id".into())),
        }?;
        events.push(AgentEvent::Identity(Identity { owner: config.owner_key.owner_id(), cluster, node, role }));
    }
    Ok(events)
}

impl Pcrs {
    fn after(events: &[AgentEvent]) -> Self {
        let sha384 = Digest384::replay(events.iter().map(|event| Digest384::of(event.encode())));
        Self {
            sha256: [(AgentEvent::PCR, AgentEvent::replay(events).to_string())].into(),
            sha384: [(AgentEvent::PCR, sha384.to_string())].into(),
        }
    }

    fn comments(&self, when: &str) -> String {
        let lines = [("SHA-256", &self.sha256), ("SHA-384", &self.sha384)].into_iter().flat_map(|(bank, values)| {
            values.iter().map(move |(index, value)| format!("# {bank} PCR {index:2}{when}: {value}\n"))
        });
        lines.collect()
    }
}
