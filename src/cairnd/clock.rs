//! Keeps the clock with NTP servers or the hypervisor. Neither is trusted, so neither takes it behind the saved time.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cairn_host::clock::Sample;
use cairn_host::net::sntp::{self, Kiss};
use cairn_host::net::underlay::Underlay;
use cairn_model::{Endpoint, Host, NodeConfig};
use cairn_registry::now;
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::stored::Stored;
use super::{Agent, Network, filled, status};

/// In this time the kernel slews by 128 ms, which is more than a working clock drifts.
const POLL: Duration = Duration::from_secs(256);
/// RFC 4330 forbids asking more often than every 15 seconds.
const FIRST_RETRY: Duration = Duration::from_secs(16);
const REST_AFTER_RATE: Duration = Duration::from_hours(1);
/// Not for ever, since a name may come to stand for another server.
const REST_AFTER_DENY: Duration = Duration::from_hours(24);
/// Slewing this much takes a quarter of an hour.
const STEP_ABOVE: Duration = Duration::from_millis(500);
/// The start of 2025, for a node that has no saved time at hand.
const EARLIEST: i64 = 1_735_689_600;
/// What the machine's clock said before this boot's first step.
const BEFORE_STEPS: &str = "clock-before-steps";

/// The last word of the node's source of time.
#[derive(Clone, Debug)]
pub struct ClockReading {
    pub source: String,
    /// How far the source was ahead of the clock. It is zero after a step.
    pub offset_seconds: f64,
    pub at: SystemTime,
}

pub async fn keep(agent: &Agent) -> Infallible {
    if agent.environment.network == Network::System {
        if !agent.config.ntp.is_empty() {
            status::warn("ignoring `ntp` in the configuration, since this image keeps its time itself");
        }
        return pending().await;
    }
    let (mut resting, mut retry) = (BTreeMap::new(), FIRST_RETRY);
    loop {
        let servers = servers_of(agent, &filled(&agent.underlay).await);
        let wait = match synchronise(agent, &servers, &mut resting).await {
            Ok(()) => {
                retry = FIRST_RETRY;
                POLL
            }
            Err(error) => {
                tracing::warn!("the clock is not corrected: {error:#}");
                let wait = retry;
                retry = (retry * 2).min(POLL);
                wait
            }
        };
        let mut underlay = agent.underlay.subscribe();
        let others = |new: &Option<Underlay>| new.as_ref().is_some_and(|new| servers_of(agent, new) != servers);
        timeout(wait, underlay.wait_for(others)).await.ok();
    }
}

/// The time, or the source's if that is earlier. So a saved time that is ahead waits for the true one.
pub fn passed(agent: &Agent) -> i64 {
    let behind = agent.clock.borrow().as_ref().map_or(0.0, |reading| reading.offset_seconds.min(0.0));
    now().saturating_add(behind as i64)
}

/// The time that a new disk begins with. It never goes back, so no source may have put it forward.
pub fn first_to_save(agent: &Agent) -> Result<i64> {
    // In this order, a step that comes in between is seen.
    let passed = passed(agent);
    Ok(agent.saved.folder.read_json::<i64>(BEFORE_STEPS)?.map_or(passed, |own| own.min(passed)))
}

pub fn servers_of(agent: &Agent, underlay: &Underlay) -> Vec<Endpoint> {
    if !agent.config.ntp.is_empty() {
        return agent.config.ntp.clone();
    }
    let offered = underlay.time_servers.iter().take(NodeConfig::MAX_NTP_SERVERS);
    offered.map(|address| Endpoint { host: Host::Ip((*address).into()), port: None }).collect()
}

async fn synchronise(agent: &Agent, servers: &[Endpoint], resting: &mut BTreeMap<Endpoint, Instant>) -> Result<()> {
    let sample = match servers {
        [] => agent.machine.hypervisor_time().await?,
        _ => Some(ask_all(agent, servers, resting).await?),
    };
    match sample {
        Some(sample) => follow(agent, &sample).await,
        None => Ok(()),
    }
}

/// `resting` has the servers that want to be left alone, and until when.
async fn ask_all(agent: &Agent, servers: &[Endpoint], resting: &mut BTreeMap<Endpoint, Instant>) -> Result<Sample> {
    resting.retain(|server, until| servers.contains(server) && *until > Instant::now());
    let mut asking = Vec::new();
    for server in servers {
        if !resting.contains_key(server) {
            asking.push(async move { (server, ask(agent, server).await) });
        }
    }
    let (mut samples, mut failures) = (Vec::new(), String::new());
    for (server, answer) in join_all(asking).await {
        match answer {
            Ok(sample) => samples.push(sample),
            Err(error) => {
                if let Some(kiss) = error.downcast_ref::<Kiss>() {
                    let rest = if *kiss == Kiss::Rate { REST_AFTER_RATE } else { REST_AFTER_DENY };
                    resting.insert(server.clone(), Instant::now() + rest);
                }
                failures += &format!("; {server}: {error:#}");
            }
        }
    }
    median(samples).with_context(|| format!("no NTP server gives the time{failures}"))
}

async fn ask(agent: &Agent, server: &Endpoint) -> Result<Sample> {
    let addresses = cairn_os::resolver::resolve_under(&agent.environment.root, server, sntp::PORT).await?;
    let address = addresses.into_iter().find(|address| address.is_ipv4()).context("it has no IPv4 address")?;
    sntp::ask(address).await
}

/// Of two in the middle, the one that is nearer to the clock. So one wrong server among several moves nothing.
fn median(samples: Vec<Sample>) -> Option<Sample> {
    let mut sorted: Vec<_> = samples.into_iter().map(|sample| (sample.offset(), sample)).collect();
    sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let middle = sorted.get(sorted.len().checked_sub(1)? / 2..=sorted.len() / 2)?;
    middle.iter().min_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).map(|(_, sample)| sample.clone())
}

async fn follow(agent: &Agent, sample: &Sample) -> Result<()> {
    let _turn = agent.clock_turn.lock().await;
    let (source, offset) = (&sample.source, sample.offset());
    let publish = |offset_seconds| {
        agent.clock.send_replace(Some(ClockReading { source: source.clone(), offset_seconds, at: SystemTime::now() }));
    };
    publish(offset);
    if offset.abs() <= (STEP_ABOVE + sample.error).as_secs_f64() {
        return agent.machine.slew_clock(offset).await;
    }
    let floor = Stored::under(&agent.environment.root, &agent.keys).clock()?.unwrap_or(EARLIEST).max(EARLIEST);
    let short = floor - i64::try_from(sample.now().duration_since(SystemTime::UNIX_EPOCH)?.as_secs())?;
    ensure!(short <= 0, "{source} is {short} seconds behind a time that has passed; check its clock");
    if agent.saved.folder.read_json::<i64>(BEFORE_STEPS)?.is_none() {
        agent.saved.folder.write_json(BEFORE_STEPS, &now())?;
    }
    agent.machine.set_clock(sample.now()).await?;
    tracing::warn!("stepped the clock by {offset:+.3} seconds, to the time of {source}");
    publish(0.0);
    Ok(())
}
