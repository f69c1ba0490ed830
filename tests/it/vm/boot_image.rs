//! What `make image` leaves: static programs, a root with no way in, an SBOM, and the same bytes each time.

use std::path::{Path, PathBuf};
use std::process::Command;

use cairn_image::tools::Tools;
use cairn_model::{Components, Digest};
use cairn_os::{files, program};
use serde_json::Value;

use super::lab::{cairn_in, run};

fn built(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; run this through `make test`")).into()
}

#[test]
#[ignore = "needs `make image`"]
fn the_programs_are_static() {
    for name in ["cairn", "cairnd"] {
        let kind = program::output(Command::new("file").arg("--brief").arg(built("CAIRN_DIST").join(name))).unwrap();
        assert!(kind.contains("static-pie linked") || kind.contains("statically linked"), "{name}: {kind}");
    }
}

#[test]
#[ignore = "needs `make image`"]
fn the_root_has_no_shell_and_the_programs_that_it_states() {
    let scratch = tempfile::tempdir().unwrap();
    let root = extract_root(scratch.path());

    let programs = program::output(Command::new("find").arg(&root).args(["!", "-type", "d", "-printf", "%f\\n"]));
    let programs = programs.unwrap();
    assert!(programs.lines().any(|name| name == "kubelet"));
    for name in ["sh", "bash", "dash", "busybox", "perl", "login", "sshd", "systemctl", "apt", "dpkg"] {
        assert!(programs.lines().all(|found| found != name), "the root has {name}");
    }
    // A second build on the same day would not show these.
    for name in ["shadow", "shadow-", "gshadow", "aux-cache", "dpkg.log"] {
        assert!(programs.lines().all(|found| found != name), "the root has {name}, which changes with the date");
    }

    let digest = |path: PathBuf| Digest::of(std::fs::read(path).unwrap());
    let os_release = std::fs::read_to_string(root.join("usr/lib/os-release")).unwrap();
    let stated = Components::from_os_release(&os_release).unwrap().components;
    assert_eq!(stated.len(), 8);
    for (name, expected) in stated {
        assert_eq!(digest(root.join("usr/bin").join(&name)), expected, "{name}");
    }
    assert_eq!(digest(root.join("usr/bin/cairnd")), digest(built("CAIRN_DIST").join("cairnd")));
}

#[test]
#[ignore = "needs `make image`"]
fn the_root_has_the_listed_modules_and_what_they_need() {
    let scratch = tempfile::tempdir().unwrap();
    let has = |root: &Path, name: &str| {
        let found = program::output(Command::new("find").arg(root).args(["-name", &format!("{name}.ko")]));
        !found.unwrap().is_empty()
    };
    let root = extract_root(scratch.path());
    // Without AES-NI the state disk needs the first, on which nothing depends.
    let names = ["ghash-generic", "loop", "udp_tunnel", "sctp", "af_alg", "l2tp_core"];
    assert_eq!(names.map(|name| has(&root, name)), [true, true, true, false, false, false]);

    let other = tempfile::tempdir().unwrap();
    run(build(other.path(), "image").arg("--module=l2tp_ip")).text();
    let root = extract_root_of(&other.path().join("image"), other.path());
    assert_eq!(["l2tp_ip", "l2tp_core", "sctp"].map(|name| has(&root, name)), [true, true, false]);
}

#[test]
#[ignore = "needs `make image`"]
fn the_same_inputs_give_the_same_image_and_are_built_once() {
    let scratch = tempfile::tempdir().unwrap();
    let output = "an image, $elsewhere";
    let rebuilt = || run(&mut build(scratch.path(), output)).json()["rebuilt"].clone();
    assert_eq!([rebuilt(), rebuilt()], [true, false]);
    assert_eq!(diff(&scratch.path().join(output)), (Some(0), vec![]));
    assert_eq!(sbom(&scratch.path().join(output)), sbom(&built("CAIRN_IMAGE")));
}

#[test]
#[ignore = "needs `make image`"]
fn the_sbom_names_what_the_image_holds_and_no_more() {
    let names = sbom(&built("CAIRN_IMAGE"));
    for held in ["root crun", "root libc6", "root catatonit", "boot systemd-boot-efi", "kubernetes kubelet"] {
        assert!(names.contains(&held.into()), "{held} is not in {names:?}");
    }
    for module in [
        "kubernetes k8s.io/kubernetes",
        "kubernetes k8s.io/apiserver",
        "kubernetes golang-1.26-src",
        "etcd go.etcd.io/etcd/server/v3",
        "containerd github.com/containerd/containerd/v2",
        "cni github.com/containernetworking/plugins",
        "addons github.com/coredns/coredns",
        "addons sigs.k8s.io/metrics-server",
    ] {
        assert!(names.contains(&module.into()), "{module} is not in {names:?}");
    }
    for linked in ["rustls", "tpm2-tss", "libmbedtls-dev", "libc6-dev", "rustc"] {
        assert!(names.contains(&format!("agent {linked}")), "{linked} is not in {names:?}");
    }
    assert!(names.iter().any(|name| name.starts_with("root linux-image-6")));
    for absent in [
        "etcd k8s.io/kubernetes",
        "root bash",
        "root dpkg",
        "root tiny-initramfs",
        "agent gcc",
        "agent proptest",
        "agent protox",
    ] {
        assert!(!names.contains(&absent.into()), "{absent}");
    }
}

#[test]
#[ignore = "needs `make image`"]
fn a_diff_names_the_extras_and_the_agent() {
    let scratch = tempfile::tempdir().unwrap();
    files::write(&scratch.path().join("files/opt/secret"), "", 0o600).unwrap();
    std::os::unix::fs::symlink("/etc/passwd", scratch.path().join("files/opt/link")).unwrap();
    let agent = [std::fs::read(built("CAIRN_DIST").join("cairnd")).unwrap(), vec![0]].concat();
    std::fs::write(scratch.path().join("cairnd"), agent).unwrap();
    let flags = ["image", "build", "--output=image", "--agent=cairnd", "--files=files", "--module=dummy"];
    run(cairn_in(scratch.path(), &flags).current_dir(&scratch)).text();
    assert!(sbom(&scratch.path().join("image")).contains(&"extra /opt/secret".into()));

    let (status, found) = diff(&scratch.path().join("image"));
    let expected = [
        "changed disk partition table",
        "changed disk partition 1 (esp)",
        "changed esp /EFI/Linux/cairn-a.efi",
        "changed uki .cmdline",
        "changed uki .initrd",
        "changed initramfs /init",
        "changed disk partition 2 (cairn-root-a)",
        "added root /opt/link: link to /etc/passwd",
        &format!("added root /opt/secret: sha256:{}, mode 644", Digest::of("")),
        "changed root /usr/bin/cairnd",
        &format!("added root /usr/share/cairn/modules: sha256:{}, mode 644", Digest::of("dummy\n")),
        "changed disk partition 3 (cairn-verity-a)",
    ];
    assert_eq!((status, &found), (Some(1), &expected.map(String::from).into()));
    assert_eq!(diff(&scratch.path().join("image/cairn.efi")).1, expected[3..6]);
}

/// `cairn image build` in `folder`, with the agent of `make dist`.
pub fn build(folder: &Path, output: &str) -> Command {
    let mut command = cairn_in(folder, &["image", "build", "--output", output, "--agent"]);
    command.arg(built("CAIRN_DIST").join("cairnd")).current_dir(folder);
    command
}

/// From the image of `make image` to another: the exit status, and a line for each difference.
fn diff(other: &Path) -> (Option<i32>, Vec<String>) {
    let finished = run(cairn_in(other, &["image", "diff"]).arg(built("CAIRN_IMAGE")).arg(other));
    let result: Value = serde_json::from_slice(&finished.stdout).expect(&finished.stderr);
    assert_eq!(result["unread"], serde_json::json!([]));
    let line = |found: &Value| {
        let words = ["change", "part", "name"].map(|key| found[key].as_str().unwrap()).join(" ");
        if found["change"] == "added" { format!("{words}: {}", found["b"].as_str().unwrap()) } else { words }
    };
    (finished.status, result["differences"].as_array().unwrap().iter().map(line).collect())
}

/// Each component's part and name.
fn sbom(image: &Path) -> Vec<String> {
    let sbom: Value = serde_json::from_slice(&std::fs::read(image.join("cairn.cdx.json")).unwrap()).unwrap();
    let line =
        |entry: &Value| [&entry["properties"][0]["value"], &entry["name"]].map(|text| text.as_str().unwrap()).join(" ");
    sbom["components"].as_array().unwrap().iter().map(line).collect()
}

/// From the image of `make image`, by its path under `kernel/`.
pub fn kernel_module(scratch: &Path, path: &str) -> Vec<u8> {
    let kernel = extract_root(scratch).join("usr/lib/modules").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::read(kernel.join("kernel").join(path)).unwrap()
}

pub fn unsigned(module: &[u8]) -> Vec<u8> {
    module.strip_suffix(b"~Module signature appended~\n").unwrap().to_vec()
}

pub fn extract_root(scratch: &Path) -> PathBuf {
    extract_root_of(&built("CAIRN_IMAGE"), scratch)
}

pub fn extract_root_of(image: &Path, scratch: &Path) -> PathBuf {
    let disk = gpt::GptConfig::new().writable(false).open(image.join("cairn.raw")).unwrap();
    let partition = disk.partitions().values().find(|partition| partition.name == "cairn-root-a").unwrap();
    let root = scratch.join("root");
    let mut fsck = Tools::ensure(&|message| eprintln!("{message}")).unwrap().command("fsck.erofs", &[image, scratch]);
    fsck.arg(format!("--offset={}", partition.first_lba * 512)).arg(format!("--extract={}", root.display()));
    program::output(fsck.arg(image.join("cairn.raw"))).unwrap();
    root
}
