//! The disks on the buses that clouds use. The other scenarios have them on virtio.

use super::boot::edit_machine;
use super::lab::{Lab, eventually, read_text, run};

const STATE: &str = "-device virtio-blk-pci,drive=state,serial=cairn-state";
const BOOT: &str = "-device virtio-blk-pci,drive=boot,bootindex=0";

#[test]
#[ignore = "boots a VM"]
fn the_state_disk_is_found_on_nvme() {
    assert_boots_pristine(STATE, "-device nvme,drive=state,serial=cairn-state");
}

#[test]
#[ignore = "boots a VM"]
fn the_state_disk_is_found_on_scsi() {
    assert_boots_pristine(STATE, "-device virtio-scsi-pci\n-device scsi-hd,drive=state,serial=cairn-state");
}

#[test]
#[ignore = "boots a VM"]
fn the_root_is_found_on_nvme() {
    assert_boots_pristine(BOOT, "-device nvme,drive=boot,serial=boot,bootindex=0");
}

#[test]
#[ignore = "boots a VM"]
fn the_root_is_found_on_scsi() {
    assert_boots_pristine(BOOT, "-device virtio-scsi-pci\n-device scsi-hd,drive=boot,bootindex=0");
}

/// A node is pristine only once it has found its state disk and read it.
fn assert_boots_pristine(virtio: &str, devices: &str) {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    edit_machine(&cluster, |machine| {
        assert!(machine.contains(virtio), "{machine}");
        machine.replace(virtio, devices)
    });
    run(&mut lab.cairn(&["local", "start"])).text();
    eventually(|| {
        let console = read_text(&cluster.console(&cluster.plan.nodes[0]));
        if console.contains("pristine") { Ok(()) } else { Err(console) }
    });
}
