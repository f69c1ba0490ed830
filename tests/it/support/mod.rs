//! Helpers and doubles that several tests share.

#![allow(dead_code)]

pub mod netns;
#[cfg(feature = "agent")]
pub mod tpm;
