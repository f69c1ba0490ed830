//! Cairn's own disk, with a PID 1 that does nothing.

use std::fs;

use cairn_image::build::UKI_FILE;
use cairn_image::local::Cluster;
use cairn_os::{files, program};
use gpt::partition_types::EFI;
use object::read::pe::PeFile64;
use object::{Object, ObjectSection};

use crate::lab::{Lab, image};
use crate::vm::{busybox, partition_start, tools};

/// What it says on the console.
pub const RUNS: &str = "baseline: PID 1 runs";
const INIT: &str = include_str!("../../../baseline/idle-init");

/// Overwrites the UKI's initrd in place and pads it with zeros, so the size and all the rest stay the same.
pub fn install(lab: &Lab, cluster: &Cluster) {
    let (scratch, tools) = (lab.scratch.path(), tools());
    files::write(&scratch.join("initramfs/init"), INIT, 0o755).unwrap();
    files::write(&scratch.join("initramfs/bin/sh"), busybox(), 0o755).unwrap();
    let pack = "cd \"$0/initramfs\" && find . | cpio --quiet --create --format=newc --owner=0:0 >../initrd";
    program::output(tools.command("sh", &[scratch]).args(["-c", pack]).arg(scratch)).unwrap();
    let mut initrd = fs::read(scratch.join("initrd")).unwrap();

    let mut uki = fs::read(image().join(UKI_FILE)).unwrap();
    let range = PeFile64::parse(uki.as_slice()).unwrap().section_by_name(".initrd").unwrap().file_range();
    let (start, length) = range.map(|(start, length)| (start as usize, length as usize)).unwrap();
    assert!(initrd.len() <= length, "the idle initrd is larger than Cairn's");
    initrd.resize(length, 0);
    uki[start..start + length].copy_from_slice(&initrd);
    fs::write(scratch.join(UKI_FILE), uki).unwrap();

    let esp = format!("{}@@{}", cluster.image().display(), partition_start(&cluster.image(), EFI));
    let mut copy = tools.command("mcopy", &[scratch]);
    program::output(copy.args(["-o", "-i", &esp]).arg(scratch.join(UKI_FILE)).arg("::EFI/Linux/cairn-a.efi")).unwrap();
}
