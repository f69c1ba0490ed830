//! Finds the state disk by its serial number, without udev.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const SERIAL: &str = "cairn-state";
/// The files of a disk in sysfs that may hold its serial number, with the bytes that come first: virtio, NVMe, SCSI.
const SERIAL_FILES: [(&str, usize); 3] = [("serial", 0), ("device/serial", 0), ("device/vpd_pg80", 4)];

/// The state disk's device. A disk may be attached late, so a caller tries again.
pub fn find() -> Result<PathBuf> {
    find_in(Path::new("/sys/block"))
}

fn find_in(sysfs: &Path) -> Result<PathBuf> {
    let disks = fs::read_dir(sysfs).context("cannot list the disks")?.flatten();
    let mut devices: Vec<_> =
        disks.filter(|disk| is_state_disk(&disk.path())).map(|disk| Path::new("/dev").join(disk.file_name())).collect();
    devices.sort();
    match devices.as_slice() {
        [] => bail!("there is no state disk; attach a disk with the serial number {SERIAL}"),
        [device] => Ok(device.clone()),
        [first, second, ..] => {
            let (first, second) = (first.display(), second.display());
            bail!("both {first} and {second} have the serial number {SERIAL}; detach all but the node's state disk")
        }
    }
}

fn is_state_disk(disk: &Path) -> bool {
    let holds = |file: &str, skipped: usize, text: &str| {
        let bytes = fs::read(disk.join(file)).unwrap_or_default();
        String::from_utf8_lossy(bytes.get(skipped..).unwrap_or_default()).trim_matches([' ', '\n', '\0']) == text
    };
    // NVMe lists each path to a disk beside the disk itself.
    !holds("hidden", 0, "1") && SERIAL_FILES.iter().any(|(file, skipped)| holds(file, *skipped, SERIAL))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::files;

    fn find_among(entries: &[(&str, &str)]) -> Result<PathBuf> {
        let sysfs = tempfile::tempdir().unwrap();
        let others = [("vda/serial", ""), ("vdz/serial", "cairn-state2"), ("sdz/device/vpd_pg80", "\0")];
        for (path, content) in others.iter().chain(entries) {
            files::write(&sysfs.path().join(path), content, files::PUBLIC).unwrap();
        }
        find_in(sysfs.path())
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
