//! The hardware verifiers against what no capture has, signed under a test root: revocation, and lies.

mod chain;
mod cloud;
mod snp;
mod tdx;
