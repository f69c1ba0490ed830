//! Finds the captures, and runs `cairn evidence` on them.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::SystemTime;
use std::{env, fs};

use serde_json::{Map, Value};
use tempfile::TempDir;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use crate::support::vendor::Party;

/// A folder with an `expected.json`.
#[derive(Debug)]
pub struct Case {
    pub folder: PathBuf,
    /// What a separate implementation found.
    pub expected: Value,
}

impl Case {
    /// The cases that have this file: at least one.
    pub fn with(file: &str) -> Vec<Self> {
        let root = root();
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        let mut folders: Vec<_> = entries(&root).flat_map(|kind| entries(&kind).collect::<Vec<_>>()).collect();
        folders.retain(|folder| folder.join(file).exists());
        folders.sort();
        assert!(!folders.is_empty(), "no case in {root:?} has {file}");
        folders.into_iter().map(Self::open).collect()
    }

    pub fn named(name: &str) -> Self {
        Self::open(root().join(name))
    }

    fn open(folder: PathBuf) -> Self {
        let expected: Value = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        Self { folder, expected: expected["from_independent_check"].clone() }
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.folder.join(file)).unwrap()
    }

    pub fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&self.read(file)).unwrap()
    }

    pub fn run(&self, line: &str) -> Output {
        evidence(&self.folder, line)
    }

    /// Runs a line in which `GIVEN` names a file with these bytes.
    pub fn run_with(&self, line: &str, given: impl AsRef<[u8]>) -> Output {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("given");
        fs::write(&path, given).unwrap();
        self.run(&line.replace("GIVEN", path.to_str().unwrap()))
    }
}

pub fn root() -> PathBuf {
    let root = env::var_os("CAIRN_EVIDENCE").filter(|root| !root.is_empty());
    root.expect("CAIRN_EVIDENCE does not name the folder of captures").into()
}

pub fn evidence(folder: &Path, line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cairn"));
    command.current_dir(folder).arg("evidence").args(line.split(' ')).output().unwrap()
}

/// The JSON of a command that succeeded.
#[track_caller]
pub fn accepted(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
pub fn assert_exit(output: Output, status: i32, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && error.contains(cause), "not {cause:?}: {} {error}", output.status);
    // With `--json` a refusal is printed, and nothing of the evidence.
    let printed: Map<String, Value> = serde_json::from_slice(&output.stdout).unwrap_or_default();
    assert!(output.stdout.is_empty() || (status == 3 && printed.keys().eq(["error"])));
}

/// Each of these fields is expected, and has the expected value.
#[track_caller]
pub fn assert_fields(got: &Value, expected: &Value, fields: &str, case: impl Debug) {
    for field in fields.split(' ') {
        assert_eq!(Some(&got[field]), expected.get(field), "{field} of {case:?}");
    }
}

pub fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1;
    bytes
}

pub fn other_root() -> Vec<u8> {
    Party::root().der
}

pub fn system_time(written: &Value) -> SystemTime {
    OffsetDateTime::parse(written.as_str().unwrap(), &Rfc3339).unwrap().into()
}

/// A written time, moved by some seconds.
pub fn time(written: &Value, seconds: i64) -> Value {
    (OffsetDateTime::from(system_time(written)) + Duration::seconds(seconds)).format(&Rfc3339).unwrap().into()
}
