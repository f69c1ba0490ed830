//! PID 1: opens the verified root, keeps the agent running, and stops the machine. It holds no policy.

mod liveness;
mod lockdown;
mod modules;
mod mounts;
mod shutdown;
mod supervisor;
pub mod verity;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::reboot::{self, RebootMode};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::termios::{self, InputFlags, LocalFlags, SetArg};
use verity::Root;

/// The kernel's default ceiling. containerd and the API server need far more than the default of 1,024.
const OPEN_FILES: u64 = 1 << 20;
/// How long an error stays on the console before a reboot.
const READING_TIME: Duration = Duration::from_secs(10);

pub fn main() -> ! {
    // Failures are ignored, since a machine need not have a console.
    let _ = reboot::set_cad_enabled(false);
    ignore_keys(&io::stderr());
    let mode = run().unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        // Also where the disk is not found, since a new image may lack its driver.
        if matches!(supervisor::is_on_trial(), Ok(Some(true) | None)) {
            std::thread::sleep(READING_TIME);
            return RebootMode::RB_AUTOBOOT;
        }
        // Halting keeps the cause on the console, and the same disk would only fail again.
        RebootMode::RB_HALT_SYSTEM
    });
    shutdown::stop_machine(mode)
}

fn run() -> Result<RebootMode> {
    mounts::mount_early()?;
    let drivers = modules::load_from_initramfs()?;
    let root = match Root::open(&drivers) {
        Ok(root) => root,
        // A driver that did not load explains a missing disk.
        Err(error) => return drivers.wait().and(Err(error)),
    };
    let outcome = enter(&root).and_then(|()| drivers.wait()).and_then(|()| supervisor::run(&root));
    // A bad block shows up as any kind of failure, so it is named first.
    outcome.or_else(|error| root.check().and(Err(error)))
}

fn enter(root: &Root) -> Result<()> {
    mounts::switch_root(&root.device())?;
    mounts::mount_late()?;
    modules::load_from_root()?;
    lockdown::lock()?;
    mounts::mount_configfs()?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES).context("cannot raise the limit on open files")
}

/// The lines of a list in `initramfs/`, without its comments.
fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Nothing reads the console, but the terminal itself would echo, and stop output on Ctrl-S.
fn ignore_keys(terminal: &impl AsFd) {
    if let Ok(mut settings) = termios::tcgetattr(terminal) {
        settings.local_flags = LocalFlags::empty();
        settings.input_flags = InputFlags::empty();
        let _ = termios::tcsetattr(terminal, SetArg::TCSANOW, &settings);
    }
}

/// One write, so that the agent's lines do not cut into it.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("cairn: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    /// Runs the calling test again as PID 1 of a new namespace, where it can neither reap nor signal another's process.
    pub(super) fn as_pid_1(test: impl FnOnce()) {
        const INSIDE: &str = "CAIRN_TEST_PID_1";
        if env::var_os(INSIDE).is_some() {
            assert_eq!(std::process::id(), 1);
            test();
            return;
        }
        let mut command = Command::new("unshare");
        command.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
        command.args(["--pid", "--fork", "--kill-child"]).arg(env::current_exe().unwrap());
        let ran = command.args(["--exact", thread::current().name().unwrap()]).env(INSIDE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
        assert!(ran.status.success() && said.contains(" 1 passed"), "{said}");
    }

    #[test]
    fn no_key_on_the_console_is_echoed_or_acted_on() {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let (mut host, mut console) = (File::from(terminal.master), File::from(terminal.slave));
        ignore_keys(&console);

        // Ctrl-S, Ctrl-C and Ctrl-Z. Whatever a terminal acts on, it takes out of the input.
        let keys = b"\x13\x03\x1ash\r";
        host.write_all(&[keys.as_slice(), b"so that the read ends\n"].concat()).unwrap();
        let mut read = [0; 6];
        console.read_exact(&mut read).unwrap();
        assert_eq!(&read, keys);

        console.write_all(b"halted").unwrap();
        host.read_exact(&mut read).unwrap();
        assert_eq!(&read, b"halted");
    }
}
