//! Feeds the watchdog only while the agent's pulse beats, and kills an agent that hangs.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use cairn_host::watchdog::Watchdog;
use cairn_host::{cpu, pulse};
use cairn_kube::emulation;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::say;
use super::supervisor::TICK;

/// An agent without a pulse for this long hangs. As `WatchdogSec=` in its unit for systemd.
const LIMIT: Duration = Duration::from_secs(120);
/// A second hang within this time shows that a new agent is no cure.
const RELAPSE: Duration = Duration::from_secs(3600);

pub struct Liveness {
    pulse: PathBuf,
    /// In ticks and not by the clock, so that time in which the whole machine stood still does not count.
    limit: u128,
    silent_ticks: u128,
    /// The agent and its last beat, at the last tick.
    seen: Option<(Pid, Option<SystemTime>)>,
    last_hang: Option<Instant>,
}

impl Liveness {
    pub fn of_this_machine() -> Self {
        Self::new(pulse::FILE.into(), if cpu::is_emulated() { LIMIT * emulation::PATIENCE } else { LIMIT })
    }

    pub fn new(pulse: PathBuf, limit: Duration) -> Self {
        Self { pulse, limit: limit.as_millis() / TICK.as_millis(), silent_ticks: 0, seen: None, last_hang: None }
    }

    /// For each tick in which the agent runs. One that cannot be killed leaves the watchdog unfed.
    pub fn tick(&mut self, agent: Pid, watchdog: &mut Watchdog) {
        let seen = Some((agent, pulse::last_beat(&self.pulse)));
        self.silent_ticks = if seen == self.seen { self.silent_ticks + 1 } else { 0 };
        self.seen = seen;
        if self.silent_ticks < self.limit {
            watchdog.feed();
        } else if self.silent_ticks == self.limit {
            self.end_hang(agent, watchdog);
        }
    }

    /// A new agent comes first, since a reset stops the pods and locks the disk.
    fn end_hang(&mut self, agent: Pid, watchdog: &Watchdog) {
        let is_relapse = self.last_hang.replace(Instant::now()).is_some_and(|last| last.elapsed() < RELAPSE);
        if is_relapse && watchdog.is_armed() {
            say("the agent hangs again, so the watchdog is no longer fed");
            return;
        }
        say("the agent hangs, and is killed");
        if let Err(error) = kill(agent, Signal::SIGKILL) {
            say(format_args!("cannot kill the agent: {error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Child, Command, Stdio};

    use tempfile::TempDir;

    use super::*;

    const TICKS: u32 = 10;

    /// A file stands in for the watchdog's device, and a process that waits for its input for the agent.
    struct Machine {
        folder: TempDir,
        liveness: Liveness,
        agent: Child,
    }

    fn idle_process() -> Child {
        Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
    }

    impl Machine {
        fn new() -> Self {
            let folder = TempDir::new().unwrap();
            Self { liveness: Liveness::new(folder.path().join("pulse"), TICK * TICKS), folder, agent: idle_process() }
        }

        fn id(&self) -> Pid {
            Pid::from_raw(self.agent.id().cast_signed())
        }

        fn beat(&self) {
            pulse::beat(&self.liveness.pulse).unwrap();
        }

        /// Returns in how many of the ticks the watchdog was fed.
        fn run(&mut self, ticks: u32) -> u32 {
            let device = self.folder.path().join("watchdog");
            let tick = |_| {
                fs::write(&device, "").unwrap();
                self.liveness.tick(self.id(), &mut Watchdog::arm(&device).unwrap());
                u32::from(fs::read(&device).unwrap().contains(&0))
            };
            (0..ticks).map(tick).sum()
        }

        /// Returns whether the agent had been killed. Otherwise it ends with its input.
        fn replace_agent(&mut self) -> bool {
            std::mem::replace(&mut self.agent, idle_process()).wait().unwrap().signal().is_some()
        }
    }

    #[test]
    fn a_slow_agent_keeps_the_watchdog_fed() {
        let mut machine = Machine::new();
        for _ in 0..3 {
            machine.beat();
            assert_eq!(machine.run(TICKS), TICKS);
        }
        assert!(!machine.replace_agent());
    }

    #[test]
    fn a_hung_agent_is_killed_and_the_next_that_hangs_is_left_to_the_watchdog() {
        let mut machine = Machine::new();
        machine.beat();
        assert_eq!(machine.run(TICKS * 3), TICKS);
        assert!(machine.replace_agent());

        assert_eq!(machine.run(TICKS * 3), TICKS);
        machine.beat();
        assert_eq!(machine.run(1), 1, "an agent that comes round saves the machine");
        assert!(!machine.replace_agent());
    }

    #[test]
    fn without_a_watchdog_every_hung_agent_is_killed() {
        let mut machine = Machine::new();
        for _ in 0..2 {
            (0..=TICKS).for_each(|_| machine.liveness.tick(machine.id(), &mut Watchdog::default()));
            assert!(machine.replace_agent());
        }
    }
}
