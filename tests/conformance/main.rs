//! `make conformance`: one batch of Kubernetes' conformance tests and of `critest`, on a local cluster.
//!
//! The suites are upstream's, unchanged. Their images are our own builds, so a result certifies nothing.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod batch;
mod cluster;
mod cri;
mod ginkgo;
mod images;
mod kubernetes;
#[allow(dead_code)]
#[path = "../it/vm/lab.rs"]
mod lab;
mod layers;
mod programs;
mod registry;
mod results;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use cairn_image::measure;
use clap::Parser;

use batch::Batch;
use programs::Programs;
use results::{Results, Subject, Suite};

#[derive(Parser)]
#[command(bin_name = "make conformance OPTIONS=")]
pub struct Options {
    /// How long the batch may take, once the suites are compiled
    #[arg(long, default_value_t = 55)]
    minutes: u64,
    /// Only the tests of this suite
    #[arg(long)]
    suite: Option<Suite>,
    /// Only the tests with this in their name. It may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Run the failed tests again, and no others. The results keep each earlier failure
    #[arg(long)]
    again: bool,
    /// Keep the results of the last image, if they do not depend on what changed. Each names the image that it is of
    #[arg(long)]
    carry_over: bool,
    /// How many of Kubernetes' tests run at a time
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
    /// Use the cluster that the last batch kept, if there is one, and leave it running
    #[arg(long)]
    keep: bool,
    /// Where conformance.json goes, and the folder conformance with the cluster and the failed tests' logs
    #[arg(long, value_name = "DIR", default_value = "build")]
    output: PathBuf,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let programs = Programs::compile();
    let deadline = Instant::now() + Duration::from_secs(options.minutes * 60);

    let image = measure::measure(&measure::image_file(&lab::image()).unwrap()).unwrap().measurements.uki;
    let subject = Subject { image, kubernetes: programs.kubernetes.clone(), cri_tools: programs.cri_tools.clone() };
    let results = Results::open(&options.output, subject, options.carry_over);
    if !results.lists(Suite::Kubernetes) {
        results.add(Suite::Kubernetes, kubernetes::list(&programs));
    }

    let batch = Batch { options: &options, results: &results, deadline };
    if !results.lists(Suite::Cri) || batch.has_work() {
        let lab = cluster::up(&options, image);
        let _registry = registry::serve(&lab, &images::all(&programs));
        cluster::pull_common_images(&lab, &programs);
        if !results.lists(Suite::Cri) {
            results.add(Suite::Cri, cri::list(&lab));
        }
        batch.run(&lab, &programs);
    }

    println!("{}", results.summary());
    if results.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
