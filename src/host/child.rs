//! Child processes that do not outlive the agent.

#![allow(unsafe_code)]

use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, io};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};

/// In the root group, each thread of the kubelet would weigh as much as all pods together.
const CGROUP: &str = "/sys/fs/cgroup/runtime";

/// Starts a child whose standard output and error share the returned pipe.
///
/// The kernel kills it when the calling thread ends, so call this on a runtime's worker, not on its blocking pool.
/// With a `timer_slack`, its timers and its descendants' may be that late.
pub fn spawn(mut command: Command, stdin: Stdio, timer_slack: Option<Duration>) -> io::Result<(Child, Receiver)> {
    let (reader, writer) = io::pipe()?;
    command.stdin(stdin).stdout(writer.try_clone()?).stderr(writer).kill_on_drop(true);
    let slack = timer_slack.and_then(|slack| slack.as_nanos().try_into().ok());
    // SAFETY: between fork and exec the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(move || {
            slack.map(prctl::set_timerslack).transpose()?;
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        });
    }
    Ok((command.spawn()?, Receiver::from_owned_fd(reader.into())?))
}

/// Moves a process with all of its threads to the children's control group, and makes that if need be.
pub fn move_to_cgroup(process: u32, cpu_weight: u16) -> io::Result<()> {
    let folder = Path::new(CGROUP);
    fs::create_dir_all(folder)?;
    fs::write(folder.join("cpu.weight"), cpu_weight.to_string())?;
    fs::write(folder.join("cgroup.procs"), process.to_string())
}

/// Asks a child to end, and kills it after `grace`.
pub async fn terminate(child: &mut Child, grace: Duration) -> io::Result<ExitStatus> {
    // It has an ID only until it is reaped, so the signal cannot reach another process.
    if let Some(id) = child.id().and_then(|id| i32::try_from(id).ok()) {
        kill(Pid::from_raw(id), Signal::SIGTERM)?;
    }
    if tokio::time::timeout(grace, child.wait()).await.is_err() {
        child.start_kill()?;
    }
    child.wait().await
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_child_that_ignores_the_request_is_killed() {
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' TERM; echo >&2; exec sleep 600"]);
        let (mut child, mut output) = spawn(command, Stdio::null(), None).unwrap();
        output.read_u8().await.unwrap();
        let status = terminate(&mut child, Duration::from_millis(50)).await.unwrap();
        assert_eq!(status.signal(), Some(Signal::SIGKILL as i32));
    }
}
