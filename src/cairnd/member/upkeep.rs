//! Keeps on the disk what the next boot needs: where the control planes are, and who the operators are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cairn_model::Endpoint;
use cairn_os::tasks::blocking;
use cairn_trust::{Member, Operators};

use crate::controller::{Next, Reconcile, Runner};

/// The clock may be stepped.
const MAX_SLEEP_SECONDS: u64 = 60;

struct WayBack {
    member: Arc<Member>,
    /// As the disk's header has them, with `generation`.
    hints: Vec<Endpoint>,
    generation: u32,
}

pub fn start(runner: &Runner, member: Arc<Member>) {
    let Member { peers, operators, .. } = &*member;
    let silence = peers.timing.silence;
    // Apart from the save, which the host can hold up.
    runner.controller("operators").input(operators.subscribe()).start_with(operators.clone(), disconnect_ended);
    let saved = runner.controller("saved-operators").input(operators.subscribe()).retry(silence, silence);
    saved.start_with(operators.clone(), |operators| async {
        blocking(move || operators.save()).await.map(|()| Next::OnChange)
    });
    let way_back = runner.controller("saved-control-planes").retry(silence, silence);
    let way_back = way_back.input(peers.control_planes.subscribe()).input(peers.renewals());
    let generation = peers.credentials().generation();
    way_back.start(WayBack { hints: peers.other_control_planes(), generation, member });
}

async fn disconnect_ended(operators: Arc<Operators>) -> Result<Next> {
    let next_expiry = operators.disconnect_ended().unwrap_or(u64::MAX);
    Ok(Next::After(Duration::from_secs(next_expiry.min(MAX_SLEEP_SECONDS))))
}

impl Reconcile for WayBack {
    async fn reconcile(&mut self) -> Result<Next> {
        let records = self.member.peers.control_planes.borrow().clone();
        let hints = self.member.peers.other_control_planes();
        let generation = self.member.peers.credentials().generation();
        let stored = self.member.stored.clone();
        blocking(move || stored.save_control_planes(&records)).await?;
        if hints != self.hints || generation != self.generation {
            self.member.write_header(hints.clone()).await?;
            self.hints = hints;
            self.generation = generation;
        }
        Ok(Next::OnChange)
    }
}
