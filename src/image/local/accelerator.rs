//! Chooses KVM only where it works: in some nested VMs it opens, and then the guest hangs.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_os::files;
use serde::{Deserialize, Serialize};

use super::Progress;
use super::machine::QEMU;
use crate::cache;
use crate::tools::Tools;

/// With KVM the firmware needs a second or two.
const TRIAL_TIME: Duration = Duration::from_secs(10);
const MAX_TRIAL_OUTPUT: u64 = 64 << 10;
/// The firmware's boot manager starts its messages with this.
const FIRMWARE_IS_UP: &str = "BdsDxe";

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

    pub fn arguments(self) -> [&'static str; 4] {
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
