//! The state disk on the buses that clouds use. The other scenarios have it on virtio.

use super::boot::edit_machine;
use super::lab::{Lab, eventually, read_text, run};

const VIRTIO: &str = "-device virtio-blk-pci,drive=state,serial=cairn-state";

#[test]
#[ignore = "boots a VM"]
fn the_state_disk_is_found_on_nvme() {
    assert_boots_pristine("-device nvme,drive=state,serial=cairn-state");
}

#[test]
#[ignore = "boots a VM"]
fn the_state_disk_is_found_on_scsi() {
    assert_boots_pristine("-device virtio-scsi-pci\n-device scsi-hd,drive=state,serial=cairn-state");
}

/// A node is pristine only once it has found its state disk and read it.
fn assert_boots_pristine(devices: &str) {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    edit_machine(&cluster, |machine| {
        assert!(machine.contains(VIRTIO), "{machine}");
        machine.replace(VIRTIO, devices)
    });
    run(&mut lab.cairn(&["local", "start"])).text();
    eventually(|| {
        let console = read_text(&cluster.console(&cluster.plan.nodes[0]));
        if console.contains("pristine") { Ok(()) } else { Err(console) }
    });
}
