//! The node's audit log. Each kind of caller has a part of its own, and only the owner and admins write without limit.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_host::journal::Journal;
use cairn_model::text::one_line;
use cairn_model::{AuditEntry, Secret};
use cairn_os::tasks::{blocking, lock};
use cairn_trust::{Saved, Stored};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::time::{Instant, timeout};

/// A disk that hangs must not hold up the call that reboots the node.
const WRITE_LIMIT: Duration = Duration::from_secs(10);
/// So many entries may one source have in one part, in each window.
const SHARE: u32 = 100;
const WINDOW: Duration = Duration::from_secs(600);
const MAX_SOURCES: usize = 1 << 16;
/// The one source of all who could be anyone.
pub const STRANGERS: &str = "strangers";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Owner,
    Admins,
    /// Tickets and disk keys that were given out.
    Admissions,
    /// The calls of nodes and readers.
    Members,
    Refusals,
}

/// Their names, in the same order.
const PARTS: [&str; 5] = ["owner", "admins", "admissions", "members", "refusals"];

#[derive(Clone)]
pub struct Audit {
    journal: Journal,
    shares: Arc<Mutex<Shares>>,
}

struct Shares {
    since: Instant,
    used: HashMap<(Part, String), u32>,
    omitted: HashMap<Part, u64>,
}

impl Audit {
    /// The log is in memory while the state disk is not open.
    pub fn new(saved: &Saved) -> Result<Self> {
        let shares = Shares { since: Instant::now(), used: HashMap::new(), omitted: HashMap::new() };
        let journal = Journal::new(saved.folder.path.join(Stored::AUDIT), saved.tags()?)?;
        Ok(Self { journal, shares: Arc::new(Mutex::new(shares)) })
    }

    /// A full disk must not keep the node down.
    pub async fn move_to(&self, stored: &Stored) {
        let (journal, folder, tags) =
            (self.journal.clone(), stored.folder.path.join(Stored::AUDIT), stored.tags.clone());
        if let Err(error) = blocking(move || journal.move_to(&folder, tags, &PARTS)).await {
            tracing::warn!("cannot move the audit log to the state disk: {error:#}");
        }
    }

    /// Returns once the entry is on the disk, or has been counted as beyond the share of `source`.
    pub async fn write(&self, part: Part, source: &str, entry: AuditEntry) -> Result<()> {
        let Some(line) = self.line(part, source, entry) else { return Ok(()) };
        let written = timeout(WRITE_LIMIT, self.journal.append(PARTS[part as usize], line)).await;
        let written = written.context("the disk does not answer").and_then(|outcome| outcome.map(drop));
        written.inspect_err(|error| tracing::warn!("cannot write the audit log: {error:#}"))
    }

    /// Like [`Self::write`], for a caller that cannot wait.
    pub fn offer(&self, part: Part, source: &str, entry: AuditEntry) {
        if let Some(line) = self.line(part, source, entry) {
            self.journal.offer(PARTS[part as usize], line);
        }
    }

    /// Without a member's name for it, the evidence is an unauthenticated peer's.
    pub fn refuse_evidence(&self, member: Option<String>, from: Option<IpAddr>, reason: &str) {
        let source = member.clone().unwrap_or_else(|| STRANGERS.into());
        let caller = member.unwrap_or_else(|| "a stranger".into());
        let refused =
            AuditEntry { outcome: "refused".into(), reason: reason.into(), ..entry(caller, from, "Evidence") };
        self.offer(Part::Refusals, &source, refused);
    }

    /// The entries from a time on, as JSON.
    pub fn export(&self, since: i64) -> BoxStream<'static, Result<String>> {
        let journal = self.journal.clone();
        let parts = stream::iter(PARTS).then(move |part| {
            let journal = journal.clone();
            blocking(move || {
                let is_wanted = |line: &&str| serde_json::from_str::<AuditEntry>(line).is_ok_and(|it| it.time >= since);
                let wanted = journal.read(part)?.lines().filter(is_wanted).map(|line| Ok(line.to_owned())).collect();
                Ok(stream::iter::<Vec<_>>(wanted))
            })
        });
        parts.try_flatten().boxed()
    }

    fn line(&self, part: Part, source: &str, mut entry: AuditEntry) -> Option<String> {
        entry.omitted = lock(&self.shares).take(part, source)?;
        for text in [&mut entry.action, &mut entry.subject, &mut entry.reason] {
            *text = one_line(text);
        }
        serde_json::to_string(&entry).ok()
    }
}

/// A new entry, of this moment.
pub fn entry(caller: String, from: Option<IpAddr>, action: &str) -> AuditEntry {
    AuditEntry {
        id: hex::encode(&Secret::random().expose()[..8]),
        time: (time::OffsetDateTime::now_utc().unix_timestamp_nanos() / 1_000_000).try_into().unwrap_or(i64::MAX),
        caller,
        address: from.map(|address| address.to_string()).unwrap_or_default(),
        action: action.into(),
        ..AuditEntry::default()
    }
}

impl Shares {
    /// If the source has room for an entry, returns how many the part has left out since its last.
    fn take(&mut self, part: Part, source: &str) -> Option<u64> {
        if matches!(part, Part::Owner | Part::Admins) {
            return Some(0);
        }
        if self.since.elapsed() >= WINDOW {
            (self.since, self.used) = (Instant::now(), HashMap::new());
        }
        let source = if self.used.len() < MAX_SOURCES { source } else { STRANGERS };
        let (used, omitted) =
            (self.used.entry((part, source.into())).or_default(), self.omitted.entry(part).or_default());
        if *used >= SHARE {
            *omitted += 1;
            return None;
        }
        *used += 1;
        Some(std::mem::take(omitted))
    }
}
