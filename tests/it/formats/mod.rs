//! Stored formats. The samples in `tests/samples` are never changed: every later release must open them.

pub mod as_saved;
mod backup;
pub mod workspace;
