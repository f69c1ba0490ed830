//! The files that clouds import, as other programs read them.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use cairn_image::platform::Target;
use cairn_image::tools::Tools;
use cairn_os::program;
use tempfile::TempDir;

const DISK_BYTES: u64 = 8 << 20;

/// A folder with a disk and its converted form. `variant` changes all about the disk's file but its bytes.
fn converted(platform: Target, variant: u32) -> TempDir {
    let folder = tempfile::Builder::new().prefix("a:b, c").tempdir().unwrap();
    let disk = File::create(folder.path().join("cairn.raw")).unwrap();
    disk.set_len(DISK_BYTES).unwrap();
    disk.write_all_at(&vec![0; 1 << 16], u64::from(variant) << 20).unwrap();
    for offset in [510, 3 << 20, DISK_BYTES - 4] {
        disk.write_all_at(b"data", offset).unwrap();
    }
    disk.set_modified(UNIX_EPOCH + Duration::from_secs(variant.into())).unwrap();
    disk.set_permissions(Permissions::from_mode(0o600 + variant * 0o20)).unwrap();
    platform.convert(&Tools::ensure(&|_| ()).unwrap(), folder.path()).unwrap();
    folder
}

fn read(folder: &TempDir, name: &str) -> Vec<u8> {
    fs::read(folder.path().join(name)).unwrap()
}

#[test]
fn the_same_disk_gives_the_same_file() {
    for platform in [Target::Gcp, Target::Azure] {
        let [first, second] = [1, 2].map(|variant| read(&converted(platform, variant), platform.file()));
        assert!(first == second, "{platform:?}");
    }
}

#[test]
fn gcp_gets_disk_raw_as_a_sparse_member_of_an_old_gnu_archive() {
    let folder = converted(Target::Gcp, 1);
    let compressed = read(&folder, "cairn.tar.gz");
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&compressed[..]));
    let mut entries = archive.entries().unwrap();
    let (mut entry, mut content) = (entries.next().unwrap().unwrap(), Vec::new());
    assert_eq!(entry.path().unwrap(), Path::new("disk.raw"));
    assert!(entry.header().as_gnu().is_some() && entry.header().entry_type().is_gnu_sparse());
    entry.read_to_end(&mut content).unwrap();
    assert!(content == read(&folder, "cairn.raw") && entries.next().is_none());
}

#[test]
fn azure_gets_a_fixed_vhd_like_that_of_qemu_img() {
    let (folder, tools) = (converted(Target::Azure, 1), Tools::ensure(&|_| ()).unwrap());
    let qemu_img = |line: &str| {
        program::output(tools.command("qemu-img", &[folder.path()]).current_dir(&folder).args(line.split(' '))).unwrap()
    };
    // It checks the footer's sum, and here the size too.
    qemu_img("convert -f vpc -O raw cairn.vhd back.raw");
    assert!(read(&folder, "back.raw") == read(&folder, "cairn.raw"));

    qemu_img("convert -f raw -O vpc -o subformat=fixed,force_size cairn.raw theirs.vhd");
    let [ours, theirs] = ["cairn.vhd", "theirs.vhd"].map(|name| read(&folder, name).split_off(DISK_BYTES as usize));
    // All but the time, the creator, the sum and the ID.
    for range in [0..24, 36..64, 84..512] {
        assert_eq!(ours[range.clone()], theirs[range]);
    }
    assert_eq!(ours.len(), theirs.len());
}
