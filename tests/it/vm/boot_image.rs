//! What `make image` leaves: static programs, and a root with no way in.

use std::path::{Path, PathBuf};
use std::process::Command;

use cairn::host::program;
use cairn::host::tools::Tools;
use cairn::model::{Components, Digest};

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
fn the_same_inputs_give_the_same_uki_and_are_built_once() {
    let scratch = tempfile::tempdir().unwrap();
    let output = scratch.path().join("an image, $elsewhere");
    let build = || cairn::image::build::build(&built("CAIRN_DIST").join("cairnd"), &output, &|_| ()).unwrap();
    let first = build();
    let digest = |path| Digest::of(std::fs::read(path).unwrap());
    assert_eq!(digest(first.uki), digest(built("CAIRN_IMAGE").join("cairn.efi")));
    assert!(first.rebuilt && !build().rebuilt);
}

fn extract_root(scratch: &Path) -> PathBuf {
    let image = built("CAIRN_IMAGE");
    let disk = gpt::GptConfig::new().writable(false).open(image.join("cairn.raw")).unwrap();
    let partition = disk.partitions().values().find(|partition| partition.name == "cairn-root-a").unwrap();
    let root = scratch.join("root");
    let mut fsck = Tools::ensure(&|message| eprintln!("{message}")).unwrap().command("fsck.erofs", &[&image, scratch]);
    fsck.arg(format!("--offset={}", partition.first_lba * 512)).arg(format!("--extract={}", root.display()));
    program::output(fsck.arg(image.join("cairn.raw"))).unwrap();
    root
}
