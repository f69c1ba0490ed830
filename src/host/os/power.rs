//! How the kernel asks the agent to stop the machine, and how the agent asks PID 1.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::files;

/// The agent's exit status at which PID 1 stops every process, closes the state disk and powers off.
pub const EXIT_POWER_OFF: u8 = 80;
/// As [`EXIT_POWER_OFF`], but the machine starts again.
pub const EXIT_REBOOT: u8 = 81;

/// The programs that the kernel runs when a hypervisor such as Hyper-V asks it to stop. If `poweroff` is missing, it
/// cuts the power. Both are links to `cairnd`.
pub const POWER_OFF: &str = "poweroff";
pub const REBOOT: &str = "reboot";

/// A file, and not a signal, so that a request also reaches an agent that is about to start.
const REQUEST: &str = "run/cairnd.stop";
const POLL: Duration = Duration::from_secs(1);

/// What [`POWER_OFF`] and [`REBOOT`] do. `None` if `program` is neither.
pub fn request(root: &Path, program: &Path) -> Option<Result<()>> {
    let name = [POWER_OFF, REBOOT].into_iter().find(|name| program.ends_with(name))?;
    Some(files::write(&root.join(REQUEST), name, files::SECRET))
}

/// Resolves to the name of the program that was run.
pub async fn requested(root: &Path) -> String {
    loop {
        if let Ok(name) = fs::read_to_string(root.join(REQUEST)) {
            return name;
        }
        tokio::time::sleep(POLL).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_kernels_two_programs_reach_the_agent_and_no_other_name_does() {
        let root = tempfile::tempdir().unwrap();
        assert!(request(root.path(), Path::new("/usr/bin/cairnd")).is_none());
        assert_eq!(requested(root.path()).now_or_never(), None);
        // As in the kernel's `reboot.c`.
        for (program, name) in [("/sbin/reboot", REBOOT), ("/sbin/poweroff", POWER_OFF)] {
            request(root.path(), Path::new(program)).unwrap().unwrap();
            assert_eq!(requested(root.path()).await, name);
        }
    }
}
