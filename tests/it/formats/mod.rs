//! Stored formats. The samples in `tests/samples` are never changed: every later release must open them.

pub mod as_saved;
mod audit_log;
mod backup;
mod saved_evidence;
pub mod workspace;
