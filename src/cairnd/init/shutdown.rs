//! Ends every process and closes the state disk. Each step goes on whether or not the one before it worked.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cairn_host::state_disk::{self, MOUNT_POINT};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, sync};

use super::say;
use super::supervisor::{TICK, reap};

/// Time for etcd to finish a write. With the next, it fits in the half minute that clouds allow.
const TERM_DEADLINE: Duration = Duration::from_secs(15);
/// Only a process that is stuck in the kernel outlasts this.
const KILL_DEADLINE: Duration = Duration::from_secs(5);
const EVERY_PROCESS: Pid = Pid::from_raw(-1);

pub fn stop_machine(mode: RebootMode) -> ! {
    end_processes(TERM_DEADLINE);
    sync();
    close_state();
    say(match mode {
        RebootMode::RB_POWER_OFF => "powering off",
        RebootMode::RB_AUTOBOOT => "rebooting",
        _ => "halted",
    });
    let _ = nix::sys::termios::tcdrain(std::io::stderr());
    let Err(errno) = reboot(mode);
    say(format_args!("error: cannot stop the machine: {errno}"));
    // The kernel panics when PID 1 exits, and the command line turns that into a reboot.
    std::process::exit(1)
}

fn end_processes(grace: Duration) {
    for (signal, deadline) in [(Signal::SIGTERM, grace), (Signal::SIGKILL, KILL_DEADLINE)] {
        let _ = kill(EVERY_PROCESS, signal);
        let started = Instant::now();
        while reap(|_| ()) && started.elapsed() < deadline {
            sleep(TICK);
        }
    }
}

fn close_state() {
    let table = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let places: Vec<_> = table.lines().filter_map(|line| line.split(' ').nth(1)).collect();
    if !places.contains(&MOUNT_POINT) {
        return;
    }
    // Containers' roots, under /run, are overlays that keep the state disk busy. So do the volumes' loop devices.
    for place in places.iter().rev().filter(|place| place.starts_with("/var/") || place.starts_with("/run/")) {
        let _ = umount(*place);
    }
    let none = None::<&str>;
    let read_only = mount(none, MOUNT_POINT, none, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, none);
    if let Err(errno) = umount(MOUNT_POINT).or(read_only) {
        say(format_args!("cannot close the state disk ({errno}); its journal is replayed at the next boot"));
    }
    // Wipes the key from the kernel. It fails only while the disk is in use, and what was written is durable by now.
    let _ = state_disk::close();
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};
    use std::process::{ChildStdout, Command, Stdio};

    use super::super::tests::as_pid_1;
    use super::*;

    /// Returns once the script has printed an empty line.
    #[allow(clippy::zombie_processes, reason = "the code under test collects it")]
    fn start(script: &str) -> ChildStdout {
        let mut child = Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = child.stdout.take().unwrap();
        output.read_exact(&mut [0]).unwrap();
        output
    }

    #[test]
    fn a_process_may_finish_its_work_and_is_killed_if_it_does_not_end() {
        as_pid_1(|| {
            let careful = start("trap 'sleep 0.1; echo saved; exit' TERM; echo; while :; do sleep 0.1; done");
            end_processes(Duration::from_secs(60));
            assert_eq!(io::read_to_string(careful).unwrap(), "saved\n");

            start("trap '' TERM; echo; exec sleep 600");
            end_processes(Duration::from_millis(1));
            assert!(!reap(|_| ()), "a process is left");
        });
    }
}
