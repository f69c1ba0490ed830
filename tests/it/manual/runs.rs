//! The blocks that need no cluster, run as a reader would.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use super::page::{self, Page};

/// What the pages take for granted: a workspace, and a copy of its secrets.
const BEFORE: &str = "cairn new demo --workspace .\nmkdir saved\ncp -a secrets saved/\n";
/// Stands for the client of the reader's KMS.
const KMS: &str = "#!/bin/sh\nif [ \"$1\" = put ]; then cat >\"$0.$2\"; else cat \"$0.$2\"; fi\n";
/// The workspace that was rebuilt is the same cluster's, and the new one is not.
const ONE_IS_THE_SAME: &str = "cmp workspace.toml rebuilt/workspace.toml\n! cmp workspace.toml prod2/workspace.toml\n";

#[test]
fn the_offline_blocks_of_each_page_run_in_order() {
    let mut pages = page::all();
    pages.retain(|page| !page.offline_script().is_empty());
    let blocks = pages.iter().flat_map(|page| &page.blocks).filter(|block| block.info == "sh offline").count();
    assert!(blocks > 5, "only {blocks} blocks were found");
    pages.iter().filter(|page| !needs_image(page)).for_each(run);
}

#[test]
#[ignore = "needs `make image`"]
fn so_do_those_of_the_pages_that_use_the_image() {
    let mut pages = page::all();
    pages.retain(needs_image);
    assert!(!pages.is_empty(), "no page's offline blocks use the image");
    pages.iter().for_each(run);
}

fn needs_image(page: &Page) -> bool {
    page.offline_script().contains("image")
}

fn run(page: &Page) {
    let (folder, script) = (TempDir::new().unwrap(), page.offline_script());
    let after = if page.name == "docs/recovery.md" { ONE_IS_THE_SAME } else { "" };
    if needs_image(page) {
        let image = env::var_os("CAIRN_IMAGE").expect("CAIRN_IMAGE names the folder that `make image` wrote");
        symlink(image, folder.path().join("image")).unwrap();
    }
    let programs = programs(folder.path());
    let mut shell = Command::new("bash");
    shell.args(["-euxo", "pipefail", "-c"]).arg(format!("{BEFORE}{script}{after}")).current_dir(folder.path());
    shell.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap())).env_remove("CAIRN_WORKSPACE");
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{}:\n{}", page.name, String::from_utf8_lossy(&output.stderr));
}

fn programs(folder: &Path) -> String {
    let bin = folder.join("bin");
    fs::create_dir(&bin).unwrap();
    symlink(env!("CARGO_BIN_EXE_cairn"), bin.join("cairn")).unwrap();
    fs::write(bin.join("my-kms"), KMS).unwrap();
    fs::set_permissions(bin.join("my-kms"), fs::Permissions::from_mode(0o755)).unwrap();
    bin.to_str().unwrap().to_owned()
}
