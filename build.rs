//! Generates the gRPC code from `proto/`, with no need for `protoc`, and lists the source for `cairn` to carry.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;

#[path = "src/host/source/list.rs"]
mod list;

/// Their generated `Debug` would print keys.
const SECRET_MESSAGES: [&str; 7] = [
    ".cairn.v1.DiskKey",
    ".cairn.v1.ClusterSecrets",
    ".cairn.v1.KubernetesPki",
    ".cairn.v1.Authority",
    ".cairn.v1.InitResult",
    ".cairn.v1.IssuedKubeconfig",
    ".cairn.v1.GetDataKeyResponse",
];

/// All that `scripts/dist` reads.
const SOURCE: [&str; 10] =
    ["Cargo.lock", "Cargo.toml", "build.rs", "image.lock", "initramfs", "mkosi", "proto", "qemu", "scripts", "src"];
/// Set by `scripts/dist`, whose `cairn` comes with a static `cairnd`.
const WITHOUT_SOURCE: &str = "CAIRN_WITHOUT_SOURCE";

fn main() -> Result<(), Box<dyn Error>> {
    list_source()?;
    compile_protos()
}

/// For `src/host/source/mod.rs`.
fn list_source() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={WITHOUT_SOURCE}");
    let mut entries = String::new();
    if env::var_os(WITHOUT_SOURCE).is_none() {
        for path in SOURCE {
            println!("cargo::rerun-if-changed={path}");
        }
        for path in list::list(Path::new("."), &SOURCE)? {
            let name = path.to_str().ok_or("a source file's name is not UTF-8")?;
            let content = format!(r#"include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/", {name:?}))"#);
            entries.push_str(&format!("({name:?}, {content}),\n"));
        }
    }
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("source.rs"), format!("&[\n{entries}]"))?)
}

fn compile_protos() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let protos = [
        "node",
        "public",
        "registry",
        "storage",
        "keys",
        "network_policy",
        "volumes",
        "spec",
        "diagnosis",
        "operators",
        "upgrade",
    ]
    .map(|name| format!("cairn/v1/{name}.proto"));
    let descriptors = protox::compile(protos, ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        // So that the agent can hand over a buffer that wipes itself.
        .bytes(".cairn.v1.GetDataKeyResponse.key")
        .skip_debug(SECRET_MESSAGES)
        .skip_debug([".cairn.v1.SettingsFiles"])
        .compile_fds(descriptors)?;
    // Apart, since port 9000 does not serve them.
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".v2.DecryptResponse.plaintext")
        .skip_debug([".v2.EncryptRequest", ".v2.DecryptResponse"])
        .compile_fds(protox::compile(["kubernetes/kms.proto", "kubernetes/cri.proto"], ["proto"])?)?;
    Ok(())
}
