//! Building and measuring node images.

pub mod measure;

pub mod kubernetes;
pub mod oci;
