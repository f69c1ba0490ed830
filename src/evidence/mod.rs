//! Verifiers and policy. No I/O, and the caller supplies the clock.
