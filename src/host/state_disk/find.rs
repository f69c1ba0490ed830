//! Finds the state disk without udev: by its serial number, or by what a cloud lets its owner choose.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cairn_os::files;
use nix::errno::Errno;
use nix::libc;

const SERIAL: &str = "cairn-state";
/// The files of a disk in sysfs that may hold its serial number, with the bytes that come first: virtio, NVMe, SCSI.
const SERIAL_FILES: [(&str, usize); 3] = [("serial", 0), ("device/serial", 0), ("device/vpd_pg80", 4)];

// The NVMe models of the clouds' lasting disks. Their ephemeral disks have others.
const EBS: &str = "Amazon Elastic Block Store";
const PERSISTENT_DISK: &str = "nvme_card-pd";
const MANAGED_DISK: &str = "MSFT NVMe Accelerator v1.0";
/// Where the vendor's bytes begin in the two Identify pages.
const CONTROLLER_VENDOR_BYTES: usize = 3072;
const NAMESPACE_VENDOR_BYTES: usize = 384;
const EBS_DEVICE_NAMES: [&str; 2] = ["sdf", "xvdf"];
/// The first namespace is the boot disk.
const NAMESPACE_OF_LUN_0: &str = "2";
/// Azure's first SCSI controller for data disks. The boot disk and the temporary disk are on another.
const DATA_CONTROLLER: &str = "{f8b3781b-1e82-4818-a1c3-63d806ec15bb}";
const IDENTIFY: u8 = 0x06;
const PAGE_BYTES: usize = 4096;

/// A page of NVMe's Identify command. AWS and GCP put a disk's name there, in bytes that sysfs does not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identify {
    Controller,
    Namespace(u32),
}

type Identifier<'a> = &'a dyn Fn(&Path, Identify) -> Result<Vec<u8>>;

/// The state disk's device. A disk may be attached late, so a caller tries again.
pub fn find() -> Result<PathBuf> {
    find_in(Path::new("/sys/block"), &identify)
}

pub fn find_in(sysfs: &Path, identify: Identifier) -> Result<PathBuf> {
    let (mut devices, mut failure) = (Vec::new(), String::new());
    for entry in fs::read_dir(sysfs).context("cannot list the disks")?.flatten() {
        let disk = Disk { folder: entry.path(), device: Path::new("/dev").join(entry.file_name()) };
        match disk.is_state_disk(identify) {
            Ok(true) => devices.push(disk.device),
            Ok(false) => {}
            // A workload's volume may be going away.
            Err(error) => failure = format!(" ({error:#})"),
        }
    }
    devices.sort();
    match devices.as_slice() {
        [] => bail!(
            "there is no state disk{failure}; attach a disk with the serial number {SERIAL}: \
             on GCP with that device name, on AWS as /dev/sdf, on Azure at LUN 0"
        ),
        [device] => Ok(device.clone()),
        [first, second, ..] => {
            let (first, second) = (first.display(), second.display());
            bail!("both {first} and {second} are marked as the state disk; detach all but the node's own")
        }
    }
}

struct Disk {
    folder: PathBuf,
    device: PathBuf,
}

impl Disk {
    fn is_state_disk(&self, identify: Identifier) -> Result<bool> {
        // NVMe lists each path to a disk beside the disk itself.
        if self.text("hidden", 0) == "1" || self.is_boot_disk() {
            return Ok(false);
        }
        if SERIAL_FILES.iter().any(|(file, skipped)| self.text(file, *skipped) == SERIAL) {
            return Ok(true);
        }
        Ok(match self.text("device/model", 0).as_str() {
            EBS => {
                let page = identify(&self.device, Identify::Controller)?;
                let name = page.iter().skip(CONTROLLER_VENDOR_BYTES).take(32).copied().collect::<Vec<_>>();
                EBS_DEVICE_NAMES.contains(&text(&name).trim_start_matches("/dev/"))
            }
            PERSISTENT_DISK => {
                let page = identify(&self.device, Identify::Namespace(self.text("nsid", 0).parse()?))?;
                let json = text(page.get(NAMESPACE_VENDOR_BYTES..).unwrap_or_default());
                serde_json::from_str::<serde_json::Value>(&json).is_ok_and(|disk| disk["device_name"] == SERIAL)
            }
            MANAGED_DISK => self.text("nsid", 0) == NAMESPACE_OF_LUN_0,
            _ => self.is_azure_scsi_lun_0(),
        })
    }

    /// The root file system's verity device holds its partitions. The state disk has none.
    fn is_boot_disk(&self) -> bool {
        let is_held = |part: &Path| !files::children(&part.join("holders")).is_empty();
        files::children(&self.folder).iter().any(|part| part.join("partition").exists() && is_held(part))
    }

    /// A SCSI device's folder is named HOST:CHANNEL:TARGET:LUN, and lies below its controller's.
    fn is_azure_scsi_lun_0(&self) -> bool {
        let Ok(device) = fs::canonicalize(self.folder.join("device")) else { return false };
        let is_controller =
            |folder: &Path| fs::read(folder.join("device_id")).is_ok_and(|id| text(&id) == DATA_CONTROLLER);
        device.to_string_lossy().ends_with(":0") && device.ancestors().any(is_controller)
    }

    fn text(&self, file: &str, skipped: usize) -> String {
        text(fs::read(self.folder.join(file)).unwrap_or_default().get(skipped..).unwrap_or_default())
    }
}

/// Up to the first NUL, without padding.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_start_matches('\0').split('\0').next().unwrap_or_default().trim().to_owned()
}

/// The kernel's `nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default)]
struct Command {
    opcode: u8,
    flags: u8,
    reserved: u16,
    namespace: u32,
    words_2_to_3: [u32; 2],
    metadata: u64,
    data: u64,
    metadata_bytes: u32,
    data_bytes: u32,
    words_10_to_15: [u32; 6],
    timeout_ms: u32,
    result: u32,
}

const _: () = assert!(size_of::<Command>() == 72);

#[allow(unsafe_code)]
fn identify(device: &Path, what: Identify) -> Result<Vec<u8>> {
    let failed = || format!("cannot identify {}", device.display());
    let (file, mut page) = (File::open(device).with_context(failed)?, vec![0_u8; PAGE_BYTES]);
    let (namespace, structure) = match what {
        Identify::Namespace(namespace) => (namespace, 0),
        Identify::Controller => (0, 1),
    };
    let mut command = Command {
        opcode: IDENTIFY,
        namespace,
        data: page.as_mut_ptr() as u64,
        data_bytes: PAGE_BYTES as u32,
        words_10_to_15: [structure, 0, 0, 0, 0, 0],
        ..Command::default()
    };
    let code = nix::request_code_readwrite!(b'N', 0x41, size_of::<Command>());
    // SAFETY: `command` has the kernel's layout, and the kernel writes only to it and to `data_bytes` bytes of `page`.
    // Both outlive the call, and any bytes are valid for them.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), code, std::ptr::from_mut(&mut command)) };
    ensure!(Errno::result(status).with_context(failed)? == 0, "{}: it answers with status {status:#x}", failed());
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_among(entries: &[(&str, &str)]) -> Result<PathBuf> {
        let sysfs = tempfile::tempdir().unwrap();
        let others = [("vda/serial", ""), ("vdz/serial", "cairn-state2"), ("sdz/device/vpd_pg80", "\0")];
        for (path, content) in others.iter().chain(entries) {
            files::write(&sysfs.path().join(path), content, files::PUBLIC).unwrap();
        }
        find_in(sysfs.path(), &identify)
    }

    #[test]
    fn each_bus_has_its_own_place_for_the_name() {
        let nvme = "cairn-state         \n";
        let paths = [("nvme0n1/device/serial", nvme), ("nvme0c0n1/device/serial", nvme), ("nvme0c0n1/hidden", "1\n")];
        assert_eq!(find_among(&paths).unwrap(), Path::new("/dev/nvme0n1"));
        assert_eq!(find_among(&[("vdb/serial", "cairn-state")]).unwrap(), Path::new("/dev/vdb"));
        assert_eq!(find_among(&[("sda/device/vpd_pg80", "\0P\0\x0d cairn-state\0")]).unwrap(), Path::new("/dev/sda"));
    }

    #[test]
    fn no_disk_and_two_disks_are_errors() {
        assert!(find_among(&[]).unwrap_err().to_string().contains("no state disk"));
        let two = find_among(&[("vdb/serial", SERIAL), ("nvme0n1/device/serial", SERIAL)]);
        assert!(two.unwrap_err().to_string().contains("both /dev/nvme0n1 and /dev/vdb"));
    }
}
