//! The captures in the folder that `CAIRN_EVIDENCE` names, and changes to them.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use cairn_model::Digest;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub struct Capture {
    /// `KIND/CASE`.
    pub name: String,
    pub expected: Value,
}

impl Capture {
    pub fn named(name: &str) -> Self {
        let expected: Value = serde_json::from_slice(&read(&format!("{name}/expected.json"))).unwrap();
        Self { name: name.into(), expected: expected["from_independent_check"].clone() }
    }

    /// Those that have one of these files. There is at least one.
    pub fn with(files: &[&str]) -> Vec<Self> {
        let root = root();
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        let mut folders: Vec<_> = entries(&root).flat_map(|kind| entries(&kind).collect::<Vec<_>>()).collect();
        folders.retain(|folder| files.iter().any(|file| folder.join(file).exists()));
        folders.sort();
        assert!(!folders.is_empty(), "no capture in {root:?} has any of {files:?}");
        folders.iter().map(|folder| Self::named(folder.strip_prefix(&root).unwrap().to_str().unwrap())).collect()
    }

    pub fn file(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(root().join(&self.name).join(name)).ok()
    }
}

fn root() -> PathBuf {
    env::var_os("CAIRN_EVIDENCE").expect("CAIRN_EVIDENCE names the folder of captures").into()
}

pub fn read(path: &str) -> Vec<u8> {
    fs::read(root().join(path)).unwrap()
}

pub fn time(written: &Value) -> SystemTime {
    OffsetDateTime::parse(written.as_str().unwrap(), &Rfc3339).unwrap().into()
}

/// Copies of `bytes` with one bit flipped in each, and the offset of its byte. The same seed flips the same bits.
pub fn flips(seed: &str, bytes: &[u8], count: usize) -> Vec<(usize, Vec<u8>)> {
    let flip = |number| {
        let random = usize::from_le_bytes(*Digest::of(format!("{seed} {number}")).0.first_chunk().unwrap());
        let (offset, mut changed) = (random / 8 % bytes.len(), bytes.to_vec());
        changed[offset] ^= 1 << (random % 8);
        (offset, changed)
    };
    (0..count).map(flip).collect()
}
