//! A private network namespace for this process, and children that do not outlive it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};

type Job = Box<dyn FnOnce() + Send>;

/// A thread that stayed in the host's network. Sockets and children made on it belong there.
pub struct HostNetwork(mpsc::SyncSender<Job>);

impl HostNetwork {
    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (reply, result) = mpsc::sync_channel(1);
        let sent = self.0.send(Box::new(move || drop(reply.send(job()))));
        sent.ok().and_then(|()| result.recv().ok()).context("the thread in the host's network has ended")
    }
}

/// Moves the calling thread, which must be the only one, into a new network namespace with no link but loopback.
pub fn isolate_network() -> Result<HostNetwork> {
    if !geteuid().is_root() {
        become_root_of_user_namespace()
            .context("cannot make a user namespace; allow unprivileged user namespaces, or run this as root")?;
    }
    let (jobs, queue) = mpsc::sync_channel::<Job>(1);
    thread::Builder::new().name("host-network".into()).spawn(move || queue.into_iter().for_each(|job| job()))?;
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace; a container needs CAP_SYS_ADMIN")?;
    Ok(HostNetwork(jobs))
}

fn become_root_of_user_namespace() -> Result<()> {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    Ok(fs::write("/proc/self/gid_map", format!("0 {group} 1"))?)
}

/// Has the kernel kill the child when the thread that spawns it ends, however that happens.
#[allow(unsafe_code)]
pub fn die_with_parent(command: &mut Command) {
    // SAFETY: between fork and exec the closure makes one system call. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}
