//! Generates the gRPC code for the KMS and container runtime interfaces of Kubernetes.

const PROTO: &str = "../../proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO}/kubernetes");
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".v2.DecryptResponse.plaintext")
        .skip_debug([".v2.EncryptRequest", ".v2.DecryptResponse"])
        .compile_fds(protox::compile(["kubernetes/kms.proto", "kubernetes/cri.proto"], [PROTO])?)?;
    Ok(())
}
