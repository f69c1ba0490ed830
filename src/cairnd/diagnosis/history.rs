//! The logs of this boot and the one before, on the state disk. Only new lines cause a write.
//!
//! A boot has a folder named by its ID, with a file for each log, whose lines are `POSITION TIME TEXT`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_host::tags::Tags;
use cairn_os::files;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::children;
use crate::logs::{BYTES_PER_SERVICE, Buffer};
use crate::stored::Stored;
use crate::{Agent, Logs, Machine, blocking};

pub const FOLDER: &str = "logs";
const PREVIOUS: &str = "previous";
const ENDING: &str = "log";
const FILE_BYTES: usize = 2 * BYTES_PER_SERVICE;
/// The agent speaks when something happens, such as a service's end. All logs are then saved this soon.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A disk that hangs must not keep the machine on.
const LAST_SAVE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct History {
    /// This boot, once the disk is open.
    boot: OnceLock<Boot>,
    /// The position of each file's last line. Held to write.
    ends: Mutex<BTreeMap<String, u64>>,
}

/// The saved logs of one boot.
#[derive(Clone)]
pub struct Boot {
    folder: PathBuf,
    tags: Tags,
}

impl History {
    pub fn current(&self) -> Option<Boot> {
        self.boot.get().cloned()
    }

    pub fn previous(&self) -> Option<Boot> {
        self.boot.get().map(Boot::previous)
    }
}

impl Boot {
    fn previous(&self) -> Self {
        Self { folder: self.folder.with_file_name(PREVIOUS), tags: self.tags.clone() }
    }
}

pub async fn keep(agent: &Agent, stored: &Stored) -> Infallible {
    let boot = Boot { folder: stored.folder.0.join(FOLDER).join(agent.boot.to_string()), tags: stored.tags.clone() };
    let mut failure = None;
    loop {
        let attempt = async {
            begin(agent, &boot).await?;
            save(&agent.logs, agent.machine.as_ref()).await
        };
        let cause = attempt.await.err().map(|error| format!("{error:#}"));
        if let Some(cause) = cause.as_ref().filter(|_| cause != failure) {
            tracing::warn!("cannot keep the logs on the state disk: {cause}");
        }
        failure = cause;
        let _ = timeout(LONGEST_PAUSE, agent.logs.agent_spoke()).await;
        sleep(SHORTEST_PAUSE).await;
    }
}

/// For an agent that is about to end, and can do nothing about a failure.
pub async fn save_last(logs: &Logs, machine: &dyn Machine) {
    let _ = timeout(LAST_SAVE_LIMIT, save(logs, machine)).await;
}

async fn begin(agent: &Agent, boot: &Boot) -> Result<()> {
    let history = agent.logs.history();
    if history.current().is_some() {
        return Ok(());
    }
    let own = boot.folder.clone();
    let turned = blocking(move || turn_over(&own)).await?;
    let copied = if turned { copy_pods(agent.machine.as_ref(), &boot.previous()).await } else { Ok(()) };
    history.boot.get_or_init(|| boot.clone());
    copied
}

/// Makes this boot's folder. Says whether another's became the previous one.
fn turn_over(own: &Path) -> Result<bool> {
    let (all, previous) = (own.parent().context("the logs have no folder")?, own.with_file_name(PREVIOUS));
    let mut turned = false;
    for earlier in children(all).into_iter().filter(|folder| folder != own && *folder != previous) {
        if previous.try_exists()? {
            fs::remove_dir_all(&previous)?;
        }
        fs::rename(earlier, &previous)?;
        turned = true;
    }
    fs::create_dir_all(own)?;
    File::open(all)?.sync_all()?;
    Ok(turned)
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

pub async fn names(Boot { folder, .. }: Boot) -> Result<Vec<String>> {
    let name = |path: PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(ENDING)?.strip_suffix('.')?.to_owned());
    blocking(move || Ok(children(&folder).into_iter().filter_map(name).collect())).await
}

pub async fn read(boot: &Boot, name: &str) -> Result<Vec<LogLine>> {
    let (boot, name) = (boot.clone(), name.to_owned());
    blocking(move || load(&boot, &name)).await
}

fn file(boot: &Boot, name: &str) -> PathBuf {
    boot.folder.join(format!("{name}.{ENDING}"))
}

fn load(boot: &Boot, name: &str) -> Result<Vec<LogLine>> {
    let text = boot.tags.read_log(&file(boot, name))?;
    let parse = |line: &str| {
        let (position, rest) = line.split_once(' ')?;
        let (time, text) = rest.split_once(' ')?;
        Some(LogLine { position: position.parse().ok()?, time_micros: time.parse().ok()?, text: text.to_owned() })
    };
    Ok(Buffer::end_of(text.split_terminator('\n').filter_map(parse)))
}

/// The lines must fit one [`Buffer`].
fn append(boot: &Boot, name: &str, lines: Vec<LogLine>) -> Result<()> {
    let path = &file(boot, name);
    let (length, text) = (path.metadata().map_or(0, |metadata| metadata.len()), boot.tags.batch(path, &encode(&lines)));
    if length + text.len() as u64 > FILE_BYTES as u64 {
        let kept = Buffer::end_of(load(boot, name)?.into_iter().chain(lines));
        return boot.tags.write(path, encode(&kept).as_bytes());
    }
    let write = || {
        let mut file = OpenOptions::new().create(true).append(true).mode(files::SECRET).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_data()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn encode(lines: &[LogLine]) -> String {
    lines.iter().map(|line| format!("{} {} {}\n", line.position, line.time_micros, line.text)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_stays_bounded_and_only_two_boots_are_kept() {
        let (all, tags) = (tempfile::tempdir().unwrap(), Tags::new(&cairn_model::Secret::random()));
        let saved = |name: &str| Boot { folder: all.path().join(name), tags: tags.clone() };
        for (boot, turned) in [("one", false), ("two", true), ("two", false), ("three", true)] {
            assert_eq!(turn_over(&all.path().join(boot)).unwrap(), turned);
            let line = |position| LogLine { position, time_micros: 7, text: format!("{boot} {position:4000}") };
            for round in 0..4 {
                append(&saved(boot), "noisy", (1..=50).map(|n| line(round * 50 + n)).collect()).unwrap();
            }
        }
        assert_eq!(children(all.path()), [PREVIOUS, "three"].map(|name| all.path().join(name)));
        let kept = file(&saved(PREVIOUS), "noisy");
        assert!(kept.metadata().unwrap().len() <= FILE_BYTES as u64);
        OpenOptions::new().append(true).open(&kept).unwrap().write_all(b"201 7 a replayed block\n").unwrap();
        let last = load(&saved(PREVIOUS), "noisy").unwrap().pop().unwrap();
        assert!(last.position == 200 && last.text.starts_with("two "));
    }
}
