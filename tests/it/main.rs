//! Every test that needs more than the library: one binary, so that it is linked once.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(feature = "agent")]
mod attestation;
mod captures;
mod cli;
mod cloud_settings;
#[cfg(feature = "agent")]
mod cluster;
mod doctor;
mod formats;
#[cfg(feature = "agent")]
mod fuzz;
mod hardware;
mod image_build;
mod image_formats;
#[cfg(feature = "agent")]
mod journal;
mod limits;
mod manual;
mod measure;
mod net;
mod output;
mod packages;
#[cfg(feature = "agent")]
mod platform;
#[cfg(feature = "agent")]
mod registry;
#[cfg(feature = "agent")]
mod room;
mod rtmrs;
mod settings;
mod slots;
#[cfg(feature = "agent")]
mod stopping;
mod support;
mod vm;
#[cfg(feature = "agent")]
mod watchdog;
