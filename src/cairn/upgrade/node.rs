//! One node's way to its other slot. It can begin at any point that an earlier command reached.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use cairn_api::{self as api, GetSlotsResponse};
use cairn_channel::{Error, Unreachable};
use cairn_slots::{Manifest, Payload};
use tokio::time::{Instant, sleep, timeout};

use super::plan::Step;
use super::session::{Node, Session};
use crate::cluster::{CALL_LIMIT, error_of};
use crate::direct::{persist, reply};

/// One call checks etcd, and drains for a moment.
const HOLD_LIMIT: Duration = Duration::from_secs(600);
const HOLD_PAUSE: Duration = Duration::from_secs(1);

/// Without a payload, the other slot has the image already.
pub async fn take_through(session: &Session<'_>, step: &Step<'_>, payload: Option<&Payload>) -> Result<()> {
    let (mover, target) = (Mover { session, node: step.node }, step.to.to_string());
    let before = persist(session.arguments.wait, async || mover.slots().await).await?;
    let moves = before.running != target;
    if moves && let Err(error) = mover.prepare(payload).await {
        // It has not left its image, so it can take pods again. Otherwise the next run finds it held.
        let _ = timeout(CALL_LIMIT, mover.release(&before)).await;
        return Err(error);
    }
    let boot = moves.then(|| api::BootSlotRequest { root_hash: target.clone(), boot_id: before.boot_id.clone() });
    let after = mover.await_ready(boot).await?;
    mover.release(&after).await?;
    let advice = "its console and `cairn node list` say why";
    ensure!(
        after.running == target,
        "the image did not boot or did not attest, so it is on its old slot again; {advice}"
    );
    mover.say("done");
    Ok(())
}

struct Mover<'a> {
    session: &'a Session<'a>,
    node: &'a Node,
}

impl Mover<'_> {
    async fn prepare(&self, payload: Option<&Payload>) -> Result<()> {
        self.say("draining");
        self.drain().await?;
        let Some(payload) = payload else { return Ok(()) };
        self.say(&format!("writing {} MiB to the other slot", payload.manifest.lengths.iter().sum::<u64>() >> 20));
        persist(self.session.arguments.wait, async || self.write(payload).await).await?;
        // etcd may have lost a member meanwhile.
        self.drain().await
    }

    async fn drain(&self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(self.session.arguments.drain_timeout.into());
        let (request, mut last) = (api::HoldNodeRequest { node_id: self.node.record.id.to_string() }, String::new());
        loop {
            let held = self.session.ask(HOLD_LIMIT, async |mut client| client.hold_node(request.clone()).await).await?;
            if held.obstacle.is_empty() {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the drain did not finish: {}; mend that and run this again",
                held.obstacle
            );
            self.say_wait(&mut last, &held.obstacle);
            sleep(HOLD_PAUSE).await;
        }
    }

    async fn write(&self, payload: &Payload) -> Result<(), Error> {
        let Manifest { root_hash, lengths: [root_bytes, verity_bytes, uki_bytes], digest } = payload.manifest;
        let (root_hash, digest) = (root_hash.to_string(), digest.to_string());
        let manifest = Some(api::SlotManifest { root_hash, root_bytes, verity_bytes, uki_bytes, digest });
        // If the file cannot be read, the node says that the image is cut short.
        let chunks = payload.clone().into_chunks().map_while(Result::ok);
        let rest = chunks.map(|chunk| api::WriteSlotRequest { manifest: None, chunk });
        let requests = std::iter::once(api::WriteSlotRequest { manifest, chunk: Vec::new() }).chain(rest);

        let mut client = self.session.dial(&self.node.record, &self.node.endpoint).await?;
        let limit = Duration::from_secs(self.session.arguments.wait.into());
        let written = timeout(limit, client.write_slot(futures::stream::iter(requests))).await;
        written.context("the node did not take the image in time")?.map(drop).map_err(error_of)
    }

    /// `boot` is sent for as long as that boot answers, since a call may be lost.
    async fn await_ready(&self, boot: Option<api::BootSlotRequest>) -> Result<GetSlotsResponse> {
        if boot.is_some() {
            self.say("booting the other slot once");
        }
        let mut last = String::new();
        let ready = persist(self.session.arguments.wait, async || {
            let slots = self.slots().await?;
            if let Some(request) = boot.clone().filter(|request| request.boot_id == slots.boot_id) {
                let mut client = self.session.dial(&self.node.record, &self.node.endpoint).await?;
                reply(client.boot_slot(request)).await?;
                return Err(Unreachable("it has not gone down".into()).into());
            }
            if !slots.not_ready.is_empty() {
                self.say_wait(&mut last, &slots.not_ready);
                return Err(Unreachable(slots.not_ready).into());
            }
            Ok(slots)
        });
        ready.await.context("it is not ready, and stays cordoned; run this again, or `cairn upgrade --rollback`")
    }

    async fn release(&self, slots: &GetSlotsResponse) -> Result<(), Error> {
        let request = api::ReleaseNodeRequest {
            node_id: self.node.record.id.to_string(),
            root_hash: slots.running.clone(),
            components: slots.components.clone(),
        };
        self.say("uncordoning");
        self.session.ask(HOLD_LIMIT, async |mut client| client.release_node(request.clone()).await).await.map(drop)
    }

    async fn slots(&self) -> Result<GetSlotsResponse, Error> {
        self.session.slots(&self.node.record, &self.node.endpoint).await
    }

    fn say_wait(&self, last: &mut String, cause: &str) {
        self.session.context.output.step_if_new(last, format!("{}: waiting: {cause:.300}", self.node.record.name));
    }

    fn say(&self, step: &str) {
        self.session.context.output.step(format_args!("{}: {step}", self.node.record.name));
    }
}
