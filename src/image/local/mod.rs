//! Clusters under QEMU on this machine.
//!
//! A [`Cluster`] is a folder in a workspace. While it runs, one [`supervisor`] process owns its network and machines.
//! Nodes become members only through the commands that a production user runs.

mod cluster;
mod commands;
mod console;
pub mod control;
mod form;
mod machine;
mod node;
mod power;
pub mod supervisor;
mod up;

pub use cluster::{Cluster, Plan};
pub use commands::{Cairn, CommandFailed};
pub use machine::Accelerator;
pub use node::Node;
pub use power::{down, load, shutdown, start, stop, unload};
pub use up::{Options, prepare, up};

/// Is told when a step begins.
pub type Progress<'a> = &'a dyn Fn(&str);
