//! A host puts back a control plane's disk from before a revocation.

use std::fs;
use std::process::Command;

use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_os::program;
use tonic::Code;

use crate::support::cluster::{Candidate, Lab, Node, assert_code};
use crate::support::netns::eventually;

const TOO_OLD: &str = "from before a revocation";

#[test]
fn an_old_disk_undoes_no_revocation() {
    let lab = Lab::with("--unlock tpm");
    let (first, worker) = (lab.founder("first"), lab.worker("worker"));
    lab.cairn("operator add leaver").json();
    let as_leaver = format!("--workspace {} logs first", lab.path("operators/leaver").display());
    let saved = || fs::read_to_string(first.path("var/lib/cairn/revocations.json")).unwrap();
    eventually("the disk has the operator", || !saved().contains(r#""operators":[]"#));
    eventually("the disk has the list", || first.path("var/lib/cairn/operators.json").exists());
    lab.cairn(&as_leaver).text();
    first.power_off();
    copy_disk(&first, "", "old");
    lab.power_on(&first);
    first.await_console("cairn: member");

    lab.cairn("operator revoke leaver").json();
    lab.edit_policy(|policy| policy.reattestation.interval *= 2);
    lab.cairn("policy apply").json();
    let counter = lab.path("revocations.toml");
    let counter = toml::from_str::<toml::Table>(&fs::read_to_string(counter).unwrap()).unwrap()["counter"].to_string();
    lab.power_cycle(&worker);
    worker.await_console("cairn: member");
    assert_eq!(fs::read_to_string(worker.path("run/cairn/floor.json")).unwrap(), counter, "it came with no key");
    first.power_off();
    copy_disk(&first, "", "current");

    // The control plane's own machine, which the saved list has.
    let its_tpm = first.tpm.copy();
    its_tpm.play(&lab.image.boot());
    let locked = Candidate::new(&lab, its_tpm);
    let gives_nothing = || {
        first.await_console(TOO_OLD);
        let request = api::RejoinRequest { node_id: first.id().to_string() };
        let released = lab.run(RegistryClient::new(locked.dial(&lab, &first)).rejoin(request));
        assert_code(released, Code::Unavailable, "");
        lab.cairn(&as_leaver).assert_failed(4, "has not heard of the operator");
        assert!(!first.calls().contains(&"kubeadm-ApiServer".into()));
        first.power_off();
    };
    copy_disk(&first, "old", "");
    lab.power_on(&first);
    gives_nothing();

    // Another system on that TPM deletes the counter. Now it comes from the workspace.
    first.tpm.power_cycle(&lab.image.boot());
    first.tpm.tool(&["tpm2_nvundefine", "0x0180ca12"]);
    lab.power_on(&first);
    first.await_console("its revocation counter is gone");
    first.await_console("or for `cairn recover`");
    lab.cairn("recover").json();
    gives_nothing();

    copy_disk(&first, "current", "");
    lab.power_on(&first);
    // The last boot has replaced this disk's seal.
    first.await_console("or for `cairn recover`");
    lab.cairn("recover").json();
    first.await_console("cairn: member");

    // As if it had been cut off from a revocation, and the others had come back with old disks.
    fs::write(lab.path("revocations.toml"), format!("counter = {counter}0")).unwrap();
    lab.cairn("operator list");
    lab.cairn("operator add late").assert_failed(4, TOO_OLD);
}

/// Between folders of a machine that is off.
fn copy_disk(node: &Node, from: &str, to: &str) {
    let (from, to) = (node.path(from), node.path(to));
    fs::create_dir_all(&to).unwrap();
    fs::remove_dir_all(to.join("volumes")).ok();
    let disk = from.join(node.disk().file_name().unwrap());
    program::output(Command::new("cp").arg("-a").args([disk, from.join("volumes"), to])).unwrap();
}
