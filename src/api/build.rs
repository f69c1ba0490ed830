//! Generates the gRPC code from `proto/`, with no need for `protoc`.

use std::error::Error;
use std::path::Path;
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
    let mut protos = Vec::new();
    for file in fs::read_dir(format!("{PROTO}/cairn/v1"))? {
        protos.push(Path::new("cairn/v1").join(file?.file_name()));
    }
    protos.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    // The same sources must give the same build.
    protos.sort();
    let descriptors = protox::compile(protos, [PROTO])?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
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
