//! The command line links nothing of the agent's, and the agent nothing of the command line's.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use cairn_image::elf;
use cairn_image::pins::Pin;
use cairn_os::program;

use crate::packages::dist;

#[test]
fn the_command_line_links_no_tpm_library_and_no_secrets_of_a_node() {
    let agent = linked("cairnd", &[]);
    for package in ["cairn", "cairn-image"] {
        let crates = linked(package, &[]);
        for name in ["tss-esapi", "cairn-host", "cairn-trust"] {
            assert!(agent.contains(name), "not even cairnd links {name}; has it another name now?");
            assert!(!crates.contains(name), "{package} links {name}; `cargo tree --edges normal -i {name}` shows how");
        }
    }
}

#[test]
#[ignore = "needs `make dist`"]
fn the_agents_sbom_names_no_crate_of_the_command_line() {
    // Only the direct ones. The programs are built together, so a crate of both may have more features in the agent.
    let direct = &linked("cairn", &["--depth=1"]) | &linked("cairn-image", &["--depth=1"]);
    let foreign = &direct - &linked("cairnd", &[]);
    assert!(foreign.contains("age"), "{foreign:?}");

    let agent = fs::read(dist("cairnd")).unwrap();
    let inputs = Pin::parse_all(str::from_utf8(elf::section(&agent, ".cairn.inputs").unwrap()).unwrap());
    let named: BTreeSet<_> = inputs.into_iter().filter(|pin| pin.set == "crate").map(|pin| pin.name).collect();
    assert!(named.contains("tss-esapi"), "{named:?}");
    assert_eq!(&named & &foreign, BTreeSet::new());
}

/// The names of a package's normal dependencies, and its own.
fn linked(package: &str, flags: &[&str]) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["tree", "--frozen", "--edges=normal", "--prefix=none", "--package", package]).args(flags);
    let tree = program::output(cargo.current_dir(env!("CARGO_MANIFEST_DIR"))).unwrap();
    tree.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect()
}
