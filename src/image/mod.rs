//! Building and measuring node images.

pub mod measure;
