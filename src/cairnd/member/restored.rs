//! A worker that finds its cluster restored. Its pods hold watches and caches of another history, so it reboots.

use anyhow::Result;

use super::Member;
use super::session::REPORTED;
use crate::ticket::Ticket;
use crate::{Agent, Exit, Next, disk, status};

const REBOOT_DUE: &str = "restore-seen";

/// Takes a ticket of a higher generation by way of `adopt`. A boot that never met the old cluster goes on.
pub async fn follow(
    agent: &Agent,
    member: &Member,
    fresh: &Ticket,
    adopt: impl Future<Output = Result<()>>,
) -> Result<()> {
    if !agent.saved.folder.is_done(REPORTED)? {
        return adopt.await;
    }
    // First, since an agent that follows this one would see no change of generation.
    agent.saved.folder.mark_done(REBOOT_DUE)?;
    adopt.await?;
    let save = async {
        member.stored.save_control_planes(&fresh.peers)?;
        disk::write_header(agent, fresh, fresh.peers.iter().filter_map(|peer| peer.agent()).collect()).await
    };
    // Without these, the next boot waits until the leader calls it.
    let saved = save.await;
    resume_reboot(agent).and(saved)
}

pub fn resume_reboot(agent: &Agent) -> Result<()> {
    if agent.saved.folder.is_done(REBOOT_DUE)? {
        status::console("the cluster was restored, so this node reboots");
        agent.end(Next::Exit(Exit::Reboot));
    }
    Ok(())
}
