//! `cairn status NODE`: what one node says of itself, with no control plane in between.

use anyhow::Result;
use cairn_api as api;
use cairn_api::diagnosis_client::DiagnosisClient;
use indicatif::HumanBytes;
use serde_json::{Value, json};
use time::OffsetDateTime;
use tonic::transport::Channel;

use super::cluster::address_of;
use super::context::Context;
use super::direct::{self, Caller};
use super::output::{known, table};
use super::times::date;
use super::workspace::Workspace;

/// The JSON has them all.
const PEERS_SHOWN: usize = 20;

pub type Client = DiagnosisClient<Channel>;

pub struct Report {
    said: api::NodeReport,
    /// How far the node's clock is ahead of this machine's, in seconds.
    ahead: f64,
}

pub async fn run(node: &str, context: &Context) -> Result<()> {
    let report = Report::fetch(&mut reach(node, context).await?).await?;
    context.output.result(&report.json(), report.text())
}

/// By a member's name, or any node's endpoint.
pub async fn reach(node: &str, context: &Context) -> Result<Client> {
    let caller = Caller::of(&Workspace::open(context)?)?;
    let (id, endpoint) = address_of(node, context).await?;
    caller.diagnose(&endpoint, id).await
}

impl Report {
    pub async fn fetch(client: &mut Client) -> Result<Self> {
        let said = direct::reply(client.get_report(api::GetReportRequest {})).await?;
        let here = OffsetDateTime::now_utc().unix_timestamp_nanos() / 1000;
        let millis = (i128::from(said.time_micros) - here) / 1000;
        Ok(Self { said, ahead: millis as f64 / 1000.0 })
    }

    pub fn json(&self) -> Value {
        let said = &self.said;
        let disks = said.disks.iter().map(|disk| {
            json!({
                "name": disk.name, "total_bytes": disk.total_bytes, "free_bytes": disk.free_bytes,
                "total_inodes": disk.total_inodes, "free_inodes": disk.free_inodes,
            })
        });
        let memory = said.memory.as_ref().map(|api::MemoryReport { total_bytes, available_bytes, agent_bytes }| {
            json!({ "total_bytes": total_bytes, "available_bytes": available_bytes, "agent_bytes": agent_bytes })
        });
        let peers = said.peers.iter().map(|peer| {
            json!({
                "name": peer.name, "endpoint": known(&peer.endpoint), "last_handshake": peer.last_handshake.and_then(date),
                "received_bytes": peer.received_bytes, "sent_bytes": peer.sent_bytes,
            })
        });
        let certificates = said.certificates.iter().map(|api::CertificateReport { name, expires_at }| {
            json!({ "name": name, "expires": date(*expires_at), "seconds_left": self.until(*expires_at) })
        });
        let controllers = said.controllers.iter().map(|api::ControllerReport { name, error, failures }| {
            json!({ "name": name, "healthy": error.is_empty(), "error": known(error), "failures": failures })
        });
        let reading = said.clock.as_ref();
        let clock = json!({
            "time": date(said.time_micros / 1_000_000),
            "ahead_of_caller_seconds": self.ahead,
            "source": reading.map(|reading| &reading.source),
            "offset_seconds": reading.map(|reading| reading.offset_seconds),
            "measured": reading.and_then(|reading| date(reading.measured_at)),
        });
        json!({
            "name": said.name,
            "state": said.state,
            "step": known(&said.step),
            "error": known(&said.error),
            "kubernetes_version": said.kubernetes_version,
            "uptime_seconds": said.uptime_seconds,
            "clock": clock,
            "services": self.services(),
            "controllers": controllers.collect::<Vec<_>>(),
            "disks": disks.collect::<Vec<_>>(),
            "memory": memory,
            "peers": peers.collect::<Vec<_>>(),
            "certificates": certificates.collect::<Vec<_>>(),
            "gaps": said.gaps,
        })
    }

    pub fn text(&self) -> String {
        let said = &self.said;
        let disks = said.disks.iter().map(|disk| {
            let (size, free) = (bytes(disk.total_bytes), bytes(disk.free_bytes));
            json!({ "disk": disk.name, "size": size, "free": free, "free_inodes": disk.free_inodes })
        });
        let peers = said.peers.iter().take(PEERS_SHOWN).map(|peer| {
            let handshake = peer.last_handshake.map_or_else(|| "never".to_owned(), |time| self.ago(time));
            json!({
                "peer": peer.name, "endpoint": known(&peer.endpoint), "handshake": handshake,
                "received": bytes(peer.received_bytes), "sent": bytes(peer.sent_bytes),
            })
        });
        let certificates = said.certificates.iter().map(|api::CertificateReport { name, expires_at }| {
            let left = u64::try_from(self.until(*expires_at)).map_or_else(|_| "EXPIRED".to_owned(), span);
            json!({ "certificate": name, "expires": date(*expires_at), "left": left })
        });
        let tables: [(Vec<Value>, &[&str]); 4] = [
            (self.services(), &["name", "running", "restarts", "last_exit", "last_words"]),
            (disks.collect(), &["disk", "size", "free", "free_inodes"]),
            (certificates.collect(), &["certificate", "expires", "left"]),
            (peers.collect(), &["peer", "endpoint", "handshake", "received", "sent"]),
        ];
        let mut text = self.summary();
        for (rows, columns) in tables.iter().filter(|(rows, _)| !rows.is_empty()) {
            text += &format!("\n{}", table(rows, columns));
        }
        if said.peers.len() > PEERS_SHOWN {
            text += &format!("and {} more; --json lists all\n", said.peers.len() - PEERS_SHOWN);
        }
        text
    }

    fn summary(&self) -> String {
        let said = &self.said;
        let memory = said.memory.as_ref().map(|memory| {
            let [total, available, agent] = [memory.total_bytes, memory.available_bytes, memory.agent_bytes].map(bytes);
            format!("{available} of {total} available; the agent has {agent}")
        });
        let measured = match &said.clock {
            Some(it) => format!("{} was {:+.3} s from it, {}", it.source, it.offset_seconds, self.ago(it.measured_at)),
            None => "no source of time has answered".to_owned(),
        };
        let node = format!("{}, Kubernetes {}, up {}", said.name, said.kubernetes_version, span(said.uptime_seconds));
        let mut facts = vec![
            ("node", node),
            ("state", said.state.clone()),
            ("step", said.step.clone()),
            ("error", said.error.clone()),
            ("memory", memory.unwrap_or_default()),
            ("clock", format!("{:+.3} s from this machine's; {measured}", self.ahead)),
            ("missing", said.gaps.join("; ")),
        ];
        // One line for all controllers that are healthy, and one for each that is not.
        let (healthy, failing): (Vec<_>, Vec<_>) = said.controllers.iter().partition(|it| it.error.is_empty());
        if !said.controllers.is_empty() {
            facts.push(("healthy", format!("{} of {} controllers", healthy.len(), said.controllers.len())));
        }
        for api::ControllerReport { name, error, failures } in failing {
            facts.push(("FAILING", format!("{name} (failures: {failures}): {error}")));
        }
        facts.retain(|(_, fact)| !fact.is_empty());
        facts.iter().map(|(label, fact)| format!("{label:8} {}\n", fact.replace('\n', " "))).collect()
    }

    fn services(&self) -> Vec<Value> {
        let row = |service: &api::ServiceReport| {
            json!({
                "name": service.name, "running": service.running, "restarts": service.restarts,
                "last_exit": known(&service.last_exit), "last_words": known(&service.last_words),
            })
        };
        self.said.services.iter().map(row).collect()
    }

    /// Seconds, by the node's clock.
    fn until(&self, time: i64) -> i64 {
        time.saturating_sub(self.said.time_micros / 1_000_000)
    }

    fn ago(&self, time: i64) -> String {
        format!("{} ago", span(self.until(time).min(0).unsigned_abs()))
    }
}

fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

fn bytes(count: u64) -> String {
    HumanBytes(count).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failing_controllers_get_a_line_each() {
        let controllers = [("clock", "", 0), ("mesh", "no route\nto host", 3), ("renewal", "", 1)]
            .map(|(name, error, failures)| api::ControllerReport { name: name.into(), error: error.into(), failures });
        let said = api::NodeReport { controllers: controllers.into(), ..Default::default() };
        let report = Report { said, ahead: 0.0 };

        let lines = "healthy  2 of 3 controllers\nFAILING  mesh (failures: 3): no route to host\n";
        assert!(report.text().ends_with(lines), "{}", report.text());
        let listed = &report.json()["controllers"];
        assert_eq!(listed[1], json!({ "name": "mesh", "healthy": false, "error": "no route\nto host", "failures": 3 }));
        assert_eq!(listed[2], json!({ "name": "renewal", "healthy": true, "error": null, "failures": 1 }));
    }
}
