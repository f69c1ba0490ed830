//! Cuts the layers of the test images out of Debian's packages.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use cairn_image::{elf, oci};
use cairn_model::Digest;
use serde_json::Value;

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// A tar file, uncompressed because an emulated node would spend longer on unpacking than on fetching.
#[derive(Clone)]
pub struct Layer {
    pub digest: Digest,
    pub content: Rc<[u8]>,
}

impl From<oci::Image> for Layer {
    fn from(files: oci::Image) -> Self {
        let archive = oci::archive(&[files]).unwrap();
        let mut entries = BTreeMap::new();
        for entry in tar::Archive::new(archive.as_slice()).entries().unwrap() {
            let mut entry = entry.unwrap();
            let mut content = Vec::new();
            entry.read_to_end(&mut content).unwrap();
            entries.insert(entry.path().unwrap().display().to_string(), content);
        }
        let follow = |document: &[u8], list: &str| {
            let document: Value = serde_json::from_slice(document).unwrap();
            &entries[&format!("blobs/{}", document[list][0]["digest"].as_str().unwrap().replace(':', "/"))]
        };
        let manifest = follow(&entries["index.json"], "manifests");
        let content = follow(manifest, "layers");
        Self { digest: Digest::of(content), content: content.as_slice().into() }
    }
}

pub fn empty() -> oci::Image {
    oci::Image::default()
}

pub fn read(path: impl AsRef<Path>) -> Vec<u8> {
    fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.as_ref().display()))
}

/// These files of a Debian root, with every library that they need.
pub fn cut(root: &Path, paths: &[&str]) -> oci::Image {
    let mut files = empty();
    let mut wanted: Vec<String> = paths.iter().map(|&path| path.into()).collect();
    while let Some(path) = wanted.pop() {
        if files.files.contains_key(&path) {
            continue;
        }
        let content = read(root.join(&path));
        let libraries = elf::libraries(&content).unwrap_or_default();
        wanted.extend(libraries.iter().map(|library| format!("{LIBRARIES}/{library}")));
        files = files.file(&path, content, 0o755);
    }
    files.symlink("lib64/ld-linux-x86-64.so.2", &format!("/{LIBRARIES}/ld-linux-x86-64.so.2"))
}
