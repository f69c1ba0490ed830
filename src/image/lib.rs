//! Building, comparing and measuring node images, and running them under QEMU.

pub mod agent;
mod base;
pub mod build;
pub mod cache;
mod checks;
pub mod diff;
pub mod elf;
mod extras;
pub mod go;
pub mod include;
pub mod local;
pub mod measure;
pub mod oci;
pub mod oci_names;
mod overlay;
mod own_kubernetes;
pub mod pins;
pub mod platform;
pub mod programs;
pub mod readiness;
pub mod recipe;
mod sbom;
pub mod tools;
mod tree;
