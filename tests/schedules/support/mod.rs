//! The doubles of `tests/it` for a TDX guest's firmware, kernel and vendor.

#![allow(dead_code)]

#[path = "../../it/support/ccel.rs"]
pub mod ccel;
#[path = "../../it/support/guest/kernel.rs"]
pub mod kernel;
#[path = "../../it/support/guest/makers.rs"]
mod makers;
#[path = "../../it/support/vendor/mod.rs"]
pub mod vendor;

pub use makers::MAKERS;

/// `makers` names this in the certificates of a cloud's TPM, which no guest here has.
mod metadata {
    pub const NODE_PORT: u16 = 0;
}
