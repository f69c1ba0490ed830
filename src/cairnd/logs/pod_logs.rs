//! The logs of the system's pods, from containerd's files. Neither the kubelet nor the API need be up.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_api::LogLine;
use cairn_os::files::children;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{Buffer, LogSource};

/// Holds `NAMESPACE_POD_UID/CONTAINER/RUN.log`.
const FOLDER: &str = "var/log/pods";
/// Only the system's pods: a workload's log is not the node's to give out.
const SYSTEM_PODS: &str = "kube-system_";
const MAX_PODS: usize = 64;
const RUNS_PER_POD: usize = 8;
const BYTES_PER_RUN: u64 = 64 << 10;

/// It blocks.
pub fn sources(root: &Path) -> Vec<LogSource> {
    let names: BTreeSet<_> = pods(root).into_iter().map(|(name, _)| name).collect();
    names.into_iter().take(MAX_PODS).map(|name| LogSource { name, is_pod: true }).collect()
}

/// The ends of the latest runs of a pod's containers, in the order of time. It blocks.
pub fn read(root: &Path, pod: &str) -> Result<Vec<LogLine>> {
    let folders = pods(root).into_iter().filter(|(name, _)| name == pod);
    let files = folders.flat_map(|(_, folder)| children(&folder)).flat_map(|container| children(&container));
    // A pod that mounts the folder could leave a pipe there, whose opening would hold a thread for ever.
    let is_plain = |file: &PathBuf| file.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
    let mut runs: Vec<_> = files.filter(|file| file.extension() == Some("log".as_ref()) && is_plain(file)).collect();
    runs.sort_by_cached_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
    let mut lines = Vec::new();
    for file in runs.iter().rev().take(RUNS_PER_POD) {
        let text = match tail(file) {
            // The kubelet has just cleared it away.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            other => other.with_context(|| format!("cannot read {}", file.display()))?,
        };
        lines.extend(text.split_inclusive('\n').filter_map(parse));
    }
    lines.sort_by_key(|line| line.position);
    Ok(Buffer::end_of(lines))
}

fn pods(root: &Path) -> Vec<(String, PathBuf)> {
    let named = |folder: PathBuf| {
        let name = folder.file_name()?.to_str()?.strip_prefix(SYSTEM_PODS)?.split('_').next()?.to_owned();
        Some((name, folder))
    };
    children(&root.join(FOLDER)).into_iter().filter_map(named).collect()
}

fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES_PER_RUN)))?;
    let mut bytes = Vec::new();
    file.take(BYTES_PER_RUN).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A whole line is `TIME STREAM TAG TEXT`.
fn parse(line: &str) -> Option<LogLine> {
    let mut fields = line.strip_suffix('\n')?.splitn(4, ' ');
    let nanos = OffsetDateTime::parse(fields.next()?, &Rfc3339).ok()?.unix_timestamp_nanos();
    let text = fields.nth(2)?.to_owned();
    Some(LogLine { position: nanos.try_into().ok()?, time_micros: (nanos / 1000).try_into().ok()?, text })
}
