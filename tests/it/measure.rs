//! `cairn image measure`, on UKIs that the real ukify made.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cairn::evidence::Policy;
use cairn::host::program;
use cairn::host::tools::Tools;
use cairn::image::measure::measure;
use cairn::model::{Digest, Invalid, PublicKey};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tempfile::TempDir;

/// It also stands in for the kernel, as any EFI program could.
const LOADER: &str = "/usr/lib/systemd/boot/efi/systemd-bootx64.efi";
const ESP_START: u64 = 1 << 20;
const ESP_BYTES: u64 = 2 << 20;

struct Fixture {
    folder: TempDir,
    tools: Tools,
    uki: Vec<u8>,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture =
            Self { folder: TempDir::new().unwrap(), tools: Tools::ensure(&|_| ()).unwrap(), uki: Vec::new() };
        fixture.write("osrel", b"ID=test\nCAIRN_KUBERNETES_VERSION=v1.34.3\n");
        fixture.write("initrd", b"seven b");
        let inputs =
            ["--linux", LOADER, "--initrd=initrd", "--os-release=@osrel", "--uname=6.12", "--cmdline= quiet\tro\n"];
        fixture.tool("ukify", &[&["build", "--output=uki.efi"], &inputs[..]].concat());
        fixture.uki = fs::read(fixture.folder.path().join("uki.efi")).unwrap();
        fixture
    }

    fn tool(&self, name: &str, arguments: &[&str]) -> String {
        let folder = self.folder.path();
        program::output(self.tools.command(name, &[folder]).current_dir(folder).args(arguments)).unwrap()
    }

    fn write(&self, name: &str, content: &[u8]) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    /// A disk with the loader, and the UKI under each of these names.
    fn disk(&self, uki_names: &[&str]) -> PathBuf {
        let mut esp = Cursor::new(vec![0; ESP_BYTES as usize]);
        fatfs::format_volume(&mut esp, fatfs::FormatVolumeOptions::new()).unwrap();
        {
            let file_system = fatfs::FileSystem::new(&mut esp, fatfs::FsOptions::new()).unwrap();
            let efi = file_system.root_dir().create_dir("EFI").unwrap();
            let (boot, linux) = (efi.create_dir("BOOT").unwrap(), efi.create_dir("Linux").unwrap());
            boot.create_file("BOOTX64.EFI").unwrap().write_all(&fs::read(self.tools.path(LOADER)).unwrap()).unwrap();
            uki_names.iter().for_each(|name| linux.create_file(name).unwrap().write_all(&self.uki).unwrap());
        }
        let path = self.write("cairn.raw", &vec![0; (2 * ESP_START + ESP_BYTES) as usize]);
        let mut table = gpt::GptConfig::new().writable(true).create(&path).unwrap();
        table.add_partition("esp", ESP_BYTES, gpt::partition_types::EFI, 0, Some(ESP_START / 512)).unwrap();
        table.write().unwrap().write_all_at(esp.get_ref(), ESP_START).unwrap();
        path
    }
}

#[track_caller]
fn assert_invalid(path: &Path, cause: &str) {
    let error = measure(path).unwrap_err();
    assert!(error.is::<Invalid>() && format!("{error:#}").contains(cause), "{error:#}");
}

#[test]
fn pcr_11_agrees_with_systemd_measure() {
    let fixture = Fixture::new();
    let mut arguments = vec!["calculate".to_owned(), "--phase=:".into(), "--bank=sha256".into(), "--json=short".into()];
    for name in ["linux", "osrel", "cmdline", "initrd", "uname", "sbat"] {
        fixture.tool("ukify", &["inspect", "uki.efi", &format!("--section=.{name}:binary@{name}.section")]);
        arguments.push(format!("--{name}={name}.section"));
    }
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let theirs: Value = serde_json::from_str(&fixture.tool("/usr/lib/systemd/systemd-measure", &arguments)).unwrap();

    let ours = measure(&fixture.folder.path().join("uki.efi")).unwrap();
    assert_eq!(theirs["sha256"][0]["hash"], ours.measurements.pcr11.to_string());
    assert_eq!(ours.measurements.cmdline, "quiet ro");
    assert_eq!(ours.kubernetes.unwrap().version, "v1.34.3");
}

#[test]
fn a_disk_differs_from_its_uki_by_the_loader() {
    let fixture = Fixture::new();
    fixture.disk(&["a long name.efi"]);
    let disk = measure(fixture.folder.path()).unwrap();
    let mut bare = measure(&fixture.folder.path().join("uki.efi")).unwrap();
    assert_ne!(disk.pcr4, bare.pcr4);
    assert_eq!(bare.measurements.loader.replace(bare.measurements.kernel), None);
    assert_eq!(disk.measurements, bare.measurements);
}

#[test]
fn the_text_drops_into_a_policy_and_the_json_has_the_pcrs() {
    let fixture = Fixture::new();
    let disk = fixture.disk(&["a.efi"]);
    let config = format!("owner_key = '{}'\n", PublicKey([7; 32]));
    let mut command = Command::new(env!("CARGO_BIN_EXE_cairn"));
    command.args(["image", "measure"]).arg(&disk).arg("--config").arg(fixture.write("node.toml", config.as_bytes()));

    let policy = Policy::parse(format!("version = 1\n{}", program::output(&mut command).unwrap()).as_bytes()).unwrap();
    let expected = measure(&disk).unwrap();
    assert_eq!(policy.images[0].measurements, expected.measurements);

    let json: Value = serde_json::from_str(&program::output(command.arg("--json")).unwrap()).unwrap();
    let pcr15 = Digest::ZERO.extended(Digest::of(format!("cairn configuration\n{config}")));
    let (pcr9, pcr11) = (expected.measurements.pcr9, expected.measurements.pcr11);
    assert_eq!(json["pcrs"]["sha256"], serde_json::json!({ "4": expected.pcr4, "9": pcr9, "11": pcr11, "15": pcr15 }));
}

#[test]
fn what_cannot_be_predicted_is_refused() {
    let fixture = Fixture::new();
    let replaced = |old: &[u8], new: &[u8]| {
        let mut uki = fixture.uki.clone();
        while let Some(at) = uki.windows(old.len()).position(|window| window == old) {
            uki[at..at + new.len()].copy_from_slice(new);
        }
        fixture.write("changed.efi", &uki)
    };
    assert_invalid(&replaced(b"systemd-stub 257", b"systemd-stub 258"), "systemd-stub 258");
    assert_invalid(&replaced(b".uname\0\0", b".profile"), ".profile");
    assert_invalid(&replaced(b".uname\0\0", b".cmdline"), "more than one .cmdline");
    assert_invalid(&fixture.tools.path(LOADER), "not a UKI");
    assert_invalid(&fixture.write("empty", b""), "neither");
    assert_invalid(&fixture.folder.path().join("absent"), "cairn image build");
    assert_invalid(&fixture.disk(&["a.efi", "b.EFI"]), "more than one UKI");

    let disk = fixture.disk(&["a.efi"]);
    File::options().write(true).open(&disk).unwrap().set_len(ESP_START + (100 << 10)).unwrap();
    assert_invalid(&disk, "cut short");
}

#[test]
fn a_partition_table_with_odd_entries_is_refused() {
    let fixture = Fixture::new();
    let mut disk = fs::read(fixture.disk(&["a.efi"])).unwrap();
    let header = &mut disk[512..512 + 92];
    header[84] = 64;
    header[16..20].fill(0);
    let mut crc = flate2::Crc::new();
    crc.update(header);
    header[16..20].copy_from_slice(&crc.sum().to_le_bytes());
    assert_invalid(&fixture.write("odd.raw", &disk), "entries of 64 bytes");
}

#[test]
fn a_file_in_a_reserved_cluster_is_refused() {
    let fixture = Fixture::new();
    let mut disk = fs::read(fixture.disk(&["a.efi"])).unwrap();
    let entry = disk.chunks_mut(32).find(|entry| entry.starts_with(b"BOOTX64 EFI")).unwrap();
    entry[26..28].copy_from_slice(&[1, 0]);
    assert!(measure(&fixture.write("reserved.raw", &disk)).unwrap_err().is::<Invalid>());
}

#[test]
fn a_folder_that_never_ends_is_refused() {
    let fixture = Fixture::new();
    let mut disk = fs::read(fixture.disk(&[])).unwrap();
    let esp = &mut disk[ESP_START as usize..];
    let word = |bytes: &[u8]| usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    let entry = |name: &[u8], cluster: Option<usize>| {
        let is_it = |entry: &[u8]| entry.starts_with(name) && cluster.is_none_or(|number| word(&entry[26..]) == number);
        esp.chunks(32).position(is_it).unwrap() * 32
    };
    let cluster = word(&esp[entry(b"LINUX      ", None) + 26..]);
    let (start, length) = (entry(b".          ", Some(cluster)), 512 * usize::from(esp[13]));
    // Only deleted entries, in a cluster that follows itself. The table has 12 bits for each.
    esp[start..start + length].fill(0xe5);
    let (at, shift) = (512 * word(&esp[14..]) + cluster * 3 / 2, cluster % 2 * 4);
    let link = word(&esp[at..]) & !(0xfff << shift) | cluster << shift;
    esp[at..at + 2].copy_from_slice(&link.to_le_bytes()[..2]);
    assert_invalid(&fixture.write("loop.raw", &disk), "form a loop");
}

#[test]
fn damage_never_panics() {
    let fixture = Fixture::new();
    let path = fixture.disk(&["a long name.efi"]);
    let original = fs::read(&path).unwrap();
    let find = |text: &[u8]| original.windows(text.len()).position(|window| window == text).unwrap();
    // The boot sector, the first FAT, each folder, and the UKI's headers.
    let esp = ESP_START as usize;
    let starts = [esp, esp + 512, find(b"EFI        "), find(b"BOOT       "), find(b"BOOTX64 EFI"), find(b"ALONGN")];
    let uki = find(&fixture.uki[..1024]);
    let place = prop_oneof![
        (prop::sample::select(starts.to_vec()), 0..128_usize).prop_map(|(start, by)| start + by - 64),
        uki..uki + 1024
    ];
    let byte = prop_oneof![Just(0), Just(0xff), any::<u8>()];

    let disk = File::options().write(true).open(&path).unwrap();
    let config = Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    proptest!(config, |(changes in prop::collection::vec((place, byte), 1..6))| {
        changes.iter().for_each(|(at, byte)| disk.write_all_at(&[*byte], *at as u64).unwrap());
        let outcome = measure(&path);
        changes.iter().for_each(|(at, _)| disk.write_all_at(&original[*at..=*at], *at as u64).unwrap());
        prop_assert!(outcome.err().is_none_or(|error| error.is::<Invalid>()));
    });
}
