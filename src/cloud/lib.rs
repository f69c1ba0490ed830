//! What differs between the places where a node can run.

mod aws;
mod azure;
mod dmi;
mod gcp;
pub mod http;
pub mod image_registry;
mod metadata;
mod sources;
pub mod user_data;
pub mod vendors;
mod wire;

pub use dmi::recognise;
pub use metadata::{AmdCertificates, Metadata, Services};
pub use sources::configuration;

/// The QEMU fw_cfg item that holds a node's configuration.
pub const FW_CFG_NAME: &str = "opt/io.cairn/config";
/// Starts the SMBIOS type 11 string whose rest is a node's configuration in base64.
pub const SMBIOS_PREFIX: &str = "io.cairn.config=";
