//! `cairn image`: builds and compares node images, and predicts their measurements.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use cairn_attest::AcceptedImage;
use cairn_cloud::user_data;
use cairn_image::build::{Options, STAMP_FILE, output_files};
use cairn_image::measure::{Rtmrs, image_file, measure};
use cairn_image::programs::Choice;
use cairn_model::{AgentEvent, ClusterId, Digest384, Identity, Invalid, NodeConfig, NodeId, Role};
use cairn_os::files;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;

use super::context::Context;
use super::destination;
use super::input::read;

#[derive(Subcommand)]
pub enum Command {
    /// Build a node image: cairn.raw, the disk, cairn.efi, its UKI, and cairn.cdx.json, its SBOM
    Build(Options),
    /// Write an mkosi include that makes your own systemd image a node
    Include {
        /// The static cairnd to put in it [default: the one beside this program, or else compile one]
        #[arg(long, value_name = "FILE")]
        agent: Option<PathBuf>,
        /// The new folder
        #[arg(long, value_name = "DIR", default_value = "cairn", value_parser = files::output_folder)]
        output: PathBuf,
        #[command(flatten)]
        programs: Choice,
    },
    /// Name the sections and files in which two images differ. Exits with 0 if they are the same, and else with 1
    Diff {
        /// A disk image, a UKI, or the folder that holds cairn.raw
        a: PathBuf,
        /// The one to compare it with
        b: PathBuf,
    },
    /// Predict an image's measurements from its file, as an entry for policy.toml
    Measure(Measure),
}

#[derive(Args)]
pub struct Measure {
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

pub fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Build(options) => build(&options, context),
        Command::Include { agent, output, programs } => {
            let progress = &|message: &str| context.output.step(message);
            cairn_image::include::write(agent.as_deref(), &programs, &output, progress)?;
            let folder = output.display().to_string();
            let text = format!("Wrote {folder}. Name it in mkosi.conf, with Include= under [Include]");
            context.output.result(&json!({ "include": folder }), text)
        }
        Command::Diff { a, b } => diff(&a, &b, context),
        Command::Measure(arguments) => predict(&arguments, context),
    }
}

fn build(options: &Options, context: &Context) -> Result<()> {
    let kind = "part of an image that was built here";
    destination::check_folder(&options.output, output_files(), kind, options.output.join(STAMP_FILE).exists())?;
    let built = cairn_image::build::build(options, &|message| context.output.step(message))?;
    if !built.locked {
        let causes = built.departures.join("\n  ");
        context.output.note(format_args!("This is not the locked image, so a rebuild may differ:\n  {causes}"));
    }
    built.warning.iter().for_each(|warning| context.output.note(warning));
    let state = if built.rebuilt { "Built" } else { "Up to date:" };
    context.output.result(&built, format_args!("{state} {} and {}", built.import.display(), built.uki.display()))
}

fn diff(a: &Path, b: &Path, context: &Context) -> Result<()> {
    let found = cairn_image::diff::compare(a, b, &|message| context.output.step(message))?;
    let compared = if found.uki_only { "UKIs" } else { "images" };
    let mut text = if found.same { format!("The {compared} are the same") } else { String::new() };
    for difference in &found.differences {
        text += &format!("{:7}  {:9}  {}\n", difference.change, difference.part, difference.name.escape_debug());
    }
    text.extend(found.unread.iter().map(|cause| format!("cannot read the {cause}\n")));
    context.output.result(&found, text)?;
    ensure!(found.same, "the {compared} differ");
    Ok(())
}

/// What a boot of an image must leave in the TPM or the RTMRs.
fn predict(arguments: &Measure, context: &Context) -> Result<()> {
    let events = agent_events(arguments)?;
    let image = measure(&arguments.file)?;
    let sha256 = [(4, image.pcr4), (9, image.measurements.pcr9), (11, image.measurements.pcr11)];
    let mut pcrs = events.get(..1).map(Pcrs::after).unwrap_or_default();
    pcrs.sha256.extend(sha256.map(|(index, value)| (index, value.to_string())));
    pcrs.sha384.extend(image.sha384.iter().map(|(index, value)| (*index, hex::encode(value))));
    let member_pcrs = events.get(..2).map(Pcrs::after);

    let entry = toml::to_string(&BTreeMap::from([("images", [AcceptedImage::new(image.measurements.clone())])]))?;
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
fn agent_events(arguments: &Measure) -> Result<Vec<AgentEvent>> {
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
