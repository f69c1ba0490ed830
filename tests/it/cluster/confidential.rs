//! A cluster of SEV-SNP and TDX guests, whose policy takes nothing less. `platform::joining` has more clouds.

use std::fs;

use cairn_attest::Collateral;
use cairn_model::{Cloud, Platform, Processor};

use crate::support::cluster::Lab;
use crate::support::guest::{Kind, MAKERS, OURS};
use crate::support::netns::eventually;
use crate::support::vendor::service::Service;

#[test]
fn confidential_guests_found_a_cluster_join_it_and_return() {
    let lab = Lab::with("--unlock tpm --platform tdx");
    assert_eq!(lab.policy().hardware.platforms, [Platform::Tdx]);
    lab.edit_policy(|policy| MAKERS.trust(policy));
    let first = lab.guest("first", Kind::Tdx, OURS, "").started();
    first.await_console("pristine");
    lab.cairn(&format!("init {}", first.address)).assert_failed(3, "nothing proves that this machine is yours");
    let seen = lab.cairn(&format!("verify {}", first.address)).json()["nodes"][0].take();
    assert_eq!((&seen["platform"], &seen["processor"]), (&"tdx".into(), &"tdx".into()));
    lab.edit_policy(|policy| policy.hardware.tdx.machines.push(seen["chip"].as_str().unwrap().parse().unwrap()));
    assert_eq!(lab.cairn(&format!("init {}", first.address)).json()["assurance"], "confidential");
    first.await_console("a cold start will need `cairn recover`");

    let join = format!("--join {}", first.address);
    let azure = lab.guest("", Kind::In(Cloud::Azure, Some(Processor::Tdx)), OURS, &join).started();
    let svsm = lab.guest("svsm", Kind::Svsm, OURS, &join).started();
    let foreign = lab.guest("", Kind::In(Cloud::Gcp, Some(Processor::Tdx)), OURS + 1, &join).started();
    let plain = lab.guest("plain", Kind::Snp, OURS, &join).started();
    plain.await_console("minimum_assurance is confidential");
    for node in [&svsm, &foreign] {
        eventually("it waits for approval", || lab.listed("attempts", &node.name)["state"] == "waiting");
        lab.cairn(&format!("node approve {}", node.name)).json();
    }
    for node in [&azure, &svsm, &foreign] {
        node.await_console("member, address");
        assert_eq!(lab.listed("nodes", &node.name)["assurance"], "confidential");
    }
    let saved = lab.path("saved-evidence");
    assert_eq!(
        lab.cairn(&format!("verify --all --save {}", saved.display())).json()["nodes"].as_array().unwrap().len(),
        4
    );
    lab.cairn(&format!("verify --saved {}", saved.display())).json();
    drop((azure, foreign, plain));

    lab.edit_policy(|policy| policy.collateral = Collateral::default());
    let lacking = lab.guest("second", Kind::Tdx, OURS, &format!("{join} --intel-url http://127.0.0.1:8170"));
    let lacking = lacking.started();
    lacking.await_console("warning: cannot get all that vouches for this machine");
    lacking.await_console("member, address");
    let verify = || lab.cairn(&format!("verify {}", lacking.address));
    verify().assert_failed(3, "cairn collateral fetch --fmspc");
    let intel = lacking.host.enter(|| Service::on_port(8170));
    intel.serve_intel(&"0f".repeat(6), &MAKERS.intel_collateral.intel[0]);
    lab.power_cycle(&lacking);
    lacking.await_console("member, address");
    eventually("its collateral travels with its evidence", || verify().succeeded());

    let mirror = lab.desk.enter(Service::start);
    mirror.serve_intel(&"0f".repeat(6), &MAKERS.intel_collateral.intel[0]);
    lab.cairn(&format!("collateral fetch --node {} --amd-url {1} --intel-url {1}", first.address, mirror.url)).json();
    lab.power_cycle(&first);
    first.await_console("or for `cairn recover`");
    lab.cairn("recover").json();
    first.await_console("member, address");
}

/// The policy here would take either machine as its host starts it again. What they were admitted with must not.
#[test]
fn a_host_that_weakens_a_control_plane_gets_no_key() {
    let lab = Lab::with("--unlock tpm --platform gcp --minimum-assurance tpm");
    lab.edit_policy(|policy| MAKERS.trust(policy));
    let gcp = lab.guest("", Kind::In(Cloud::Gcp, Some(Processor::Tdx)), OURS, "").started();
    let svsm = lab.guest("svsm", Kind::Svsm, OURS, "").started();
    assert_eq!(lab.cairn(&format!("init {}", gcp.address)).json()["assurance"], "confidential");
    let seen = lab.cairn(&format!("verify {}", svsm.address)).json()["nodes"][0].take();
    let machine = seen["machine"].as_str().unwrap();
    lab.cairn(&format!("node add {} --role control-plane --machine {machine}", svsm.address)).json();
    gcp.power_off();
    svsm.power_off();

    lab.power_on_with(&svsm, &[lab.image.boot(), vec![(1, b"another ACPI table".to_vec())]].concat());
    svsm.await_console("the measurements changed");
    lab.power_cycle(&svsm);
    svsm.await_log("the TPM gave the disk key");
    svsm.power_off();

    let mut kernel = gcp.kernel().state();
    (kernel.processor, kernel.ccel, kernel.rtmr3) = (Some(Processor::SevSnp), None, None);
    drop(kernel);
    lab.power_on(&gcp);
    gcp.await_console("or for `cairn recover`");
    let recover = |flags: &str| lab.cairn(&format!("recover {} {flags}", gcp.address));
    for flags in ["", "--assurance tpm"] {
        recover(flags).assert_failed(3, "was admitted with assurance confidential");
    }

    // As the first release wrote the file.
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    fs::write(lab.path("nodes.toml"), contacts.replace("assurance = \"confidential\"\n", "")).unwrap();
    recover("").assert_failed(3, "add --assurance tpm");
    assert_eq!(recover("--assurance tpm").json()["nodes"][0]["unlocked"], true);
}
