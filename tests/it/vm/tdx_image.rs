//! The image for TDX, with its newer kernel, on an ordinary machine with a TPM.

use std::fs;
use std::path::Path;
use std::time::Duration;

use cairn_attest::{Bank, EventLog, Policy, judge_rtmrs};
use cairn_channel::archive;
use cairn_image::local::Options;
use cairn_image::tools::Tools;
use cairn_model::Digest384;

use super::boot_image::{build, extract_root_of};
use super::lab::{Lab, Running, run};
use crate::support::ccel::{Ccel, Record};

const LONG_STEP_TIME: Duration = Duration::from_secs(25 * 60);

#[test]
#[ignore = "boots a VM"]
fn the_tdx_image_attests_as_predicted_and_makes_a_node() {
    let lab = Lab::new();
    let scratch = lab.scratch.path();
    Running::start(build(scratch, "image").arg("--platform=tdx")).finish(LONG_STEP_TIME).text();
    let image = scratch.join("image");
    assert_extends_rtmrs(&extract_root_of(&image, scratch));
    let predicted = run(lab.cairn(&["image", "measure"]).arg(&image)).json();

    let cluster = lab.prepare(Options { workers: Some(0), image: Some(image), ..Options::default() });
    let node = &cluster.plan.nodes[0];
    let folder = cluster.node_folder(node);
    let mut setup = Tools::ensure(&|_| ()).unwrap().command("swtpm_setup", &[&folder]);
    run(setup.current_dir(&folder).args(["--tpm2", "--tpmstate=tpm", "--reconfigure", "--pcr-banks=sha256,sha384"]))
        .text();
    run(&mut lab.cairn(&["local", "start"])).text();
    let saved = scratch.join("evidence");
    run(lab.cairn(&["verify", &node.endpoint().to_string(), "--save"]).arg(&saved)).text();

    let visit = archive::read(&fs::read(saved).unwrap()).unwrap().next().unwrap().unwrap();
    let ccel = as_tdx_would_log(&visit.transcript.evidence.unwrap().firmware_log);
    let rtmrs = ccel.rtmrs();
    assert_eq!(predicted["rtmrs"]["rtmr1"], hex::encode(rtmrs[1]));
    assert_eq!(predicted["rtmrs"]["rtmr2"], hex::encode(rtmrs[2]));
    let policy = Policy::parse(&fs::read(lab.workspace.join("policy.toml")).unwrap()).unwrap();
    judge_rtmrs(&policy, &rtmrs, &EventLog::parse(&ccel.to_bytes()).unwrap(), "").unwrap();

    Running::start(&mut lab.cairn(&["local", "up", "--workers=0"])).finish(LONG_STEP_TIME).text();
}

/// The driver links to the kernel's measurement registers only if it was configured with them.
fn assert_extends_rtmrs(root: &Path) {
    let kernel = root.join("usr/lib/modules").read_dir().unwrap().next().unwrap().unwrap().path();
    let driver = fs::read(kernel.join("kernel/drivers/virt/coco/tdx-guest/tdx-guest.ko")).unwrap();
    for symbol in ["tsm_mr_create_attribute_group", "tdx_mcall_extend_rtmr"] {
        assert!(String::from_utf8_lossy(&driver).contains(symbol), "the TDX driver does not use {symbol}");
    }
}

/// The SHA-384 digests that firmware gave a TPM, in the registers of a TDX guest.
fn as_tdx_would_log(tpm_log: &[u8]) -> Ccel {
    let log = EventLog::parse(tpm_log).unwrap();
    let records = log.events().filter_map(|event| {
        let rtmr = match (event.pcr, event.type_name().as_str()) {
            // RTMR 1 gets one separator, and systemd-boot measures loader.conf into a TPM alone.
            (2 | 3 | 5 | 6, "EV_SEPARATOR") | (5, "EV_EVENT_TAG") => return None,
            (2..=6, _) => 1,
            (8..=15, _) => 2,
            _ => 0,
        };
        let digest = Digest384::try_from(event.digest(Bank::Sha384).unwrap()).unwrap();
        Some(Record { rtmr, kind: 0, digest, data: event.data.into() })
    });
    Ccel(records.collect())
}
