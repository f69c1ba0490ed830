//! How the agent asks PID 1 to stop the machine: by its exit status.

/// PID 1 stops every process, closes the state disk and powers off.
pub const EXIT_POWER_OFF: u8 = 80;
/// As [`EXIT_POWER_OFF`], but the machine starts again.
pub const EXIT_REBOOT: u8 = 81;
