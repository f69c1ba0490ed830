//! What was found about each node and about their cluster, and the exit status that it amounts to.

use anyhow::Result;
use cairn_attest::{Difference, Findings, Policy, Refusal, RefusalCode, Replayed, refuse};
use cairn_channel::archive::Visit;
use cairn_channel::statement::{Member, Vouched};
use cairn_channel::{Error, Unreachable};
use cairn_model::{Digest, NodeId, PublicKey};
use serde_json::{Value, json};

use crate::context::Context;
use crate::output::table;
use crate::times;

/// The JSON has them all.
const SHOWN_DIFFERENCES: usize = 20;
const MEMBERSHIP_UNKNOWN: &str = "This does not show that the node is still a member: one that was removed gives the same \
    evidence. `cairn verify --all`, at a control plane, checks that.";

pub struct Report {
    /// The endpoint's comes first.
    pub rows: Vec<Row>,
    pub vouched: Option<Vouched>,
    /// Unix seconds, for evidence from a file.
    pub saved_at: Option<u64>,
    differences: Vec<Difference>,
    /// The given policy's. Every node that passed has this owner.
    owner_key: Option<PublicKey>,
}

pub struct Row {
    endpoint: String,
    member: Option<Member>,
    pub outcome: Result<Findings, Error>,
}

impl Report {
    /// Judges the node at the endpoint, and what it said of its cluster.
    pub fn begin(policy: &Policy, visit: &Visit, node: Result<Findings, Error>) -> Self {
        let heard = node.and_then(|node| Ok((hear(&node, visit)?, node)));
        let (row, vouched) = match heard {
            Ok((Some(vouched), node)) => {
                let row = match vouched.statement().members.iter().find(|member| member.id == vouched.speaker()) {
                    Some(member) => Row::of_member(&vouched, member, visit, Ok(node)),
                    None => Row::unlisted(visit, Ok(node)),
                };
                (row, Some(vouched))
            }
            other => (Row::unlisted(visit, other.map(|(_, node)| node)), None),
        };
        let differences =
            vouched.iter().flat_map(|vouched| vouched.statement().policy.differences_from(policy)).collect();
        Self { rows: vec![row], vouched, saved_at: None, differences, owner_key: policy.owner_key }
    }

    /// A node that was removed keeps its measured identity, so its evidence cannot tell.
    pub fn refuse_removed(&mut self, removed: &[NodeId]) {
        for row in &mut self.rows {
            let id = row.outcome.as_ref().ok().and_then(|node| node.identity).map(|identity| identity.node);
            if let Some(id) = id.filter(|id| removed.contains(id)) {
                let cause = format!("node {id} was removed from the cluster; `cairn node reset` lets it join again");
                row.outcome = Err(Refusal::new(RefusalCode::Removed, cause).into());
            }
        }
    }

    /// Prints the result, and fails if anything did.
    pub fn conclude(mut self, context: &Context) -> Result<()> {
        self.rows.sort_by_key(Row::label);
        let outcome = self.outcome();
        let nodes: Vec<_> = self.rows.iter().map(|row| row.json(self.owner_key)).collect();
        let cluster = self.vouched.as_ref().map(|vouched| {
            json!({
                "id": vouched.cluster(),
                "vouched_by": vouched.speaker(),
                "all_members": !vouched.statement().members.is_empty(),
                "kubernetes_ca": vouched.statement().kubernetes_ca,
                "enforced_policy": vouched.statement().policy,
                "policy_differences": self.differences,
            })
        });
        let saved = self.saved_at.map(|time| json!({ "time": time, "cannot_prove": Replayed::LIMITS }));
        let text = self.text(&nodes);
        let value = json!({ "verified": outcome.is_ok(), "nodes": nodes, "cluster": cluster, "saved": saved });
        context.output.conclude(value, text, outcome)
    }

    /// A refusal outweighs a silence.
    fn outcome(&self) -> Result<()> {
        let summary = |wanted: fn(&Error) -> bool, verb: &str| {
            let failures = self.rows.iter().filter_map(|row| Some((row, row.outcome.as_ref().err()?)));
            let mut failed = failures.filter(|(_, failure)| wanted(failure));
            let (row, failure) = failed.next()?;
            let others = match failed.count() {
                0 => String::new(),
                count => format!(" (and so are {count} more)"),
            };
            Some(format!("{} is {verb}{others}: {}", row.label(), line(failure)))
        };
        let code = self.rows.iter().find_map(|row| code(row.outcome.as_ref().err()?));
        if let Some((code, refused)) = code.zip(summary(|failure| matches!(failure, Error::Refused(_)), "refused")) {
            return Err(Refusal::new(code, refused).into());
        }
        if let Some(laxer) = self.differences.iter().find(|difference| difference.accepts_more) {
            refuse!(LaxPolicy, "the cluster accepts more than the given policy: {}", laxer.text);
        }
        summary(|_| true, "unreachable").map_or(Ok(()), |silent| Err(Unreachable(silent).into()))
    }

    fn text(&self, nodes: &[Value]) -> String {
        let mut lines = vec![table(nodes, &["name", "endpoint", "id", "role", "result", "image", "assurance"])];
        let failure = |row: &Row| Some(format!("{}: {}", row.label(), line(row.outcome.as_ref().err()?)));
        lines.extend(self.rows.iter().filter_map(failure));
        match self.rows.iter().find_map(|row| row.outcome.as_ref().ok()).map(|node| node.identity) {
            Some(Some(identity)) => {
                lines.push(match self.owner_key {
                    Some(key) => format!("owner_key      {key}"),
                    None => format!("owner ID       {} (unchecked: the policy has no owner_key)", identity.owner),
                });
                lines.push(format!("cluster_id     {}", identity.cluster));
            }
            Some(None) => lines.push(
                "This node is pristine or locked: it has measured no identity, so nothing ties it to a cluster.".into(),
            ),
            None => {}
        }
        if let Some(vouched) = &self.vouched {
            if let Ok(ca) = pem::parse(&vouched.statement().kubernetes_ca) {
                lines.push(format!("Kubernetes CA  SHA-256 {}", Digest::of(ca.contents())));
            }
            lines.push(match self.differences.len() {
                0 => "policy         the enforced one accepts the same as the given one".into(),
                count => format!("policy         the enforced one differs from the given one; differences: {count}"),
            });
            lines.extend(
                self.differences.iter().take(SHOWN_DIFFERENCES).map(|difference| format!("  - {}", difference.text)),
            );
        }
        lines.extend(self.rows.iter().find_map(Row::caveat).map(String::from));
        if let Some(seconds) = self.saved_at {
            let time = i64::try_from(seconds).ok().filter(|seconds| *seconds > 0);
            let time = time.and_then(times::date).unwrap_or_else(|| "an unknown time".into());
            lines.push(format!("\nThis evidence was saved at {time}. It cannot prove:"));
            lines.extend(Replayed::LIMITS.map(|limit| format!("  - {limit}")));
        }
        lines.join("\n")
    }
}

/// A control plane must speak for its cluster. Any other node is not heard, which fails only where a list is wanted.
fn hear(node: &Findings, visit: &Visit) -> Result<Option<Vouched>, Error> {
    match Vouched::check_speaker(node) {
        Err(refusal) if visit.all => return Err(refusal.into()),
        Err(_) => return Ok(None),
        Ok(_) => {}
    }
    let Some(statement) = &visit.statement else {
        let cause = format!("its evidence passes, but it did not vouch for its cluster: {:.400}", visit.failure);
        return Err(Unreachable(cause).into());
    };
    let vouched = Vouched::check(node, statement)?;
    if visit.all && vouched.statement().members.is_empty() {
        refuse!(ProtocolViolation, "the statement on the cluster has no member list");
    }
    Ok(Some(vouched))
}

impl Row {
    pub fn of_member(vouched: &Vouched, member: &Member, visit: &Visit, node: Result<Findings, Error>) -> Self {
        let outcome = node.and_then(|node| Ok(vouched.check_member(member, &node).map(|()| node)?));
        Self { member: Some(member.clone()), ..Self::unlisted(visit, outcome) }
    }

    fn unlisted(visit: &Visit, outcome: Result<Findings, Error>) -> Self {
        Self { endpoint: format!("{:.300}", visit.endpoint).replace('\n', " "), member: None, outcome }
    }

    fn label(&self) -> String {
        self.member.as_ref().map_or_else(|| self.endpoint.clone(), |member| member.name.to_string())
    }

    /// What passing does not say about a node that no member list came with.
    fn caveat(&self) -> Option<&'static str> {
        let has_identity = self.outcome.as_ref().is_ok_and(|node| node.identity.is_some());
        (has_identity && self.member.is_none()).then_some(MEMBERSHIP_UNKNOWN)
    }

    fn json(&self, owner_key: Option<PublicKey>) -> Value {
        let (member, node) = (self.member.as_ref(), self.outcome.as_ref().ok());
        let identity = node.and_then(|node| node.identity);
        let role = member.map(|member| member.role).or(identity.map(|identity| identity.role));
        json!({
            "name": member.map(|member| &member.name),
            "endpoint": self.endpoint,
            "id": member.map(|member| member.id).or(node.map(|node| node.keys.identity.node_id())),
            "role": role.map(|role| role.as_str()).or(node.map(|_| "pristine")),
            "result": match self.outcome {
                Ok(_) => "verified",
                Err(Error::Refused(_)) => "refused",
                Err(_) => "unreachable",
            },
            "reason": self.outcome.as_ref().err().map(Error::to_string),
            "code": self.outcome.as_ref().err().and_then(code),
            "caveat": self.caveat(),
            "owner_key": node.and(owner_key),
            "owner_id": identity.map(|identity| identity.owner),
            "cluster_id": identity.map(|identity| identity.cluster),
            "image": node.map(|node| &node.image.name),
            "assurance": node.map(|node| node.assurance),
            "platform": node.map(|node| node.platform),
            "processor": node.and_then(|node| node.processor),
            "chip": node.and_then(|node| node.chip),
            "rtmrs": node.and_then(|node| node.rtmrs),
            "machine": node.map(|node| node.machine),
            "ours": node.map(|node| node.ours),
            "pcrs": node.map(|node| json!({ "sha256": node.pcrs })),
        })
    }
}

fn code(failure: &Error) -> Option<RefusalCode> {
    if let Error::Refused(refusal) = failure { Some(refusal.code) } else { None }
}

/// A cause quotes what an unauthenticated peer sent, and must not pass for lines of the report.
fn line(failure: &Error) -> String {
    failure.to_string().replace('\n', " ")
}
