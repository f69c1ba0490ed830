//! The same checks on evidence from a file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result};
use cairn_attest::{Findings, Policy, Verifier};
use cairn_channel::archive::{self, Visit};
use cairn_model::Invalid;
use cairn_os::files;

use super::report::{Failure, Report, Row};
use crate::evidence::encoding;

pub fn verify(path: &Path, policy: &Policy, all: bool) -> Result<Report> {
    let file = files::read(path, archive::MAX_BYTES).map_err(|error| Invalid(format!("{error:#}")))?;
    replay_file(&file, policy, all).with_context(|| path.display().to_string())
}

fn replay_file(file: &[u8], policy: &Policy, all: bool) -> Result<Report, Invalid> {
    let mut visits = archive::read(file).map_err(|cause| encoding::explain(file, cause))?;
    let first = visits
        .next()
        .unwrap_or_else(|| Err(Invalid("this file holds no evidence; save it again with `cairn verify`".into())))?;
    if all && !first.all {
        return Err(Invalid("this is the evidence of one node; save it with --all".into()));
    }
    let mut report = Report::begin(policy, &first, replay(policy, &first));
    report.saved_at = Some(first.transcript.time);
    let Some(vouched) = &report.vouched else { return Ok(report) };

    // The signed list says who must be here, so a member cannot be cut out of the file.
    let others = vouched.statement().members.iter().filter(|member| member.id != vouched.speaker());
    let mut awaited: BTreeMap<_, _> = others.map(|member| (member.id.to_string(), member)).collect();
    for visit in visits {
        let visit = visit?;
        let surplus = || Invalid("this file holds a node twice, or one that its member list does not".into());
        let member = awaited.remove(&visit.member).ok_or_else(surplus)?;
        report.rows.push(Row::of_member(vouched, member, &visit, replay(policy, &visit)));
    }
    let absent = Visit { failure: "the file leaves this member out".into(), ..Visit::default() };
    report
        .rows
        .extend(awaited.values().map(|member| Row::of_member(vouched, member, &absent, replay(policy, &absent))));
    Ok(report)
}

fn replay(policy: &Policy, visit: &Visit) -> Result<Findings, Failure> {
    match Verifier::replay(policy, &visit.transcript)? {
        Some(replayed) => Ok(replayed.findings().clone()),
        None => Err(Failure::Unreachable(format!("no evidence was saved: {:.400}", visit.failure))),
    }
}
