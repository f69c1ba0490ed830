//! Helpers and doubles that several tests share.

#![allow(dead_code)]

#[cfg(feature = "agent")]
pub mod cluster;
pub mod damage;
#[cfg(feature = "agent")]
pub mod dhcp;
pub mod netns;
#[cfg(feature = "agent")]
pub mod servers;
#[cfg(feature = "agent")]
pub mod tpm;
