//! What differs between the places where a node can run.

#[cfg(feature = "agent")]
mod aws;
#[cfg(feature = "agent")]
mod azure;
#[cfg(feature = "agent")]
mod dmi;
#[cfg(feature = "agent")]
mod gcp;
pub mod http;
pub mod image_registry;
#[cfg(feature = "agent")]
mod metadata;
#[cfg(feature = "agent")]
mod sources;
pub mod user_data;
pub mod vendors;
#[cfg(feature = "agent")]
mod wire;

#[cfg(feature = "agent")]
pub use dmi::recognise;
#[cfg(feature = "agent")]
pub use metadata::{AmdCertificates, Metadata, Services};
#[cfg(feature = "agent")]
pub use sources::{Source, configuration};

/// The QEMU fw_cfg item that holds a node's configuration.
pub const FW_CFG_NAME: &str = "opt/io.cairn/config";
/// Starts the SMBIOS type 11 string whose rest is a node's configuration in base64.
pub const SMBIOS_PREFIX: &str = "io.cairn.config=";
