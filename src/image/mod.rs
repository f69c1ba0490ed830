//! Building and measuring node images.

mod base;
pub mod build;
mod checks;
pub mod kubernetes;
pub mod measure;
pub mod oci;
mod recipe;
