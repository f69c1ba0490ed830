//! The real lifecycle, admission and gate of `cairn_trust`, with no root, TPM, etcd or network.
//!
//! `schedule` drives a simulated `world` through seeded faults on paused time, and `world::ledger` judges what
//! happens there. `gate`, `lifecycle` and `renewal` are plain tests.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod gate;
mod lifecycle;
mod renewal;
mod schedule;
mod steps;
mod support;
mod world;
