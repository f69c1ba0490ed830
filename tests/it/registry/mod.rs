//! The registry against real etcd, and its Kubernetes side against a real API server. No agent runs.

mod admission;
mod backup;
mod cloud;
mod holds;
mod instances;
mod kubernetes;
pub mod lab;
mod leader;
mod watch;
