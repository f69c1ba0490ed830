//! Generates the gRPC code from `proto/`, with no need for `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

/// Their generated `Debug` would print keys.
const SECRET_MESSAGES: [&str; 5] = [
    ".cairn.v1.DiskKey",
    ".cairn.v1.ClusterSecrets",
    ".cairn.v1.KubernetesPki",
    ".cairn.v1.Authority",
    ".cairn.v1.InitResult",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(
        ["cairn/v1/node.proto", "cairn/v1/public.proto", "cairn/v1/registry.proto", "cairn/v1/storage.proto"],
        ["proto"],
    )?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .skip_debug(SECRET_MESSAGES)
        .compile_fds(descriptors)?;
    Ok(())
}
