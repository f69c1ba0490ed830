//! Saves the logs on the state disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_model::BootId;
use cairn_os::tasks::blocking;
use cairn_trust::Stored;
use tokio::time::{sleep, timeout};

use crate::controller::{Next, Runner};
use crate::logs::Logs;
use crate::logs::saved::{Boot, append, file, read, turn_over};
use crate::machine::Machine;

/// The agent speaks when something happens, such as a service's end. All logs are then saved this soon.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A disk that hangs must not keep the machine on.
const LAST_SAVE_LIMIT: Duration = Duration::from_secs(10);

pub fn start(runner: &Runner, logs: Logs, machine: Arc<dyn Machine>, stored: &Stored, id: BootId) {
    let boot = Boot { folder: stored.folder.path.join(Stored::LOGS).join(id.to_string()), tags: stored.tags.clone() };
    let controller = runner.controller("saved-logs").input(logs.agent_spoke()).retry(LONGEST_PAUSE, LONGEST_PAUSE);
    controller.start_with((logs, machine, boot), |(logs, machine, boot)| async move {
        let saved = async {
            begin(&logs, &*machine, &boot).await?;
            save(&logs, &*machine).await
        };
        let saved = saved.await.context("cannot keep the logs on the state disk");
        sleep(SHORTEST_PAUSE).await;
        saved.map(|()| Next::After(LONGEST_PAUSE))
    });
}

/// For an agent that is about to end, and can do nothing about a failure.
pub async fn save_last(logs: &Logs, machine: &dyn Machine) {
    let _ = timeout(LAST_SAVE_LIMIT, save(logs, machine)).await;
}

async fn begin(logs: &Logs, machine: &dyn Machine, boot: &Boot) -> Result<()> {
    let history = logs.history();
    if history.current().is_some() {
        return Ok(());
    }
    let own = boot.folder.clone();
    let turned = blocking(move || turn_over(&own)).await?;
    let copied = if turned { copy_pods(machine, &boot.previous()).await } else { Ok(()) };
    history.boot.get_or_init(|| boot.clone());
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
    let Some(boot) = logs.history().current() else { return Ok(()) };
    let mut ends = logs.history().ends.lock().await;
    for name in logs.names() {
        let after = end(&mut ends, &boot, name).await?;
        add(&mut ends, &boot, name, logs.lines(name, after)).await?;
    }
    for source in machine.log_sources().await? {
        if !source.is_pod {
            let after = end(&mut ends, &boot, &source.name).await?;
            let mut lines = machine.read_log(&source.name).await?;
            lines.retain(|line| line.position > after);
            add(&mut ends, &boot, &source.name, lines).await?;
        }
    }
    Ok(())
}

/// An earlier agent of this boot may have begun the file.
async fn end(ends: &mut BTreeMap<String, u64>, boot: &Boot, name: &str) -> Result<u64> {
    if let Some(end) = ends.get(name) {
        return Ok(*end);
    }
    let end = read(boot, name).await?.last().map_or(0, |line| line.position);
    ends.insert(name.to_owned(), end);
    Ok(end)
}

async fn add(ends: &mut BTreeMap<String, u64>, boot: &Boot, name: &str, lines: Vec<LogLine>) -> Result<()> {
    let Some(end) = lines.last().map(|line| line.position) else { return Ok(()) };
    let (own, log) = (boot.clone(), name.to_owned());
    blocking(move || append(&own, &log, lines)).await?;
    ends.insert(name.to_owned(), end);
    Ok(())
}
