//! Helpers and doubles that several tests share.

#![allow(dead_code)]

pub mod boot_disk;
pub mod ccel;
pub mod cluster;
pub mod cri;
pub mod damage;
pub mod dhcp;
pub mod guest;
pub mod metadata;
pub mod netns;
pub mod ntp;
pub mod servers;
pub mod strangers;
pub mod tpm;
pub mod vendor;

use cairn_attest::Refusal;

#[track_caller]
pub fn assert_refusal<T>(outcome: Result<T, Refusal>, cause: &str) {
    let refusal = outcome.map(drop).expect_err(cause);
    assert!(refusal.cause.contains(cause), "not {cause:?}: {refusal}");
}

/// The folder with Kubernetes' programs and CoreDNS.
pub fn kubernetes_programs() -> std::path::PathBuf {
    let fetcher = cairn_image::pins::Fetcher { locked: false, progress: &|line| eprintln!("{line}") };
    cairn_image::kubernetes::fetch(fetcher).unwrap()
}
