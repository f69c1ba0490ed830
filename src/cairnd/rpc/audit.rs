//! Puts calls in the audit log, and serves the log. No request's or reply's content enters it, beyond [`about`].

use std::sync::{Arc, OnceLock};

use cairn_api::{self as api, audit_server};
use cairn_attest::AttestationResult;
use cairn_channel::{Caller, Principal, Who};
use cairn_model::{AuditEntry, Level};
use futures::StreamExt;
use tonic::body::Body;
use tonic::{Code, Request, Response, Status};

use super::{Replies, Reply, Target};
use crate::audit::{self, Audit, Part, STRANGERS};

/// The agent ends a moment after these, so a reply that waited for a slow disk would be lost.
const LAST_CALLS: [&str; 2] = ["Node/Reboot", "Node/Reset"];

tokio::task_local! {
    static SUBJECT: Arc<OnceLock<String>>;
}

/// Says what the call that is being served concerns. It must hold no secret.
pub fn about(subject: String) {
    let _ = SUBJECT.try_with(|slot| slot.get_or_init(|| subject).len());
}

/// A call on its way into the log.
pub struct Call {
    audit: Audit,
    part: Part,
    /// Whose share it counts against.
    source: String,
    /// Whose share a refusal counts against.
    suspect: String,
    entry: AuditEntry,
    subject: Arc<OnceLock<String>>,
    /// While the service has it.
    running: bool,
}

impl Call {
    pub fn new(Target { audit, node, .. }: &Target, path: &str, caller: &Caller) -> Self {
        let machine = |verdict: &AttestationResult| format!("machine {}", verdict.machine);
        let (part, name, is_known) = match &caller.who {
            Who::Certified { principal, .. } => match *principal {
                Principal::Owner => (Part::Owner, "owner".into(), true),
                Principal::Operator { id } => match node.known(&caller.who).operator {
                    Some(operator) => {
                        let part = if operator.level == Level::Admin { Part::Admins } else { Part::Members };
                        (part, format!("{} {} ({id})", operator.level, operator.name), true)
                    }
                    None => (Part::Members, principal.to_string(), true),
                },
                Principal::Node { .. } => (Part::Members, principal.to_string(), true),
            },
            Who::Candidate(node) => (Part::Admissions, machine(node.verdict()), node.verdict().ours),
            Who::Attested(verdict) => (Part::Members, machine(verdict), verdict.ours),
            Who::Unauthenticated => (Part::Refusals, "a stranger".into(), false),
        };
        let action = path.strip_prefix("/cairn.v1.").unwrap_or(path);
        Self {
            audit: audit.clone(),
            part,
            source: name.clone(),
            suspect: if is_known { name.clone() } else { STRANGERS.into() },
            entry: audit::entry(name, Some(caller.remote.ip()), action),
            subject: Arc::default(),
            running: false,
        }
    }

    /// For a call that the gate did not let through. One that it could not judge is no refusal.
    pub fn refuse(self, status: &Status) {
        if status.code() != Code::Unavailable {
            self.audit.offer(Part::Refusals, &self.suspect, self.ended("refused", status.message()));
        }
    }

    /// The reply waits for its entry. The owner's and admins' calls are also announced, since they may end the agent.
    pub async fn record(mut self, serving: impl Future<Output = http::Response<Body>>) -> http::Response<Body> {
        let is_announced = matches!(self.part, Part::Owner | Part::Admins);
        if is_announced {
            let written = self.audit.write(self.part, &self.source, self.ended(AuditEntry::BEGUN, "")).await;
            // The owner must be able to reset a node whose disk has failed.
            if written.is_err() && self.part == Part::Admins {
                let message = "this node cannot write its audit log, so only the owner may change it";
                return Status::unavailable(message).into_http();
            }
        }
        self.running = true;
        let response = SUBJECT.scope(self.subject.clone(), serving).await;
        self.running = false;

        let failure = Status::from_header_map(response.headers()).filter(|status| status.code() != Code::Ok);
        let (part, source, entry) = match failure {
            // Only the code, since their requests may hold secrets, and a message could quote one.
            Some(status) if is_announced => {
                (self.part, &self.source, self.ended("failed", &format!("{:?}", status.code())))
            }
            Some(status) => (Part::Refusals, &self.suspect, self.ended("refused", status.message())),
            // Whatever gives a candidate something names the node.
            None if self.part == Part::Admissions && self.subject.get().is_none() => {
                (Part::Refusals, &self.suspect, self.ended("waiting", ""))
            }
            None => (self.part, &self.source, self.ended("ok", "")),
        };
        if entry.outcome == "ok" && LAST_CALLS.contains(&entry.action.as_str()) {
            self.audit.offer(part, source, entry);
        } else {
            // A full disk must not keep a cluster locked.
            let _ = self.audit.write(part, source, entry).await;
        }
        response
    }

    fn ended(&self, outcome: &str, reason: &str) -> AuditEntry {
        let subject = self.subject.get().cloned().unwrap_or_default();
        AuditEntry { subject, outcome: outcome.into(), reason: reason.into(), ..self.entry.clone() }
    }
}

/// A call whose caller hangs up is dropped before its end. It may have had an effect, so it still gets an entry.
impl Drop for Call {
    fn drop(&mut self) {
        match (self.running, self.part) {
            (false, _) => {}
            (true, Part::Admissions) => self.audit.offer(Part::Refusals, &self.suspect, self.ended("interrupted", "")),
            (true, part) => self.audit.offer(part, &self.source, self.ended("interrupted", "")),
        }
    }
}

#[tonic::async_trait]
impl audit_server::Audit for Target {
    type ExportAuditStream = Replies<api::AuditLine>;

    async fn export_audit(&self, request: Request<api::ExportAuditRequest>) -> Reply<Self::ExportAuditStream> {
        let lines = self.audit.export(request.get_ref().since).map(|line| match line {
            Ok(json) => Ok(api::AuditLine { json }),
            Err(error) => Err(Status::internal(format!("cannot read the audit log: {error:#}"))),
        });
        Ok(Response::new(lines.boxed()))
    }
}
