//! The files of a node's virtual machine, and the commands that run it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::{Role, text};
use cairn_os::{files, program};
use serde::{Deserialize, Serialize};

use super::{Cluster, Node, Progress, cluster};
use crate::cache;
use crate::tools::Tools;

pub const TPM_SOCKET: &str = "tpm.sock";
pub const QMP_SOCKET: &str = "qmp.sock";
pub const CONFIG: &str = "config.toml";
/// What QEMU and swtpm wrote to standard error.
pub const QEMU_LOG: &str = "qemu.log";
pub const TPM_LOG: &str = "swtpm.log";

const QEMU: &str = "qemu-system-x86_64";
const TEMPLATE: &str = include_str!("../../../qemu/machine.args");
const ARGUMENTS: &str = "machine.args";
const MAX_ARGUMENTS_BYTES: usize = 64 << 10;
const BLANK_FIRMWARE_VARIABLES: &str = "usr/share/OVMF/OVMF_VARS_4M.fd";
/// Sparse, so it costs only what is written.
const STATE_DISK_BYTES: u64 = 16 << 30;

/// swtpm's own tools make the CA when the first TPM needs it. They run in the cluster's folder.
const TPM_SETUP: [(&str, &str); 3] = [
    (
        "ca/setup.conf",
        "create_certs_tool = /usr/bin/swtpm_localca\n\
         create_certs_tool_config = ca/localca.conf\n\
         create_certs_tool_options = ca/localca.options\n",
    ),
    (
        "ca/localca.conf",
        "statedir = ca\nsigningkey = ca/key.pem\nissuercert = ca/certificate.pem\ncertserial = ca/serial\n",
    ),
    ("ca/localca.options", "--platform-manufacturer Cairn\n--platform-version 1\n--platform-model QEMU\n"),
];

/// With KVM the firmware needs a second or two.
const TRIAL_TIME: Duration = Duration::from_secs(10);
const MAX_TRIAL_OUTPUT: u64 = 64 << 10;
/// The firmware's boot manager starts its messages with this.
const FIRMWARE_IS_UP: &str = "BdsDxe";

/// KVM is chosen only where it works: in some nested VMs it opens, and then the guest hangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Accelerator {
    Kvm,
    Emulation,
}

impl Accelerator {
    /// The result of a trial is kept until the host boots again.
    pub fn choose(tools: &Tools, progress: Progress) -> Result<Self> {
        if File::options().read(true).write(true).open("/dev/kvm").is_err() {
            return Ok(Self::Emulation);
        }
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the host's boot ID")?;
        let memo = cache::dir().join("accelerator.json");
        let known = fs::read(&memo).ok().and_then(|bytes| serde_json::from_slice::<(String, Self)>(&bytes).ok());
        if let Some((_, accelerator)) = known.filter(|(tried_in, _)| tried_in == boot.trim()) {
            return Ok(accelerator);
        }
        progress("Trying whether KVM can boot a guest");
        let accelerator = if Self::Kvm.boots_firmware(tools)? { Self::Kvm } else { Self::Emulation };
        files::write(&memo, serde_json::to_vec(&(boot.trim(), accelerator))?, files::PUBLIC)?;
        Ok(accelerator)
    }

    pub(super) fn default_cpus(self, role: Role) -> u8 {
        // An emulated processor costs a host core even for little work, and control planes need those more.
        if role == Role::Worker && self == Self::Emulation { 1 } else { 2 }
    }

    fn arguments(self) -> [&'static str; 4] {
        match self {
            Self::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // A control plane fills the default cache of translated code.
            // Emulated vector instructions are slower than the plain code that programs fall back on.
            Self::Emulation => ["-accel", "tcg,thread=multi,tb-size=2047", "-cpu", "qemu64"],
        }
    }

    fn boots_firmware(self, tools: &Tools) -> Result<bool> {
        let mut command = tools.command(QEMU, &[]);
        command.args(self.arguments()).args(["-machine", "q35,smm=off", "-m", "256", "-nodefaults"]);
        command.args(["-display", "none", "-serial", "stdio", "-bios", "/usr/share/ovmf/OVMF.fd"]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut qemu = command.spawn().context("cannot run QEMU")?;
        let console = BufReader::new(qemu.stdout.take().context("QEMU has no console")?.take(MAX_TRIAL_OUTPUT));
        let (report, verdict) = mpsc::sync_channel(1);
        thread::spawn(move || {
            let mut lines = console.split(b'\n').map_while(Result::ok);
            report.send(lines.any(|line| String::from_utf8_lossy(&line).contains(FIRMWARE_IS_UP)))
        });
        let booted = verdict.recv_timeout(TRIAL_TIME).unwrap_or(false);
        qemu.kill()?;
        qemu.wait()?;
        Ok(booted)
    }
}

/// The CA that signs the endorsement key of each of the cluster's TPMs.
pub fn endorsement_ca(cluster: &Cluster) -> PathBuf {
    cluster.folder().join("ca/certificate.pem")
}

/// Copies the image, since a later build would otherwise change the disks under running nodes.
pub fn copy_image(tools: &Tools, cluster: &Cluster, image: &Path, to: &Path) -> Result<()> {
    let image = image.canonicalize()?;
    let mut copy = tools.command("qemu-img", &[&cluster.folder(), &image]);
    copy.args(["convert", "-f", "raw", "-O", "raw"]).arg(&image).arg(to);
    program::output(&mut copy).map(drop).with_context(|| format!("cannot copy {}", image.display()))
}

/// Makes all of a node's machine but its configuration.
pub fn create(tools: &Tools, cluster: &Cluster, node: &Node, cpus: u8, memory_mib: u32) -> Result<()> {
    let folder = cluster.node_folder(node);
    cluster::remove(&folder)?;
    let arguments = TEMPLATE
        .replace("{name}", &node.name())
        .replace("{cpus}", &cpus.to_string())
        .replace("{memory}", &memory_mib.to_string())
        .replace("{tap}", &node.tap())
        .replace("{mac}", &node.mac());
    files::write(&folder.join(ARGUMENTS), arguments, files::PUBLIC)?;
    fs::copy(tools.path(BLANK_FIRMWARE_VARIABLES), folder.join("firmware-variables.fd"))?;
    File::create(folder.join("state.raw"))?.set_len(STATE_DISK_BYTES)?;
    let has_own = node.role == Role::Worker && cluster.plan.worker_image.is_some();
    let image = if has_own { "../worker-image.raw" } else { "../image.raw" };
    let overlay = ["create", "-f", "qcow2", "-F", "raw", "-b", image, "boot.qcow2"];
    program::output(in_folder(tools, cluster, &folder, "qemu-img").args(overlay))?;
    create_tpm(tools, cluster, node).context("cannot make the TPM")
}

fn create_tpm(tools: &Tools, cluster: &Cluster, node: &Node) -> Result<()> {
    for (name, content) in TPM_SETUP {
        files::write(&cluster.folder().join(name), content, files::PUBLIC)?;
    }
    fs::create_dir(cluster.node_folder(node).join("tpm"))?;
    // swtpm_setup detaches its swtpm, which only the end of a PID namespace kills along with this command.
    // The shell is that namespace's init, and reaps it.
    let mut setup = in_folder(tools, cluster, &cluster.folder(), "unshare");
    setup.args((!nix::unistd::geteuid().is_root()).then_some("--map-current-user"));
    setup.args(["--pid", "--fork", "--kill-child", "sh", "-c", "swtpm_setup \"$@\"; exit", "sh"]);
    setup.args(["--tpm2", "--config", "ca/setup.conf", "--tpmstate", &format!("{}/tpm", node.name())]);
    // Firmware hashes the whole UKI once for each bank, which is slow under emulation.
    program::output(setup.args(["--create-ek-cert", "--lock-nvram", "--pcr-banks", "sha256"])).map(drop)
}

pub fn swtpm(tools: &Tools, cluster: &Cluster, node: &Node) -> Command {
    let mut command = in_folder(tools, cluster, &cluster.node_folder(node), "swtpm");
    command.args(["socket", "--tpm2", "--tpmstate", "dir=tpm", "--ctrl", &format!("type=unixio,path={TPM_SOCKET}")]);
    command
}

pub fn qemu(tools: &Tools, cluster: &Cluster, node: &Node, accelerator: Accelerator) -> Result<Command> {
    let folder = cluster.node_folder(node);
    let arguments = text::decode(&files::read(&folder.join(ARGUMENTS), MAX_ARGUMENTS_BYTES)?)?;
    let mut command = in_folder(tools, cluster, &folder, QEMU);
    command.args(accelerator.arguments()).args(split_arguments(&arguments));
    // Huge pages for the heap, where an emulator looks up its translated code at random.
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    Ok(command)
}

/// Paths stay relative, so that no comma in the workspace's becomes an option, and no socket's is too long.
fn in_folder(tools: &Tools, cluster: &Cluster, folder: &Path, program: &str) -> Command {
    let mut command = tools.command(program, &[&cluster.folder()]);
    command.current_dir(folder);
    command
}

fn split_arguments(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| line.splitn(2, ' ').map(str::trim))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_keeps_its_spaces() {
        let arguments: Vec<&str> = split_arguments("# note\n\n-nodefaults\n -smbios  value=a b\n").collect();
        assert_eq!(arguments, ["-nodefaults", "-smbios", "value=a b"]);
    }
}
