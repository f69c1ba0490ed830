//! The agent as a unit of systemd, in someone else's image. The units are in `mkosi/include`.

pub mod notify;
pub mod resolved;
pub mod units;
