//! The logs of this boot and the one before, on the state disk. Only new lines cause a write.
//!
//! A boot has a folder named by its ID, with a file for each log, whose lines are `POSITION TIME TEXT`.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_host::tags::Tags;
use cairn_os::files::{self, children};
use cairn_os::tasks::blocking;
use tokio::sync::Mutex;

use super::{BYTES_PER_SERVICE, Buffer};

const PREVIOUS: &str = "previous";
const ENDING: &str = "log";
const FILE_BYTES: usize = 2 * BYTES_PER_SERVICE;

#[derive(Default)]
pub struct History {
    /// This boot, once the disk is open.
    pub boot: OnceLock<Boot>,
    /// The position of each file's last line. Held to write.
    pub ends: Mutex<BTreeMap<String, u64>>,
}

/// The saved logs of one boot.
#[derive(Clone)]
pub struct Boot {
    pub folder: PathBuf,
    pub tags: Tags,
}

impl Boot {
    pub fn previous(&self) -> Self {
        Self { folder: self.folder.with_file_name(PREVIOUS), tags: self.tags.clone() }
    }
}

/// Makes this boot's folder. Says whether another's became the previous one.
pub fn turn_over(own: &Path) -> Result<bool> {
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

pub async fn names(Boot { folder, .. }: Boot) -> Result<Vec<String>> {
    let name = |path: PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(ENDING)?.strip_suffix('.')?.to_owned());
    blocking(move || Ok(children(&folder).into_iter().filter_map(name).collect())).await
}

pub async fn read(boot: &Boot, name: &str) -> Result<Vec<LogLine>> {
    let (boot, name) = (boot.clone(), name.to_owned());
    blocking(move || load(&boot, &name)).await
}

pub fn file(boot: &Boot, name: &str) -> PathBuf {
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
pub fn append(boot: &Boot, name: &str, lines: Vec<LogLine>) -> Result<()> {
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
