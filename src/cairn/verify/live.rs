//! Attesting nodes, each with a fresh challenge.

use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_api::public_client::PublicClient;
use cairn_attest::{Findings, Policy, refuse};
use cairn_channel as channel;
use cairn_channel::archive::Visit;
use cairn_channel::statement::{Member, Statement, Vouched};
use cairn_model::{Endpoint, Host, Invalid, NodeId, ports};
use futures::StreamExt;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::report::{Failure, Report, Row};
use crate::output::Output;
use crate::workspace::Contact;

/// Nodes that are down each hold a place for ten seconds.
const AT_ONCE: usize = 32;
/// The node ends an unauthenticated peer's connection sooner.
const STATEMENT_TIME: Duration = Duration::from_secs(30);

pub struct Plan<'a> {
    pub policy: &'a Policy,
    /// These say where a member is reached, and are trusted for nothing else.
    pub contacts: &'a [Contact],
    pub all: bool,
    /// Whether the members' evidence is wanted afterwards.
    pub keep: bool,
}

/// Where to begin, and who must answer there if the workspace says so.
pub struct Start {
    pub endpoint: Endpoint,
    pub node: Option<NodeId>,
}

impl Plan<'_> {
    pub async fn verify(&self, starts: &[Start], output: &Output) -> Result<(Report, Vec<Visit>)> {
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
            if report.vouched.is_some()
                || (!self.all && !matches!(report.rows[0].outcome(), Err(Failure::Unreachable(_))))
            {
                return Ok((report, visit));
            }
            if worst.as_ref().is_none_or(|(worst, _)| !matches!(worst.rows[0].outcome(), Err(Failure::Refused(_)))) {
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

    async fn visit(&self, endpoint: &Endpoint) -> (Visit, Result<(Channel, Findings), Failure>) {
        let mut visit = Visit { endpoint: endpoint.or_port(ports::AGENT).to_string(), ..Visit::default() };
        match channel::dial_recorded(endpoint, self.policy, None, &mut visit.transcript).await {
            Ok((channel, verdict)) => (visit, Ok((channel, verdict.findings().clone()))),
            Err(error) => {
                let failure = match error {
                    channel::Error::Refused(refusal) => Failure::Refused(refusal),
                    other => Failure::Unreachable(other.at(endpoint).to_string()),
                };
                visit.failure = failure.cause().into();
                (visit, Err(failure))
            }
        }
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
