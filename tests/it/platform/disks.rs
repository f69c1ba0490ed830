//! Which of a cloud machine's disks is the state disk.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_host::state_disk::{Identify, find_in};
use cairn_os::files;
use tempfile::TempDir;

use super::assert_error;

const EBS: &str = "Amazon Elastic Block Store              \n";

/// A sysfs, and the vendor's bytes in the disks' Identify pages.
struct Machine(TempDir, Vec<(PathBuf, String)>);

impl Machine {
    fn new() -> Self {
        Self(TempDir::new().unwrap(), Vec::new())
    }

    fn put(&self, path: &str, text: &str) {
        files::write(&self.0.path().join(path), text, files::PUBLIC).unwrap();
    }

    fn nvme(&mut self, name: &str, model: &str, vendor: &str) {
        self.put(&format!("block/{name}/device/model"), model);
        self.put(&format!("block/{name}/nsid"), &name[6..]);
        self.1.push((Path::new("/dev").join(name), vendor.into()));
    }

    fn scsi(&self, name: &str, controller: char, lun: u8) {
        let folder = format!("devices/{controller}");
        self.put(&format!("{folder}/device_id"), &format!("{{f8b3781{controller}-1e82-4818-a1c3-63d806ec15bb}}\n"));
        let device = format!("{folder}/host1/target1:0:0/1:0:0:{lun}");
        self.put(&format!("{device}/model"), "Virtual Disk    \n");
        self.put(&format!("block/{name}/hidden"), "0\n");
        symlink(self.0.path().join(device), self.0.path().join(format!("block/{name}/device"))).unwrap();
    }

    fn find(&self) -> Result<PathBuf> {
        find_in(&self.0.path().join("block"), &|device, what| {
            let (_, vendor) = self.1.iter().find(|(known, _)| known == device).context("it is gone")?;
            let at = match what {
                Identify::Controller => 3072,
                Identify::Namespace(number) => {
                    assert!(device.to_str().unwrap().ends_with(&format!("n{number}")));
                    384
                }
            };
            let mut page = vec![0; 4096];
            page[at..][..vendor.len()].copy_from_slice(vendor.as_bytes());
            Ok(page)
        })
    }
}

#[test]
fn on_aws_it_is_the_ebs_volume_at_sdf() {
    for name in ["sdf", "/dev/sdf", "/dev/xvdf"] {
        let mut machine = Machine::new();
        machine.nvme("nvme0n1", EBS, "xvda");
        machine.nvme("nvme1n1", "Amazon EC2 NVMe Instance Storage\n", "sdf");
        machine.nvme("nvme2n1", EBS, "/dev/xvdfa");
        machine.put("block/nvme4n1/device/model", EBS);
        assert_error(machine.find(), "there is no state disk (it is gone)");
        machine.nvme("nvme3n1", EBS, &format!("{name:32}other fields"));
        assert_eq!(machine.find().unwrap(), Path::new("/dev/nvme3n1"));
    }
}

#[test]
fn on_gcp_it_has_our_device_name_and_is_not_the_boot_disk() {
    let named = |name: &str| format!(r#"{{"device_name":"{name}","disk_type":"PERSISTENT"}}"#);
    let mut machine = Machine::new();
    machine.nvme("nvme0n1", "nvme_card-pd\n", &named("cairn-state"));
    machine.put("block/nvme0n1/nvme0n1p2/partition", "2\n");
    machine.put("block/nvme0n1/nvme0n1p2/holders/dm-0", "");
    machine.nvme("nvme0n2", "nvme_card-pd\n", &named("pvc-1"));
    machine.nvme("nvme1n1", "nvme_card\n", &named("cairn-state"));
    assert_error(machine.find(), "there is no state disk");
    machine.nvme("nvme0n3", "nvme_card-pd\n", &named("cairn-state"));
    // As when it is open.
    machine.put("block/nvme0n3/holders/dm-1", "");
    assert_eq!(machine.find().unwrap(), Path::new("/dev/nvme0n3"));
}

#[test]
fn on_azure_it_is_the_data_disk_at_lun_0() {
    let scsi = Machine::new();
    for (name, controller, lun) in [("sda", 'a', 0), ("sdb", 'a', 1), ("sdc", 'b', 10)] {
        scsi.scsi(name, controller, lun);
    }
    assert_error(scsi.find(), "there is no state disk");
    scsi.scsi("sdd", 'b', 0);
    assert_eq!(scsi.find().unwrap(), Path::new("/dev/sdd"));

    let mut nvme = Machine::new();
    nvme.nvme("nvme0n1", "MSFT NVMe Accelerator v1.0\n", "");
    nvme.nvme("nvme0n3", "MSFT NVMe Accelerator v1.0\n", "");
    nvme.nvme("nvme1n2", "Microsoft NVMe Direct Disk v2\n", "");
    assert_error(nvme.find(), "there is no state disk");
    nvme.nvme("nvme0n2", "MSFT NVMe Accelerator v1.0\n", "");
    assert_eq!(nvme.find().unwrap(), Path::new("/dev/nvme0n2"));
}
