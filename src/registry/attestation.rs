//! How a member's attestation status changes. Each function that takes [`Writes`] decides one transaction.

use std::time::Duration;

use cairn_attest::{AttestationResult, OnFailure};
use cairn_model::{AttestationStatus, Failure, Node, NodeId, Record};
use tonic::Status;

use super::{View, Writes, membership};

/// Short, since every member gets every record.
const MAX_REASON_CHARS: usize = 600;

/// Refuses evidence of another machine, another role or less assurance than the node was admitted with.
pub fn check_fixed(record: &Record, verdict: &AttestationResult) -> Result<(), Status> {
    let Some(node) = record.node.as_ref().filter(|node| node.machine == verdict.machine) else {
        return Err(Status::permission_denied(format!("node {} is on another machine than this", record.id)));
    };
    if verdict.assurance < node.assurance {
        let message = format!("the node was admitted with assurance {}, not {}", node.assurance, verdict.assurance);
        return Err(Status::permission_denied(message));
    }
    if verdict.identity.is_some_and(|identity| identity.role != node.role) {
        return Err(Status::permission_denied("the node has measured another role than its record has"));
    }
    verdict.image.check_role(node.role).map_err(|refusal| Status::permission_denied(refusal.cause))
}

/// The error does not make the node take itself for removed.
pub fn check_not_isolated(record: &Record) -> Result<(), Status> {
    record.failure().filter(|failure| failure.isolated).map_or(Ok(()), |failure| Err(failed(record, failure)))
}

/// The record after evidence that passed, if that changes it.
pub fn passed(id: NodeId, image: &str, view: &View) -> Result<Option<Record>, Status> {
    let before = view.live(id).ok_or_else(|| membership::unknown(id))?;
    if let Some(failure) = before.failure().filter(|failure| !failure.pardoned) {
        return Err(failed(&before, failure));
    }
    let after = edited(&before, |node| {
        image.clone_into(&mut node.image);
        if node.standing.failure().is_some() {
            // Only the leader calls a node good.
            node.standing = AttestationStatus::Overdue;
        }
    });
    Ok((after != *before).then_some(after))
}

/// The first reason stands, so that a node that keeps asking causes no writes.
pub fn fail(id: NodeId, reason: &str, now: i64, on_failure: OnFailure, view: &View, writes: &mut Writes) {
    if let Some(record) = view.live(id).filter(|record| can_fail(record)) {
        let (reason, isolated) = (reason.chars().take(MAX_REASON_CHARS).collect(), isolates(on_failure, &record));
        let failure = Failure { reason, time: now, isolated, pardoned: false };
        writes.put(&edited(&record, |node| node.standing = AttestationStatus::Failed(failure)));
    }
}

/// Whether a refusal would change this record.
pub fn can_fail(record: &Record) -> bool {
    record.node.is_some() && record.failure().is_none_or(|failure| failure.pardoned)
}

/// A node that has not failed is no error.
pub fn pardon(ids: &[NodeId], view: &View, writes: &mut Writes) -> Result<(), Status> {
    for &id in ids {
        let record = view.live(id).ok_or_else(|| membership::unknown(id))?;
        if let Some(failure) = record.failure().filter(|failure| !failure.pardoned) {
            let pardoned = AttestationStatus::Failed(Failure { pardoned: true, ..failure.clone() });
            writes.put(&edited(&record, |node| node.standing = pardoned));
        }
    }
    Ok(())
}

/// Whether a node's evidence is recent, or `None` where it is too early to say.
///
/// `age` is that of its last pass. The leader has `watched` it for so long under the present policy.
pub fn is_recent(age: Option<Duration>, watched: Duration, limit: Duration) -> Option<bool> {
    Some(age.is_some_and(|age| age <= watched.min(limit))).filter(|recent| *recent || watched > limit)
}

/// Writes who is good, overdue and isolated, where the records differ.
pub fn settle(recent: impl Fn(NodeId) -> Option<bool>, on_failure: OnFailure, view: &View, writes: &mut Writes) {
    let changed = view.records.values().filter(|record| record.is_live()).filter_map(|record| {
        let isolated = isolates(on_failure, record);
        let standing = match (&record.node.as_ref()?.standing, recent(record.id)) {
            (AttestationStatus::Good, Some(false)) => AttestationStatus::Overdue,
            (AttestationStatus::Overdue, Some(true)) => AttestationStatus::Good,
            (AttestationStatus::Failed(failure), _) if failure.isolated != isolated => {
                AttestationStatus::Failed(Failure { isolated, ..failure.clone() })
            }
            _ => return None,
        };
        Some(edited(record, |node| node.standing = standing))
    });
    changed.take(Writes::BATCH).for_each(|record| writes.put(&record));
}

/// A control plane holds the cluster's keys, so cutting it off would contain nothing, and could cost etcd its quorum.
fn isolates(on_failure: OnFailure, record: &Record) -> bool {
    on_failure == OnFailure::Isolate && !record.is_control_plane()
}

fn failed(record: &Record, failure: &Failure) -> Status {
    let (name, state) = (&record.name, if failure.isolated { "is isolated" } else { "gets no certificates" });
    Status::failed_precondition(format!(
        "{name} {state} until `cairn node pardon` or a reset, since its evidence was refused: {}",
        failure.reason
    ))
}

fn edited(record: &Record, edit: impl FnOnce(&mut Node)) -> Record {
    let mut record = record.clone();
    if let Some(node) = &mut record.node {
        edit(node);
    }
    record
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leader_that_has_just_begun_calls_nobody_overdue() {
        let recent = |age: Option<u64>, watched| {
            is_recent(age.map(Duration::from_secs), Duration::from_secs(watched), Duration::from_secs(10))
        };
        assert_eq!([recent(None, 5), recent(Some(99), 5)], [None; 2]);
        assert_eq!(recent(Some(7), 5), None, "that pass may have been under another policy");
        assert_eq!([recent(Some(3), 5), recent(Some(9), 99)], [Some(true); 2]);
        assert_eq!([recent(None, 11), recent(Some(11), 99)], [Some(false); 2]);
    }
}
