//! `cairn image measure`: what a boot of an image must leave in the TPM.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result};
use serde::Serialize;
use serde_json::json;

use super::Context;
use crate::evidence::AcceptedImage;
use crate::host::files;
use crate::image::measure::{image_file, measure};
use crate::model::{AgentEvent, Digest, NodeConfig};

pub fn run(file: &Path, config: Option<&Path>, context: &Context) -> Result<()> {
    let pcr15 = config.map(pristine_pcr).transpose()?;
    let image = measure(file)?;
    let mut pcrs = BTreeMap::from([(4, image.pcr4), (9, image.measurements.pcr9), (11, image.measurements.pcr11)]);
    pcrs.extend(pcr15.map(|value| (AgentEvent::PCR, value)));

    #[derive(Serialize)]
    struct PolicyEntry {
        images: [AcceptedImage; 1],
    }
    let accepted = AcceptedImage::new(image.measurements.clone());
    let comments: String = pcrs.iter().map(|(index, value)| format!("# PCR {index:2}: {value}\n")).collect();
    let text = comments + &toml::to_string(&PolicyEntry { images: [accepted] })?;
    let value = json!({ "file": image_file(file)?.to_string_lossy(), "pcrs": { "sha256": pcrs }, "measurements": image.measurements, "kubernetes": image.kubernetes });
    context.output.result(&value, text)
}

/// The agent's register on a node with this configuration and no identity yet.
fn pristine_pcr(config: &Path) -> Result<Digest> {
    let bytes = files::read(config, NodeConfig::MAX_BYTES)?;
    NodeConfig::parse(&bytes).with_context(|| config.display().to_string())?;
    Ok(AgentEvent::replay([&AgentEvent::Configuration(bytes)]))
}
