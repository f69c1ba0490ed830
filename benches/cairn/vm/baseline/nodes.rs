//! Has the machines of a local cluster boot the systemd image.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cairn_image::local::{Accelerator, Node, Options};
use cairn_kube::emulation::{GO_ENVIRONMENT, TIMER_SLACK};
use cairn_model::ports;
use cairn_os::{files, program};
use rand_core::{OsRng, RngCore};

use crate::lab::{Lab, image, read_text};
use crate::vm::machines::{BOOT_TIME, Machines, accelerator};
use crate::vm::tools;

const INIT_TIME: Duration = Duration::from_secs(30 * 60);
/// What the control plane writes to its second serial port.
const ADMIN_FILE: &str = "admin.conf";

/// Whether the baseline gets the settings with which Cairn spares Go programs the emulator's worst.
pub fn is_tuned() -> bool {
    accelerator() == Accelerator::Emulation && std::env::var_os("UNTUNED_BASELINE").is_none()
}

/// Makes a control plane and two workers, and leaves them off.
pub fn prepare(lab: &Lab, disk: &Path) {
    let cluster = lab.prepare(Options { workers: Some(2), image: Some(image()), ..Options::default() });
    program::output(Command::new("cp").arg("--sparse=always").arg(disk).arg(cluster.image())).unwrap();

    let control_plane = cluster.plan.nodes[0];
    let token = format!("{:06x}.{:016x}", OsRng.next_u32() >> 8, OsRng.next_u64());
    let mut common = format!("api={}\ntoken={token}\n", api(&control_plane));
    if is_tuned() {
        let go: Vec<String> = GO_ENVIRONMENT.iter().map(|(name, value)| format!("{name}={value}")).collect();
        common += &format!("go_environment='{}'\ntimer_slack_ns={}\n", go.join(" "), TIMER_SLACK.as_nanos());
    }
    for node in &cluster.plan.nodes {
        let (folder, name, role, address) = (cluster.node_folder(node), node.name(), node.role, node.address());
        let config = format!("{common}name={name}\nrole={role}\naddress={address}\npods={}\n", pods(node));
        files::write(&folder.join("config.toml"), config, files::SECRET).unwrap();
        // An overlay has the size of the image that it was made for.
        let overlay = ["create", "-f", "qcow2", "-F", "raw", "-b", "../image.raw", "boot.qcow2"];
        program::output(tools().command("qemu-img", &[&cluster.folder()]).current_dir(&folder).args(overlay)).unwrap();
    }
    let arguments = cluster.node_folder(&control_plane).join("machine.args");
    fs::write(&arguments, format!("{}\n-serial file:{ADMIN_FILE}\n", read_text(&arguments))).unwrap();
}

/// Waits for `kubeadm init`, and puts its kubeconfig where [`Lab::kubectl`] looks.
pub fn fetch_kubeconfig(lab: &Lab, machines: &Machines) {
    let cluster = lab.cluster();
    let control_plane = &cluster.plan.nodes[0];
    machines.until_it_says(control_plane, "baseline: ", BOOT_TIME);
    machines.until_it_says(control_plane, "baseline: kubeadm is done", INIT_TIME);
    let port = read_text(&cluster.node_folder(control_plane).join(ADMIN_FILE)).replace('\r', "");
    // The firmware writes to every serial port.
    let admin = port.find("apiVersion:").map_or("", |start| &port[start..]);
    assert!(admin.contains("client-key-data: ") && admin.ends_with('\n'), "the control plane sent no whole kubeconfig");
    let forwarded = admin.replace(&api(control_plane), &format!("127.0.0.1:{}", cluster.plan.api_port));
    files::write(&cluster.kubeconfig(), forwarded, files::SECRET).unwrap();
}

pub fn pods(node: &Node) -> String {
    format!("10.244.{}.0/24", node.address().octets()[3])
}

fn api(control_plane: &Node) -> String {
    format!("{}:{}", control_plane.address(), ports::KUBERNETES_API)
}
