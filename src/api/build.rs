//! Generates the gRPC code from `proto/`, with no need for `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const PROTO: &str = "../../proto";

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

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO}");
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
    let descriptors = protox::compile(protos, [PROTO])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        // So that the agent can hand over a buffer that wipes itself.
        .bytes(".cairn.v1.GetDataKeyResponse.key")
        .skip_debug(SECRET_MESSAGES)
        .skip_debug([".cairn.v1.SettingsFiles"])
        .compile_fds(descriptors)?;
    Ok(())
}
