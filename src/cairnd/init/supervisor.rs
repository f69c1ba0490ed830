//! Runs the agent, and reaps every process that has no other parent.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cairn_host::partitions::BootDisk;
use cairn_host::watchdog::Watchdog;
use cairn_os::power::{EXIT_POWER_OFF, EXIT_REBOOT};
use cairn_slots::Slots;
use nix::errno::Errno;
use nix::sys::reboot::RebootMode;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::liveness::Liveness;
use super::say;
use super::verity::Root;

/// PID 1 keeps the initramfs's copy in memory anyway. The root's would be read through dm-verity, and held twice.
const AGENT: &str = "/proc/self/exe";
const WATCHDOG: &str = "/dev/watchdog";
/// The TPM library would otherwise write to the console at each bad challenge from an unauthenticated peer.
const ENVIRONMENT: [(&str, &str); 2] = [("PATH", "/usr/sbin:/usr/bin"), ("TSS2_LOG", "all+none")];
/// As the kubelet's. When memory runs out, the kernel kills any pod first.
const OOM_SCORE: &str = "-999";

/// How often children and the root's state are looked at. dm-verity's state can only be polled.
pub const TICK: Duration = Duration::from_millis(200);
const FIRST_DELAY: Duration = Duration::from_secs(1);
/// Keeps a crash loop from flooding the console. An agent that ran for longer than this was not in one.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// The agent gives up a slot on trial sooner. This is for one that hangs, or never gets that far.
const TRIAL_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Returns when the agent asks to stop the machine, the root turns out to be damaged, or a trial takes too long.
pub fn run(root: &Root) -> Result<RebootMode> {
    // Any return but a reboot disarms it, so that a halted machine keeps its cause on the console.
    let mut watchdog = arm_watchdog();
    let mut liveness = Liveness::of_this_machine();
    let (mut delay, mut trial_ends) = (Duration::ZERO, Some(Instant::now() + TRIAL_LIMIT));
    let mut check = || {
        let is_due = trial_ends.take_if(|end| *end <= Instant::now()).is_some();
        ensure!(!(is_due && matches!(is_on_trial(), Ok(Some(true)))), "the new image was not committed in time");
        root.check()
    };
    loop {
        let started = Instant::now();
        let cause = match start_agent() {
            Err(error) => format!("could not start ({error})"),
            Ok(agent) => match wait_for(agent, &mut check, || liveness.tick(agent, &mut watchdog))? {
                WaitStatus::Exited(_, code) if code == i32::from(EXIT_POWER_OFF) => {
                    return Ok(RebootMode::RB_POWER_OFF);
                }
                WaitStatus::Exited(_, code) if code == i32::from(EXIT_REBOOT) => {
                    watchdog.leave_armed();
                    return Ok(RebootMode::RB_AUTOBOOT);
                }
                WaitStatus::Exited(_, code) => format!("exited with status {code}"),
                WaitStatus::Signaled(_, signal, _) => format!("was killed by {signal}"),
                other => format!("ended as {other:?}"),
            },
        };
        check()?;
        delay = next_delay(delay, started.elapsed());
        say(format_args!("the agent {cause}; starting it again in {delay:?}"));
        let ended = Instant::now();
        while ended.elapsed() < delay {
            reap(|_| ());
            watchdog.feed();
            sleep(TICK);
        }
    }
}

/// Collects the children that have ended, and says whether any are left.
pub fn reap(mut ended: impl FnMut(WaitStatus)) -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => return true,
            Ok(status) => ended(status),
            // nix reports a child that a real-time signal killed as an error, after collecting it.
            Err(errno) => return errno != Errno::ECHILD,
        }
    }
}

/// A slot that was booted once must not hold the machine: the next boot is of the other. `None` without a boot disk.
pub fn is_on_trial() -> Result<Option<bool>> {
    let Some(disk) = BootDisk::find()? else { return Ok(None) };
    let file = std::fs::File::open(disk.path)?;
    Slots::open(&file, disk.root_hash)?.is_on_trial().map(Some)
}

fn arm_watchdog() -> Watchdog {
    let watchdog = Watchdog::arm(Path::new(WATCHDOG)).unwrap_or_else(|error| {
        say(format_args!("warning: {error:#}"));
        Watchdog::default()
    });
    if watchdog.is_armed() {
        say("the watchdog is armed");
    }
    watchdog
}

fn start_agent() -> std::io::Result<Pid> {
    let mut command = Command::new(AGENT);
    // The kernel hands PID 1 the unknown words of its command line as variables. They go no further.
    let child =
        command.arg0("/usr/bin/cairnd").arg("run").env_clear().envs(ENVIRONMENT).stdin(Stdio::null()).spawn()?;
    if let Err(error) = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), OOM_SCORE) {
        say(format_args!("the agent may be killed when memory runs out: {error}"));
    }
    Ok(Pid::from_raw(child.id().cast_signed()))
}

fn wait_for(agent: Pid, mut check: impl FnMut() -> Result<()>, mut tick: impl FnMut()) -> Result<WaitStatus> {
    loop {
        tick();
        let mut ending = None;
        reap(|status| ending = ending.or((status.pid() == Some(agent)).then_some(status)));
        if let Some(status) = ending {
            return Ok(status);
        }
        // For an ending that nix could not express.
        if nix::sys::signal::kill(agent, None).is_err() {
            return Ok(WaitStatus::Exited(agent, -1));
        }
        check()?;
        sleep(TICK);
    }
}

fn next_delay(last: Duration, ran_for: Duration) -> Duration {
    if ran_for > LONGEST_DELAY { FIRST_DELAY } else { (last * 2).clamp(FIRST_DELAY, LONGEST_DELAY) }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{Id, waitid};

    use super::super::tests::as_pid_1;
    use super::*;

    #[allow(clippy::zombie_processes, reason = "the code under test collects it")]
    fn child_that_has_ended(status: i32) -> Pid {
        let child = Command::new("sh").args(["-c", &format!("exit {status}")]).spawn().unwrap();
        let id = Pid::from_raw(child.id().cast_signed());
        waitid(Id::Pid(id), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        id
    }

    #[test]
    fn the_agents_status_is_not_lost_among_those_of_other_children() {
        as_pid_1(|| {
            let [_, agent, _] = [1, 7, 2].map(child_that_has_ended);
            let status = wait_for(agent, || Ok(()), || ()).unwrap();
            assert_eq!(status, WaitStatus::Exited(agent, 7));
            assert!(!reap(|other| panic!("{other:?} was not collected")));
        });
    }

    #[test]
    fn restarts_slow_down_until_the_agent_stays_up() {
        let mut delay = Duration::ZERO;
        let delays = [0, 0, 0, 0, 0, 0, 0, 31].map(|seconds| {
            delay = next_delay(delay, Duration::from_secs(seconds));
            delay.as_secs()
        });
        assert_eq!(delays, [1, 2, 4, 8, 16, 30, 30, 1]);
    }
}
