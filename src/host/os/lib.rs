//! What both programs need of Linux: files, child processes and DNS. It links no TPM library, so `cairn` can use it.

pub mod backoff;
pub mod files;
pub mod namespace;
pub mod net_settings;
pub mod power;
pub mod program;
pub mod race;
pub mod resolver;
pub mod tasks;
