//! Keeps on the disk what the next boot needs: where the control planes are, and who the operators are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cairn_model::Endpoint;
use cairn_os::tasks::blocking;
use cairn_trust::{Member, Operators, Peers};

use crate::controller::{Next, Reconcile, Runner};

/// The clock may be stepped.
const MAX_SLEEP_SECONDS: u64 = 60;

struct WayBack {
    member: Arc<Member>,
    written: InHeader,
}

#[derive(PartialEq)]
struct InHeader {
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
    way_back.start(WayBack { written: InHeader::of(peers), member });
}

async fn disconnect_ended(operators: Arc<Operators>) -> Result<Next> {
    let next_expiry = operators.disconnect_ended().unwrap_or(u64::MAX);
    Ok(Next::After(Duration::from_secs(next_expiry.min(MAX_SLEEP_SECONDS))))
}

impl Reconcile for WayBack {
    async fn reconcile(&mut self) -> Result<Next> {
        let records = self.member.peers.control_planes.borrow().clone();
        let current = InHeader::of(&self.member.peers);
        let stored = self.member.stored.clone();
        blocking(move || stored.save_control_planes(&records)).await?;
        if current != self.written {
            self.member.write_header(current.hints.clone()).await?;
            self.written = current;
        }
        Ok(Next::OnChange)
    }
}

impl InHeader {
    fn of(peers: &Peers) -> Self {
        Self { hints: peers.other_control_planes(), generation: peers.credentials().generation() }
    }
}
