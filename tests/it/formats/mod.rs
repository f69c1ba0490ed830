//! Stored formats. The samples in `tests/samples` are never changed: every later release must open them.

mod backup;
mod workspace;
