//! `cairn verify`: holds one node or a whole cluster against a policy, with no secret.

mod report;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use cairn_api as api;
use cairn_api::public_client::PublicClient;
use cairn_attest::{Findings, Policy, Verifier, refuse};
use cairn_channel::archive::{self, Visit};
use cairn_channel::statement::{Member, Statement, Vouched};
use cairn_channel::{self as channel, Error, Unreachable};
use cairn_model::{Endpoint, Host, Invalid, NodeId, Role, ports};
use cairn_os::files;
use clap::Args;
use futures::StreamExt;
use report::{Report, Row};
use tokio::time::timeout;
use tonic::transport::Channel;

use super::context::Context;
use super::destination::Destination;
use super::evidence::input::explain;
use super::input;
use super::output::Output;
use super::workspace::{Contact, Contacts, Workspace, read_policy};

/// Nodes that are down each hold a place for ten seconds.
const AT_ONCE: usize = 32;
/// The node ends an unauthenticated peer's connection sooner.
const STATEMENT_TIME: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Arguments {
    /// A node's agent, or its name in the workspace [default: a control plane of the workspace]
    endpoint: Option<String>,
    /// What to accept [default: the workspace's policy.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Attest every member that the endpoint lists. It must be a control plane
    #[arg(long)]
    all: bool,
    /// Keep the evidence in this file, also if it is refused. With -, on standard output
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Verify a file of --save again, offline. This proves less, and the result says what
    #[arg(long, value_name = "FILE", conflicts_with_all = ["endpoint", "save"])]
    saved: Option<PathBuf>,
}

/// How to attest nodes, each with a fresh challenge.
struct Plan<'a> {
    policy: &'a Policy,
    /// These say where a member is reached, and are trusted for nothing else.
    contacts: &'a [Contact],
    all: bool,
    /// Whether the members' evidence is wanted afterwards.
    keep: bool,
}

/// Where to begin, and who must answer there if the workspace says so.
struct Start {
    endpoint: Endpoint,
    node: Option<NodeId>,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context);
    let policy = match (&arguments.policy, &workspace) {
        (Some(path), _) => read_policy(path)?,
        (None, Ok(workspace)) => workspace.policy()?,
        (None, Err(cause)) => return Err(Invalid(format!("give a policy with --policy; {cause:#}")).into()),
    };
    if let Some(path) = &arguments.saved {
        let report = replay_file(&input::bytes(path, archive::MAX_BYTES)?, &policy, arguments.all);
        return report.with_context(|| path.display().to_string())?.conclude(context);
    }

    let known = || workspace.as_ref().map_or(Ok(Contacts::default()), Workspace::contacts);
    let contacts = known()?.nodes;
    let starts = starts(arguments.endpoint.as_deref(), &contacts)?;
    let choose = |path| Destination::choose(path, "saved evidence of this endpoint", |file| began_at(file, &starts));
    let destination = arguments.save.as_deref().map(choose).transpose()?;
    let keep = destination.is_some();
    let plan = Plan { policy: &policy, contacts: &contacts, all: arguments.all, keep };
    let (mut report, visits) = plan.verify(&starts, &context.output).await?;
    report.refuse_removed(&known()?.removed);
    let written = destination.map(|destination| destination.write(archive::write(&visits)?, files::PUBLIC));
    // The result is shown whatever became of the file, and its failure matters more.
    if let Some(Err(error)) = &written {
        context.output.note(format_args!("warning: the evidence was not saved: {error:#}"));
    }
    report.conclude(context).and(written.unwrap_or(Ok(())))
}

/// Whether the file is the evidence of an earlier run from one of these nodes.
fn began_at(file: &Path, starts: &[Start]) -> bool {
    let first = files::read(file, archive::MAX_BYTES).ok().and_then(|file| archive::read(&file).ok()?.next()?.ok());
    first.is_some_and(|first| {
        starts.iter().any(|start| start.endpoint.or_port(ports::AGENT).to_string() == first.endpoint)
    })
}

/// Where to begin, in order.
fn starts(named: Option<&str>, contacts: &[Contact]) -> Result<Vec<Start>, Invalid> {
    let wanted = |contact: &&Contact| match named {
        Some(name) => contact.name.as_str().eq_ignore_ascii_case(name),
        None => contact.role == Role::ControlPlane,
    };
    let start = |contact: &Contact| Start { endpoint: contact.endpoint.clone(), node: Some(contact.id) };
    let known: Vec<_> = contacts.iter().filter(wanted).map(start).collect();
    match named {
        Some(endpoint) if known.is_empty() => Ok(vec![Start { endpoint: endpoint.parse()?, node: None }]),
        _ => Ok(known),
    }
}

impl Plan<'_> {
    async fn verify(&self, starts: &[Start], output: &Output) -> Result<(Report, Vec<Visit>)> {
        let (mut report, first) = self.begin_at_any(starts, output).await?;
        let mut visits = vec![first];
        let Some(vouched) = &report.vouched else { return Ok((report, visits)) };
        if self.all {
            output.step(format_args!("Attesting {} members", vouched.statement().members.len()));
        }
        let others = vouched.statement().members.iter().filter(|member| member.id != vouched.speaker());
        let mut attested =
            futures::stream::iter(others).map(|member| self.attest(vouched, member)).buffer_unordered(AT_ONCE);
        while let Some((row, visit)) = attested.next().await {
            report.rows.push(row);
            visits.extend(self.keep.then_some(visit));
        }
        drop(attested);
        Ok((report, visits))
    }

    /// A refusal of one endpoint is passed over only for a list, which then shows that node again.
    async fn begin_at_any(&self, starts: &[Start], output: &Output) -> Result<(Report, Visit)> {
        let mut worst: Option<(Report, Visit)> = None;
        for start in starts {
            output.step(format_args!("Attesting {}", start.endpoint));
            let (report, visit) = self.begin(start).await;
            if report.vouched.is_some() || (!self.all && !matches!(report.rows[0].outcome, Err(Error::Unreachable(_))))
            {
                return Ok((report, visit));
            }
            if worst.as_ref().is_none_or(|(worst, _)| !matches!(worst.rows[0].outcome, Err(Error::Refused(_)))) {
                worst = Some((report, visit));
            }
        }
        Ok(worst.ok_or_else(|| Invalid("name a node's endpoint; no workspace here knows a control plane".into()))?)
    }

    async fn begin(&self, Start { endpoint, node: named }: &Start) -> (Report, Visit) {
        let (mut visit, attested) = self.visit(endpoint).await;
        // The network decides who answers at an address.
        let attested = attested.and_then(|(channel, node)| match (named, node.identity) {
            (Some(named), Some(shown)) if shown.node != *named => {
                refuse!(WrongNode, "the node that answers is {} {}, and not {named}", shown.role, shown.node)
            }
            (Some(named), None) => {
                refuse!(NoIdentity, "the node that answers is pristine or locked, and has not measured {named}")
            }
            _ => Ok((channel, node)),
        });
        visit.all = self.all;
        if let Ok((channel, node)) = &attested
            && Vouched::check_speaker(node).is_ok()
        {
            match ask(channel, node, self.all).await {
                Ok(statement) => visit.statement = Some(statement),
                Err(cause) => visit.failure = cause,
            }
        }
        (Report::begin(self.policy, &visit, attested.map(|(_, node)| node)), visit)
    }

    async fn attest(&self, vouched: &Vouched, member: &Member) -> (Row, Visit) {
        let endpoint = match self.contacts.iter().find(|contact| contact.id == member.id) {
            Some(contact) => contact.endpoint.clone(),
            None => Endpoint { host: Host::Ip(member.address), port: None },
        };
        let (mut visit, attested) = self.visit(&endpoint).await;
        visit.member = member.id.to_string();
        (Row::of_member(vouched, member, &visit, attested.map(|(_, node)| node)), visit)
    }

    async fn visit(&self, endpoint: &Endpoint) -> (Visit, Result<(Channel, Findings), Error>) {
        let mut visit = Visit { endpoint: endpoint.or_port(ports::AGENT).to_string(), ..Visit::default() };
        let failure = match channel::dial_recorded(endpoint, self.policy, None, &mut visit.transcript).await {
            Ok((channel, verdict)) => return (visit, Ok((channel, Findings::clone(&verdict)))),
            Err(refused @ Error::Refused(_)) => refused,
            Err(other) => Unreachable(other.at(endpoint).to_string()).into(),
        };
        visit.failure = failure.to_string();
        (visit, Err(failure))
    }
}

async fn ask(channel: &Channel, node: &Findings, members: bool) -> Result<api::SignedStatement, String> {
    let mut client = PublicClient::new(channel.clone()).max_decoding_message_size(Statement::MAX_BYTES);
    let request = api::GetStatementRequest { quoted_value: node.quoted_value.0.to_vec(), members };
    match timeout(STATEMENT_TIME, client.get_statement(request)).await {
        Ok(reply) => reply.map(tonic::Response::into_inner).map_err(|status| format!("{:.400}", api::explain(&status))),
        Err(_) => Err(format!("no reply in {} seconds", STATEMENT_TIME.as_secs())),
    }
}

/// Makes the same checks on evidence from a file.
fn replay_file(file: &[u8], policy: &Policy, all: bool) -> Result<Report, Invalid> {
    let mut visits = archive::read(file).map_err(|cause| explain(file, cause))?;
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

fn replay(policy: &Policy, visit: &Visit) -> Result<Findings, Error> {
    match Verifier::replay(policy, &visit.transcript)? {
        Some(replayed) => Ok(replayed.findings().clone()),
        None => Err(Unreachable(format!("no evidence was saved: {:.400}", visit.failure)).into()),
    }
}
