//! Helpers and doubles that several tests share.

#![allow(dead_code)]

pub mod boot_disk;
pub mod ccel;
#[cfg(feature = "agent")]
pub mod cluster;
#[cfg(feature = "agent")]
pub mod cri;
pub mod damage;
#[cfg(feature = "agent")]
pub mod dhcp;
#[cfg(feature = "agent")]
pub mod guest;
#[cfg(feature = "agent")]
pub mod metadata;
pub mod netns;
#[cfg(feature = "agent")]
pub mod ntp;
#[cfg(feature = "agent")]
pub mod servers;
#[cfg(feature = "agent")]
pub mod strangers;
#[cfg(feature = "agent")]
pub mod tpm;
pub mod vendor;

use cairn::evidence::Refusal;

#[track_caller]
pub fn assert_refusal<T>(outcome: Result<T, Refusal>, cause: &str) {
    let refusal = outcome.map(drop).expect_err(cause);
    assert!(refusal.0.contains(cause), "not {cause:?}: {refusal}");
}
