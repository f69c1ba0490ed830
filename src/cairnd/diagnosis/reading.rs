//! Reads logs for a caller, one at a time and only as fast as it takes them. Nothing is queued for a follower.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use cairn_api::read_logs_request::Since;
use cairn_api::{LogChunk, LogLine, ReadLogsRequest};
use cairn_kube::{Paths, audit};
use cairn_model::Role;
use cairn_model::text::quoted;
use cairn_os::tasks::blocking;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::time::sleep;
use tonic::Status;

use super::{Diagnosis, in_time};
use crate::logs::{Buffer, saved, unix_micros};

const FOLLOW_POLL: Duration = Duration::from_secs(1);

enum Origin {
    /// In the agent's memory. What an earlier agent of this boot held is on the disk.
    Held,
    Machine,
    KubeAudit,
    Saved(saved::Boot),
}

pub struct Reader {
    diagnosis: Arc<Diagnosis>,
    request: ReadLogsRequest,
    /// The logs that are left in this round.
    round: BTreeMap<String, Origin>,
    is_first_round: bool,
    ends: BTreeMap<String, u64>,
}

impl Reader {
    pub async fn open(diagnosis: Arc<Diagnosis>, request: ReadLogsRequest) -> Result<Self, Status> {
        if request.follow && request.previous {
            return Err(Status::invalid_argument("a boot that has ended cannot be followed"));
        }
        let mut round =
            if request.previous { of_previous_boot(&diagnosis).await? } else { of_this_boot(&diagnosis).await };
        let known = round.keys().cloned().collect::<Vec<_>>().join(", ");
        let service = &request.service;
        round.retain(|name, _| is_meant(name, service));
        if round.is_empty() {
            return Err(Status::not_found(format!("the node has no log of {}; it has {known:.2000}", quoted(service))));
        }
        Ok(Self { diagnosis, request, round, is_first_round: true, ends: BTreeMap::new() })
    }

    pub async fn next_chunk(&mut self) -> Option<LogChunk> {
        loop {
            let Some((service, origin)) = self.round.pop_first() else {
                if !self.request.follow {
                    return None;
                }
                sleep(FOLLOW_POLL).await;
                (self.round, self.is_first_round) = (of_this_boot(&self.diagnosis).await, false);
                self.round.retain(|name, _| is_meant(name, &self.request.service));
                continue;
            };
            let after = self.ends.get(&service).copied().unwrap_or(0);
            let mut lines = read(&self.diagnosis, &service, origin, after).await;
            if let Some(last) = lines.last() {
                self.ends.insert(service.clone(), last.position);
            }
            if self.is_first_round {
                self.narrow(&mut lines);
            } else if lines.is_empty() {
                continue;
            }
            return Some(LogChunk { service, lines });
        }
    }

    fn narrow(&self, lines: &mut Vec<LogLine>) {
        let since = match self.request.since {
            None => i64::MIN,
            Some(Since::SinceMicros(time)) => time,
            Some(Since::LastSeconds(seconds)) => unix_micros(SystemTime::now()) - i64::from(seconds) * 1_000_000,
        };
        lines.retain(|line| line.time_micros >= since);
        if let Some(tail) = self.request.tail {
            lines.drain(..lines.len().saturating_sub(tail as usize));
        }
    }
}

fn is_meant(name: &str, service: &str) -> bool {
    // It holds the commands of `kubectl exec`, and with them perhaps a password.
    if name == audit::SERVICE {
        return name == service;
    }
    // A pod's name goes on after the program's.
    service.is_empty() || name.strip_prefix(service).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

async fn of_this_boot(diagnosis: &Diagnosis) -> BTreeMap<String, Origin> {
    let mut logs = BTreeMap::new();
    if let Some(folder) = diagnosis.site.logs.history.boot.get() {
        let names = in_time(saved::names(folder.clone())).await.unwrap_or_default();
        logs.extend(names.into_iter().map(|name| (name, Origin::Held)));
    }
    let sources = in_time(diagnosis.site.machine.log_sources()).await.unwrap_or_else(|error| {
        tracing::warn!("cannot list the pods' logs: {error:#}");
        Vec::new()
    });
    for source in sources {
        // A pod cannot stand in for a service by taking its name.
        if !(source.is_pod && logs.contains_key(&source.name)) {
            logs.insert(source.name, Origin::Machine);
        }
    }
    if diagnosis.node.peers().is_some()
        && diagnosis.node.identity().is_some_and(|identity| identity.role == Role::ControlPlane)
    {
        logs.insert(audit::SERVICE.to_owned(), Origin::KubeAudit);
    }
    logs.extend(diagnosis.site.logs.names().into_iter().map(|name| (name.to_owned(), Origin::Held)));
    logs
}

async fn of_previous_boot(diagnosis: &Diagnosis) -> Result<BTreeMap<String, Origin>, Status> {
    let Some(folder) = diagnosis.site.logs.history.boot.get().map(saved::Boot::previous) else {
        return Err(Status::failed_precondition(
            "the logs of an earlier boot are on the state disk, which is not open",
        ));
    };
    let names = saved::names(folder.clone()).await.unwrap_or_default();
    if names.is_empty() {
        return Err(Status::failed_precondition("the state disk has no logs of an earlier boot"));
    }
    Ok(names.into_iter().map(|name| (name, Origin::Saved(folder.clone()))).collect())
}

/// A log that cannot be read says so in its first line, and does not hide the others.
async fn read(diagnosis: &Diagnosis, name: &str, origin: Origin, after: u64) -> Vec<LogLine> {
    let lines: Result<Vec<LogLine>> = match origin {
        Origin::Held => Ok(held(diagnosis, name, after).await),
        Origin::Machine => in_time(diagnosis.site.machine.read_log(name)).await,
        Origin::KubeAudit => {
            let paths = Paths::under(&diagnosis.site.environment.root);
            in_time(blocking(move || audit_events(&paths))).await
        }
        Origin::Saved(folder) => saved::read(&folder, name).await,
    };
    let mut lines = lines.unwrap_or_else(|error| {
        let text = format!("cannot read this log: {error:#}");
        vec![LogLine { position: 1, time_micros: unix_micros(SystemTime::now()), text }]
    });
    lines.retain(|line| line.position > after);
    lines
}

async fn held(diagnosis: &Diagnosis, name: &str, after: u64) -> Vec<LogLine> {
    let recent = diagnosis.site.logs.lines(name, after);
    let Some(folder) = diagnosis.site.logs.history.boot.get().filter(|_| after == 0) else { return recent };
    let first = recent.first().map_or(u64::MAX, |line| line.position);
    let saved = in_time(saved::read(folder, name)).await.unwrap_or_default();
    Buffer::end_of(saved.into_iter().filter(|line| line.position < first).chain(recent))
}

fn audit_events(paths: &Paths) -> Result<Vec<LogLine>> {
    let nanos = |event: &str| {
        let time = event.rsplit_once("\"stageTimestamp\":\"")?.1.split('"').next()?;
        u64::try_from(OffsetDateTime::parse(time, &Rfc3339).ok()?.unix_timestamp_nanos()).ok()
    };
    let (events, mut lines, mut position) = (audit::recent(paths)?.unwrap_or_default(), Vec::new(), 0_u64);
    for event in events.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let time = nanos(event).unwrap_or(position);
        // Requests that end together may be written out of order.
        position = time.max(position.saturating_add(1));
        lines.push(LogLine { position, time_micros: (time / 1000).cast_signed(), text: event.to_owned() });
    }
    Ok(lines)
}
