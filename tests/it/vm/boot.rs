//! Short boots of one node, on a host that has changed its disk or its machine.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_cloud::SMBIOS_PREFIX;
use cairn_image::local::Cluster;
use cairn_image::tools::Tools;
use gpt::partition_types::{EFI, LINUX_ROOT_X64, Type};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::lab::{Lab, Running, STEP_TIME, eventually, image, read_text, run};

/// Offsets from the PE signature.
const PE_TIME_STAMP: usize = 8;
const PE_SUBSYSTEM: usize = 92;
const BOOT_SERVICE_DRIVER: u8 = 11;

#[test]
#[ignore = "boots a VM"]
fn a_changed_uki_gets_no_secret() {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    let mut uki = fs::read(image().join("cairn.efi")).unwrap();
    *pe_header_byte(&mut uki, PE_TIME_STAMP) ^= 1;
    put_on_esp(&lab, &cluster, "EFI/Linux/cairn-a.efi", &uki);
    assert_init_is_refused(&lab, &cluster, "the UKI differs");
}

#[test]
#[ignore = "boots a VM"]
fn a_command_line_added_by_the_host_gets_no_secret() {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    edit_machine(&cluster, |machine| machine + "-smbios type=11,value=io.systemd.stub.kernel-cmdline-extra=nokaslr\n");
    assert_init_is_refused(&lab, &cluster, "added a command line");
}

#[test]
#[ignore = "boots a VM"]
fn a_driver_on_the_esp_gets_no_secret() {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    // The smallest EFI program at hand. It returns at once.
    let mut driver = fs::read(tools().path("usr/lib/systemd/boot/efi/addonx64.efi.stub")).unwrap();
    *pe_header_byte(&mut driver, PE_SUBSYSTEM) = BOOT_SERVICE_DRIVER;
    put_on_esp(&lab, &cluster, "EFI/systemd/drivers/extrax64.efi", &driver);
    assert_init_is_refused(&lab, &cluster, "unknown driver");
}

#[test]
#[ignore = "boots a VM"]
fn a_changed_root_block_halts_the_node_before_it_serves() {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    // The file system makes no use of its first bytes, so only dm-verity can mind.
    let disk = File::options().write(true).open(cluster.image()).unwrap();
    disk.write_all_at(b"changed", partition_start(&cluster.image(), LINUX_ROOT_X64)).unwrap();

    run(&mut lab.cairn(&["local", "up", "--workers", "0"])).assert_fails(1, "dm-verity");
    let console = read_text(&cluster.console(&cluster.plan.nodes[0]));
    assert!(console.contains("System halted") && !console.contains(", address"), "{console}");
    assert_nothing_was_given(&cluster);
    assert_eq!(lab.processes(), [""; 0]);
}

#[test]
#[ignore = "boots a VM"]
fn the_configuration_can_come_in_an_smbios_string() {
    let lab = Lab::new();
    let cluster = lab.prepare_one_node();
    let node = &cluster.plan.nodes[0];
    // DHCP would never give this address.
    let config =
        read_text(&cluster.node_folder(node).join("config.toml")) + "\n[network]\naddress = '192.168.77.250/24'\n";
    let string = format!("-smbios type=11,value={SMBIOS_PREFIX}{}\n", BASE64_STANDARD.encode(config));
    edit_machine(&cluster, |machine| machine.replace("-fw_cfg", "# -fw_cfg") + &string);

    run(&mut lab.cairn(&["local", "start"])).text();
    assert!(read_text(&cluster.console(node)).contains("address 192.168.77.250"));
}

#[test]
#[ignore = "boots a VM"]
fn up_names_what_qemu_refuses() {
    let lab = Lab::new();
    edit_machine(&lab.prepare_one_node(), |machine| machine + "-device no-such-device\n");
    run(&mut lab.cairn(&["local", "up", "--workers", "0"])).assert_fails(1, "'no-such-device' is not a valid device");
    assert_eq!(lab.processes(), [""; 0]);
}

#[test]
#[ignore = "boots a VM"]
fn an_interrupted_up_leaves_no_process() {
    let lab = Lab::new();
    let up_until = |program: &str| {
        let up = Running::start(lab.cairn(&["local", "up", "--workers", "0", "--image"]).arg(image()).process_group(0));
        let runs = |line: &String| line.starts_with(program);
        let deadline = std::time::Instant::now() + STEP_TIME;
        // With no pause, since a TPM is made in a moment.
        while !lab.processes().iter().any(runs) {
            assert!(std::time::Instant::now() < deadline, "{program} never ran");
        }
        up
    };
    let no_process =
        || Some(lab.processes()).filter(|left| !left.is_empty()).map_or(Ok(()), |left| Err(left.join("\n")));

    // While the TPM is made, and while the node boots.
    for program in ["/usr/bin/swtpm_localca", "qemu-system"] {
        up_until(program).signal(Signal::SIGKILL);
        eventually(no_process);
    }

    // Ctrl-C goes to the whole group, and `up` returns only when nothing is left.
    let up = up_until("qemu-system");
    killpg(Pid::from_raw(up.child.id().try_into().unwrap()), Signal::SIGINT).unwrap();
    up.finish(STEP_TIME).assert_fails(1, "interrupted");
    assert_eq!(no_process(), Ok(()));
}

#[track_caller]
fn assert_init_is_refused(lab: &Lab, cluster: &Cluster, cause: &str) {
    run(&mut lab.cairn(&["local", "start"])).text();
    run(&mut lab.cairn(&["init", &cluster.plan.nodes[0].endpoint().to_string()])).assert_fails(3, cause);
    assert_nothing_was_given(cluster);
}

#[track_caller]
fn assert_nothing_was_given(cluster: &Cluster) {
    let state_disk = cluster.node_folder(&cluster.plan.nodes[0]).join("state.raw");
    assert_eq!(fs::metadata(state_disk).unwrap().blocks(), 0, "the node wrote to its state disk");
    assert!(!cluster.kubeconfig().exists());
}

pub fn edit_machine(cluster: &Cluster, edit: impl FnOnce(String) -> String) {
    let path = cluster.node_folder(&cluster.plan.nodes[0]).join("machine.args");
    fs::write(&path, edit(read_text(&path))).unwrap();
}

/// Changes the disk after the policy was made from it.
fn put_on_esp(lab: &Lab, cluster: &Cluster, path: &str, content: &[u8]) {
    let tree = lab.scratch.path().join("esp");
    cairn_os::files::write(&tree.join(path), content, 0o644).unwrap();
    let esp = format!("{}@@{}", cluster.image().display(), partition_start(&cluster.image(), EFI));
    run(tools().command("mcopy", &[lab.scratch.path()]).args(["-s", "-o", "-i", &esp]).arg(tree.join("EFI")).arg("::"))
        .text();
}

fn partition_start(disk: &Path, kind: Type) -> u64 {
    let table = gpt::GptConfig::new().open(disk).unwrap();
    let partition = table.partitions().values().find(|partition| partition.part_type_guid == kind).unwrap();
    partition.bytes_start(*table.logical_block_size()).unwrap()
}

fn pe_header_byte(program: &mut [u8], offset: usize) -> &mut u8 {
    let signature = u32::from_le_bytes(program[0x3c..0x40].try_into().unwrap()) as usize;
    &mut program[signature + offset]
}

fn tools() -> Tools {
    Tools::ensure(&|_| ()).unwrap()
}
