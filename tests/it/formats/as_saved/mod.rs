//! Files and values as people save and paste them, through the real `cairn`.

mod certificates;
mod evidence;
mod mistakes;
mod texts;

use std::fs;
use std::io::Write;
use std::process::Output;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::write::GzEncoder;
use serde_json::Value;
use tempfile::TempDir;

use crate::cli::{cairn, json};

/// Stands for a digest in the samples, each of which has a key in every kind of table.
const DIGEST: &str = "DIGEST";
const CLUSTER: &str = r#"# Ours, für alle
name = "demo"
endpoint = "192.0.2.1"
unlock = "tpm"
[ranges]
services = "10.97.0.0/16"
[kubernetes]
version = "v1.34.3"
components = { "kubelet" = "DIGEST" }
[cloud]
provider = "aws"
region = "eu-west-1"
[[cloud.node_groups]]
name = "workers"
min = 0
max = 2
[traffic]
host_ports = [443, "53/udp"]
[settings]
dns = ["192.0.2.53"]
[settings.registries."docker.io"]
mirrors = ["https://mirror.test"]
[settings.sysctls]
"vm.max_map_count" = "262144"
[settings.kubelet_args]
max-pods = "200"
[[settings.node_groups]]
nodes = ["gpu-*"]
labels = { "pool" = "gpu" }
taints = ["gpu=true:NoSchedule"]
"#;
const POLICY: &str = r#"version = 1
admission = "automatic"
[[images]]
name = "one"
[images.measurements]
uki = "DIGEST"
kernel = "DIGEST"
pcr9 = "DIGEST"
pcr11 = "DIGEST"
cmdline = 'ro quiet'
[endorsement]
keys = ["DIGEST"]
[firmware.values]
pcr7 = ["DIGEST"]
[hardware]
platforms = ["gcp"]
[hardware.snp.minimum_tcb.milan]
microcode = 200
"#;
const HARDWARE: &str = r#"[snp]
machines = ["DIGEST"]
allow_debug = true
"#;
const NODE: &str = r#"owner_key = "DIGEST"
name = "web"
ntp = ["time.test"]
[join]
cluster_id = "DIGEST"
endpoints = ["192.0.2.1"]
[network]
address = "192.0.2.2/24"
gateway = "192.0.2.254"
"#;
const SAMPLES: [&str; 4] = [CLUSTER, POLICY, HARDWARE, NODE];

struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn workspace() -> Self {
        let desk = Self::new();
        json(desk.run("new demo --workspace ."));
        desk
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn run(&self, line: &str) -> Output {
        cairn(self.0.path(), line)
    }

    fn check(&self, content: impl AsRef<[u8]>) -> Output {
        self.write("saved.toml", content);
        self.run("config check saved.toml")
    }

    #[track_caller]
    fn understood(&self, content: impl AsRef<[u8]>) -> Value {
        json(self.check(content))
    }
}

fn filled(sample: &str) -> String {
    sample.replace(DIGEST, &"ab".repeat(32))
}

/// The same text as editors and shells save it.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let windows = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    let old_mac = text.replace('\n', "\r");
    vec![old_mac.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), windows.into(), marked.into()]
}

fn base64_lines(bytes: &[u8]) -> String {
    bytes.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The same bytes as user data.
pub fn wrappings(bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut all = vec![bytes.to_vec(), gzip(bytes), BASE64_STANDARD.encode(bytes).into_bytes()];
    all.extend(encodings(&base64_lines(&gzip(bytes))));
    all
}
