//! The structures of TPM 2.0 that a verifier reads and writes, as part 2 of its specification lays them out.

mod endorsement;
mod key;
mod quote;

pub(super) use endorsement::EK_CERTIFICATE;
pub use endorsement::EndorsementKey;
pub use key::{AttestationKey, Key};
pub use quote::{AnyQuote, Quote};

/// Values of TPM_ALG_ID.
mod algorithm {
    pub const RSA: u16 = 0x01;
    pub const SHA256: u16 = 0x0b;
    pub const NULL: u16 = 0x10;
    pub const RSASSA: u16 = 0x14;
    pub const RSAES: u16 = 0x15;
    pub const ECDSA: u16 = 0x18;
    pub const ECC: u16 = 0x23;
}
