//! The sizes of what is shipped.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{env, fs};

use cairn_image::build::DISK_FILE;
use cairn_image::platform::Target;
use cairn_image::tools::Tools;
use serde_json::json;
use tempfile::TempDir;

use crate::Report;

pub fn agent(report: &mut Report) {
    report.samples("agent_mib", &[mib(fs::metadata(built("CAIRN_DIST").join("cairnd")).unwrap().len())]);
}

/// The raw disk is mostly holes, so it is packed as for GCP: the one compressed form that `cairn image build` makes.
pub fn image(report: &mut Report) {
    let image = built("CAIRN_IMAGE");
    let (disk, folder) = (image.join(DISK_FILE), TempDir::new_in(image.parent().unwrap()).unwrap());
    fs::hard_link(&disk, folder.path().join(DISK_FILE)).unwrap();
    Target::Gcp.convert(&Tools::ensure(&|line| eprintln!("{line}")).unwrap(), folder.path()).unwrap();

    let (packed, raw) = (fs::metadata(folder.path().join(Target::Gcp.file())).unwrap(), fs::metadata(disk).unwrap());
    report.samples("image_mib", &[mib(packed.len())]);
    let (form, allocated) = (Target::Gcp.file(), mib(raw.blocks() * 512));
    report.detail("image_mib", json!({ "form": form, "raw_mib": mib(raw.len()), "raw_allocated_mib": allocated }));
}

fn built(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; run `make bench`")).into()
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / (1024.0 * 1024.0)
}
