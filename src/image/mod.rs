//! Building, comparing and measuring node images.

pub mod agent;
mod base;
pub mod build;
mod checks;
pub mod diff;
pub mod elf;
mod extras;
pub mod include;
pub mod kubernetes;
pub mod measure;
pub mod oci;
pub mod oci_names;
mod overlay;
pub mod platform;
mod recipe;
mod sbom;
pub mod slots;
mod table;
mod tree;

pub use checks::static_program;
