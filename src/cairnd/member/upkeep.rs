//! Keeps on the disk what the next boot needs to find its way back.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use cairn_model::Endpoint;
use tokio::time::{Instant, sleep};

use super::Member;
use crate::ticket::Ticket;
use crate::{Agent, blocking, clock, disk};

const CLOCK_INTERVAL: Duration = Duration::from_secs(600);

/// `written` are the hints that the header has.
pub async fn follow_cluster(agent: &Agent, member: &Member, ticket: &Ticket, written: Vec<Endpoint>) -> Infallible {
    let (mut control_planes, mut deed) = (member.control_planes.subscribe(), agent.deed.subscribe());
    let mut written = (written, ticket.deed.generation());
    loop {
        let records = control_planes.borrow_and_update().clone();
        let current =
            (member.other_control_planes(), deed.borrow_and_update().as_ref().map_or(0, |deed| deed.generation()));
        let save = async {
            let stored = member.stored.clone();
            blocking(move || stored.save_control_planes(&records)).await?;
            if current != written {
                disk::write_header(agent, ticket, current.0.clone()).await?;
                written = current;
            }
            Ok(())
        };
        let saved = warn_of(save.await);
        tokio::select! {
            _ = control_planes.changed() => {}
            _ = deed.changed() => {}
            () = sleep(agent.environment.timing.silence), if !saved => {}
        }
    }
}

/// The saved time gains no more than the node runs, so a clock that is far ahead is not held against later boots.
pub async fn save_clock(agent: &Agent, member: &Member) -> Infallible {
    let mut last = Instant::now();
    loop {
        let (stored, passed) = (member.stored.clone(), std::mem::replace(&mut last, Instant::now()).elapsed());
        let (first, now) = (clock::first_to_save(agent), clock::passed(agent));
        let advance = move || {
            let saved = stored.clock()?.map_or(first, Ok)?;
            stored.save_clock(now.clamp(saved, saved.saturating_add_unsigned(passed.as_secs())))
        };
        warn_of(blocking(advance).await);
        sleep(CLOCK_INTERVAL).await;
    }
}

fn warn_of(outcome: Result<()>) -> bool {
    outcome.inspect_err(|error| tracing::warn!("cannot update the state disk: {error:#}")).is_ok()
}
