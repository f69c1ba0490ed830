//! Generates the gRPC code for the KMS and container runtime interfaces of Kubernetes, and turns the add-ons' YAML
//! into JSON, so that a node needs no parser of YAML.

use std::path::PathBuf;
use std::{env, fs};

const PROTO: &str = "../../proto";
const ADDONS: &str = "addons";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}/kubernetes");
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".v2.DecryptResponse.plaintext")
        .skip_debug([".v2.EncryptRequest", ".v2.DecryptResponse"])
        .compile_fds(protox::compile(["kubernetes/kms.proto", "kubernetes/cri.proto"], [PROTO])?)?;

    println!("cargo::rerun-if-changed={ADDONS}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for entry in fs::read_dir(ADDONS)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if path.extension().is_some_and(|extension| extension == "yaml") {
            let objects = serde_saphyr::from_multiple::<serde_json::Value>(&fs::read_to_string(&path)?);
            let objects = objects.map_err(|error| format!("{}: {error}", path.display()))?;
            fs::write(out.join(name).with_extension("yaml.json"), serde_json::to_vec(&objects)?)?;
        }
    }
    Ok(())
}
