//! `cairn image measure`, on UKIs that the real ukify made.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cairn_attest::Policy;
use cairn_image::measure::measure;
use cairn_image::tools::Tools;
use cairn_model::{ClusterId, Digest, Invalid, NodeId, PublicKey};
use cairn_os::program;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha384};
use tempfile::TempDir;

use crate::support::ccel::{Ccel, EV_GPT, Record};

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

    /// The UKI with every occurrence of some bytes changed.
    fn replaced(&self, old: &[u8], new: &[u8]) -> PathBuf {
        let mut uki = self.uki.clone();
        while let Some(at) = uki.windows(old.len()).position(|window| window == old) {
            uki[at..at + new.len()].copy_from_slice(new);
        }
        self.write("changed.efi", &uki)
    }

    /// The UKI with a kernel that claims this release, of eight characters.
    fn with_kernel(&self, release: &str) -> PathBuf {
        let (mut uki, loader) = (self.uki.clone(), fs::read(self.tools.path(LOADER)).unwrap());
        let setup = uki.windows(1024).position(|window| window == &loader[..1024]).unwrap() + 0x200;
        uki[setup..setup + 24].copy_from_slice(&[b"..HdrS........\x10\x00", release.as_bytes()].concat());
        self.write("old.efi", &uki)
    }

    /// Holds PCR 11 of a UKI, in both banks, against what systemd-measure makes of the files `NAME` for these sections.
    #[track_caller]
    fn assert_pcr11(&self, uki: &Path, sections: &str) {
        let flags: Vec<String> = sections.split(' ').map(|name| format!("--{name}={name}")).collect();
        let mut arguments = vec!["calculate", "--phase=:", "--bank=sha256", "--bank=sha384", "--json=short"];
        arguments.extend(flags.iter().map(String::as_str));
        let theirs: Value = serde_json::from_str(&self.tool("/usr/lib/systemd/systemd-measure", &arguments)).unwrap();
        let ours = measure(uki).unwrap();
        assert_eq!(theirs["sha256"][0]["hash"], ours.measurements.pcr11.to_string());
        assert_eq!(theirs["sha384"][0]["hash"], hex::encode(&ours.sha384[&11]));
    }

    fn extract(&self, uki: &str, sections: &str) {
        let flags: Vec<String> = sections.split(' ').map(|name| format!("--section=.{name}:binary@{name}")).collect();
        self.tool("ukify", &["inspect", uki].into_iter().chain(flags.iter().map(String::as_str)).collect::<Vec<_>>());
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
    let mut fixture = Fixture::new();
    // ukify would trim it.
    let (uki, sections) = (fixture.replaced(b"quiet ro", b" quiet\tr"), "linux osrel cmdline initrd uname sbat");
    fixture.uki = fs::read(&uki).unwrap();
    fixture.extract("changed.efi", sections);
    fixture.assert_pcr11(&uki, sections);
    let ours = measure(&uki).unwrap();
    assert_eq!((ours.stub, ours.measurements.cmdline.as_str()), (257, "quiet r"));
    assert_eq!(ours.kubernetes.unwrap().version, "v1.34.3");

    // Older stubs measure fewer sections, and keep the space before the command line.
    for (version, sections) in [(254, sections), (252, "linux osrel cmdline initrd")] {
        let older = fixture.replaced(b"systemd-stub 257", format!("systemd-stub {version}").as_bytes());
        fixture.assert_pcr11(&older, sections);
        assert_eq!(measure(&older).unwrap().measurements.cmdline, " quiet r");
    }
}

#[test]
fn a_foreign_uki_with_every_section_is_measured_in_its_first_profile() {
    let fixture = Fixture::new();
    for name in ["ucode", "splash", "dtb", "pcrpkey", "pcrsig"] {
        fixture.write(name, format!("the {name}").as_bytes());
    }
    fixture.write("osrel", b"ID=other\n");
    let ukify = |line: &str| fixture.tool("ukify", &line.split_whitespace().collect::<Vec<_>>());
    ukify("build --profile=ID=first --cmdline=first --output=first.efi");
    ukify("build --profile=ID=second --cmdline=second --output=second.efi");
    ukify(&format!(
        "build --linux={LOADER} --initrd=initrd --os-release=@osrel --uname=6.12 --cmdline=shared --microcode=ucode \
         --section=.splash:@splash --devicetree=dtb --pcrpkey=pcrpkey --section=.pcrsig:@pcrsig \
         --join-profile=first.efi --join-profile=second.efi --output=foreign.efi"
    ));
    fixture.extract("foreign.efi", "linux uname sbat");
    fixture.write("profile", b"ID=first");
    fixture.write("cmdline", b"first");

    // ukify begins with a profile that replaces nothing. Hide it.
    let mut uki = fs::read(fixture.folder.path().join("foreign.efi")).unwrap();
    let implied = uki.windows(8).position(|name| name == b".profile").unwrap();
    uki[implied..implied + 8].copy_from_slice(b".unknown");
    let uki = fixture.write("foreign.efi", &uki);
    fixture.assert_pcr11(&uki, "linux osrel cmdline initrd ucode splash dtb uname sbat pcrpkey profile");
    let ours = measure(&uki).unwrap();
    assert_eq!((ours.measurements.cmdline.as_str(), ours.kubernetes), ("first", None));
}

#[test]
fn a_lone_initrd_is_measured_without_padding_and_no_command_line_is_no_event() {
    let mut fixture = Fixture::new();
    for (old, new) in [(b"systemd-stub 257".as_slice(), b"systemd-stub 254".as_slice()), (b".cmdline", b".unknown")] {
        fixture.uki = fs::read(fixture.replaced(old, new)).unwrap();
    }
    let ours = measure(&fixture.write("bare.efi", &fixture.uki)).unwrap();
    assert_eq!(ours.measurements.pcr9, Digest::ZERO.extended(Digest::of("seven b")));
    assert_eq!(ours.sha384[&9], extended_sha384(&[0; 48], "seven b"));
}

fn extended_sha384(pcr: &[u8], event: &str) -> Vec<u8> {
    Sha384::digest([pcr, &Sha384::digest(event)].concat()).to_vec()
}

#[test]
fn a_disk_differs_from_its_uki_by_the_loader() {
    let fixture = Fixture::new();
    fixture.disk(&["a long name.efi"]);
    let disk = measure(fixture.folder.path()).unwrap();
    let mut bare = measure(&fixture.folder.path().join("uki.efi")).unwrap();
    assert_ne!(disk.pcr4, bare.pcr4);
    assert_eq!(bare.measurements.loader.replace(bare.measurements.kernel), None);
    let tdx = bare.measurements.tdx.as_mut().unwrap();
    assert_eq!(tdx.loader.replace(tdx.kernel), None);
    let wide = bare.measurements.sha384.as_mut().unwrap();
    assert_eq!(wide.loader.replace(wide.kernel), None);
    assert_eq!(disk.measurements, bare.measurements);
}

#[test]
fn the_rtmrs_are_those_of_a_boot_and_only_images_that_can_attest_have_them() {
    let fixture = Fixture::new();
    let path = fixture.disk(&["a.efi"]);
    let (image, disk) = (measure(&path).unwrap(), fs::read(&path).unwrap());
    let (tdx, rtmrs) = (image.measurements.tdx.unwrap(), image.rtmrs.unwrap());
    let mut boot = Ccel::of_boot(&tdx);
    let table = [&disk[512..512 + 92], &1_u64.to_le_bytes(), &disk[1024..1024 + 128]].concat();
    *boot.0.iter_mut().find(|record| record.kind == EV_GPT).unwrap() = Record::of(1, EV_GPT, table);
    assert_eq!(boot.rtmrs()[1..3], [rtmrs.rtmr1.0, rtmrs.rtmr2.0]);
    assert_eq!(rtmrs.rtmr2_with_tpm.0[..], image.sha384[&11]);

    let tdx = |path: PathBuf| measure(&path).unwrap().measurements.tdx;
    assert_eq!(tdx(fixture.replaced(b"systemd-stub 257", b"systemd-stub 254")), None);
    assert_eq!(tdx(fixture.with_kernel("6.15.9-1")), None);
    assert!(tdx(fixture.with_kernel("6.16.0-1")).is_some());
    let mut old_loader = disk;
    let magic = b"LoaderInfo: systemd-boot 257";
    while let Some(at) = old_loader.windows(magic.len()).position(|window| window == magic) {
        old_loader[at + magic.len() - 1] = b'5';
    }
    assert_eq!(tdx(fixture.write("old-loader.raw", &old_loader)), None);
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
    assert_eq!(json["pcrs"]["sha256"], json!({ "4": expected.pcr4, "9": pcr9, "11": pcr11, "15": pcr15 }));
    let wide15 = extended_sha384(&[0; 48], &format!("cairn configuration\n{config}"));
    let wide = |index| hex::encode(&expected.sha384[&index]);
    assert_eq!(
        json["pcrs"]["sha384"],
        json!({ "4": wide(4), "9": wide(9), "11": wide(11), "15": hex::encode(&wide15) })
    );

    let (owner, cluster, node) = (PublicKey([7; 32]).owner_id(), ClusterId([8; 32]), NodeId([9; 16]));
    let unplaced = command.args(["--role=worker", &format!("--node-id={node}")]).output().unwrap();
    assert!(unplaced.status.code() == Some(2) && String::from_utf8_lossy(&unplaced.stderr).contains("--cluster-id"));
    let member: Value =
        serde_json::from_str(&program::output(command.arg(format!("--cluster-id={cluster}"))).unwrap()).unwrap();
    let identity = format!("cairn identity\n{owner} {cluster} {node} worker");
    let (narrow, wide) = (pcr15.extended(Digest::of(&identity)), hex::encode(extended_sha384(&wide15, &identity)));
    assert_eq!(member["member_pcrs"], json!({ "sha256": { "15": narrow }, "sha384": { "15": wide } }));
    assert_eq!(member["pcrs"], json["pcrs"]);
}

#[test]
fn the_prediction_is_for_the_file_inside_any_wrapping() {
    let fixture = Fixture::new();
    let config = format!("\u{feff}owner_key = '{}'\r\n", PublicKey([7; 32]));
    let pcr15 = Digest::ZERO.extended(Digest::of(format!("cairn configuration\n{config}")));
    for form in crate::formats::as_saved::wrappings(config.as_bytes()) {
        fixture.write("user-data", &form);
        let measured = crate::cli::cairn(fixture.folder.path(), "image measure uki.efi --config user-data");
        assert_eq!(crate::cli::json(measured)["pcrs"]["sha256"]["15"], pcr15.to_string());
    }
}

#[test]
fn what_cannot_be_predicted_is_refused() {
    let fixture = Fixture::new();
    let replaced = |old, new| fixture.replaced(old, new);
    assert_invalid(&replaced(b"systemd-stub 257".as_slice(), b"systemd-stub 258".as_slice()), "systemd-stub 258");
    assert_invalid(&replaced(b"systemd-stub 257", b"systemd-stub 262"), "a secret of the machine");
    assert_invalid(&replaced(b".uname\0\0", b".dtbauto"), ".dtbauto");
    assert_invalid(&replaced(b".uname\0\0", b".linux2"), ".linux2");
    assert_invalid(&replaced(b".uname\0\0", b".cmdline"), "more than one .cmdline");
    assert_invalid(&fixture.tools.path(LOADER), "not a UKI");

    assert_invalid(&fixture.with_kernel("5.15.0-1"), "Linux 5.15");

    let mut disk = fs::read(fixture.disk(&["a.efi"])).unwrap();
    let magic = b"#### LoaderInfo: systemd-boot";
    while let Some(at) = disk.windows(magic.len()).position(|window| window == magic) {
        disk[at] = 0;
    }
    assert_invalid(&fixture.write("other-loader.raw", &disk), "not systemd-boot");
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
