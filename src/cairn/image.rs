//! `cairn image`: builds and compares node images, and predicts their measurements.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cairn_image as image;
use cairn_image::build::{Options, STAMP_FILE, output_files};
use cairn_os::files;
use clap::Subcommand;

use super::context::Context;
use super::destination;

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
        /// Take Kubernetes from this folder, as `cairn image build` does
        #[arg(long, value_name = "DIR")]
        kubernetes_dir: Option<PathBuf>,
    },
    /// Name the sections and files in which two images differ. Exits with 0 if they are the same, and else with 1
    Diff {
        /// A disk image, a UKI, or the folder that holds cairn.raw
        a: PathBuf,
        /// The one to compare it with
        b: PathBuf,
    },
    /// Predict an image's measurements from its file, as an entry for policy.toml
    Measure(super::measure::Arguments),
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Build(options) => build(&options, context),
        Command::Include { agent, output, kubernetes_dir } => {
            let progress = &|message: &str| context.output.step(message);
            image::build::include(agent.as_deref(), kubernetes_dir.as_deref(), &output, progress)?;
            let folder = output.display().to_string();
            let text = format!("Wrote {folder}. Name it in mkosi.conf, with Include= under [Include]");
            context.output.result(&serde_json::json!({ "include": folder }), text)
        }
        Command::Diff { a, b } => diff(&a, &b, context),
        Command::Measure(arguments) => super::measure::run(&arguments, context),
    }
}

fn build(options: &Options, context: &Context) -> Result<()> {
    let kind = "part of an image that was built here";
    destination::check_folder(&options.output, output_files(), kind, options.output.join(STAMP_FILE).exists())?;
    let built = image::build::build(options, &|message| context.output.step(message))?;
    if !built.locked {
        let causes = built.departures.join("\n  ");
        context.output.note(format_args!("This is not the locked image, so a rebuild may differ:\n  {causes}"));
    }
    built.warning.iter().for_each(|warning| context.output.note(warning));
    let state = if built.rebuilt { "Built" } else { "Up to date:" };
    context.output.result(&built, format_args!("{state} {} and {}", built.import.display(), built.uki.display()))
}

fn diff(a: &Path, b: &Path, context: &Context) -> Result<()> {
    let found = image::diff::compare(a, b, &|message| context.output.step(message))?;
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
