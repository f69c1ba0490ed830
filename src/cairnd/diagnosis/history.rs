//! Saves the logs on the state disk.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_model::BootId;
use cairn_os::tasks::blocking;
use cairn_trust::Stored;
use futures::TryFutureExt;
use tokio::time::{sleep, timeout};

use crate::controller::{Next, Runner};
use crate::logs::Logs;
use crate::logs::saved::{Boot, append, file, read, turn_over};
use crate::machine::Machine;
use crate::site::Site;

/// The agent speaks when something happens, such as a service's end. All logs are then saved this soon.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A disk that hangs must not keep the machine on.
const LAST_SAVE_LIMIT: Duration = Duration::from_secs(10);

pub fn start(runner: &Runner, site: Arc<Site>, stored: &Stored, id: BootId) {
    let boot = Boot { folder: stored.folder.path.join(Stored::LOGS).join(id.to_string()), tags: stored.tags.clone() };
    let controller = runner.controller("saved-logs").input(site.logs.agent_spoke.subscribe());
    controller.retry(LONGEST_PAUSE, LONGEST_PAUSE).start_with((site, boot), |(site, boot)| async move {
        let saved = begin(&site, boot).and_then(|()| save(&site.logs, &*site.machine)).await;
        sleep(SHORTEST_PAUSE).await;
        saved.context("cannot keep the logs on the state disk").map(|()| Next::After(LONGEST_PAUSE))
    });
}

/// For an agent that is about to end, and can do nothing about a failure.
pub async fn save_last(logs: &Logs, machine: &dyn Machine) {
    let _ = timeout(LAST_SAVE_LIMIT, save(logs, machine)).await;
}

async fn begin(site: &Site, boot: Boot) -> Result<()> {
    if site.logs.history.boot.get().is_some() {
        return Ok(());
    }
    let own = boot.folder.clone();
    let turned = blocking(move || turn_over(&own)).await?;
    let copied = if turned { copy_pods(&*site.machine, &boot.previous()).await } else { Ok(()) };
    site.logs.history.boot.get_or_init(|| boot);
    copied
}

/// Pods start long after the disk is open, so their files still end with the last boot.
async fn copy_pods(machine: &dyn Machine, previous: &Boot) -> Result<()> {
    for source in machine.log_sources().await? {
        if source.is_pod && !file(previous, &source.name).exists() {
            let (previous, lines) = (previous.clone(), machine.read_log(&source.name).await?);
            blocking(move || append(&previous, &source.name, lines)).await?;
        }
    }
    Ok(())
}

async fn save(logs: &Logs, machine: &dyn Machine) -> Result<()> {
    let Some(boot) = logs.history.boot.get() else { return Ok(()) };
    let mut ends = logs.history.ends.lock().await;
    for name in logs.names() {
        let unsaved = logs.lines(name, ends.get(name).copied().unwrap_or(0));
        add_new(&mut ends, boot, name, unsaved).await?;
    }
    for source in machine.log_sources().await? {
        if !source.is_pod {
            add_new(&mut ends, boot, &source.name, machine.read_log(&source.name).await?).await?;
        }
    }
    Ok(())
}

async fn add_new(ends: &mut BTreeMap<String, u64>, boot: &Boot, name: &str, mut lines: Vec<LogLine>) -> Result<()> {
    let saved = match ends.entry(name.to_owned()) {
        Entry::Occupied(known) => known.into_mut(),
        // An earlier agent of this boot may have begun the file.
        Entry::Vacant(place) => place.insert(read(boot, name).await?.last().map_or(0, |line| line.position)),
    };
    lines.retain(|line| line.position > *saved);
    let Some(end) = lines.last().map(|line| line.position) else { return Ok(()) };
    let (own, log) = (boot.clone(), name.to_owned());
    blocking(move || append(&own, &log, lines)).await?;
    *saved = end;
    Ok(())
}
