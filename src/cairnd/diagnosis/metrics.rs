//! Prometheus metrics, on the mesh address alone. Any pod may ask, so they hold numbers and no text of a log.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use cairn_api::NodeReport;
use cairn_model::ports;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::report;
use crate::Agent;

const MAX_CONNECTIONS: usize = 32;
/// So that one pod cannot keep the others out.
const MAX_PER_CALLER: usize = 4;
const MAX_REQUEST_BYTES: u64 = 8 << 10;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// Above the time that a report may take.
const CONNECTION_LIMIT: Duration = Duration::from_secs(30);
/// However often they are asked for, the numbers are gathered no more often.
const FRESH: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);
/// WireGuard uses a session's keys no longer.
const SESSION_SECONDS: i64 = 180;

type Cache = Mutex<Option<(Instant, String)>>;

pub async fn serve(agent: Arc<Agent>, mesh: Ipv4Addr) -> Infallible {
    let (listener, cache) = (listen(mesh).await, Cache::default());
    let (mut connections, mut callers) = (FuturesUnordered::new(), Vec::<IpAddr>::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, from)) => {
                    let of_caller = callers.iter().filter(|caller| **caller == from.ip()).count();
                    if callers.len() < MAX_CONNECTIONS && of_caller < MAX_PER_CALLER {
                        callers.push(from.ip());
                        connections.push(attend(&agent, &cache, stream, from.ip()));
                    }
                }
                Err(_) => sleep(RETRY).await,
            },
            Some(done) = connections.next() => {
                if let Some(index) = callers.iter().position(|caller| *caller == done) {
                    callers.swap_remove(index);
                }
            }
        }
    }
}

async fn listen(mesh: Ipv4Addr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match TcpListener::bind((mesh, ports::METRICS)).await {
            Ok(listener) => return listener,
            Err(error) if !has_warned => tracing::warn!("cannot serve metrics on port {}: {error}", ports::METRICS),
            Err(_) => {}
        }
        has_warned = true;
        sleep(FRESH).await;
    }
}

async fn attend(agent: &Agent, cache: &Cache, stream: TcpStream, caller: IpAddr) -> IpAddr {
    timeout(CONNECTION_LIMIT, answer(agent, cache, stream)).await.ok();
    caller
}

async fn answer(agent: &Agent, cache: &Cache, mut stream: TcpStream) -> Option<()> {
    let request = timeout(REQUEST_LIMIT, request_line(&mut stream)).await.ok()??;
    let (status, body) = if request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?") {
        ("200 OK", current(agent, cache).await)
    } else {
        ("404 Not Found", "only GET /metrics is served\n".to_owned())
    };
    let headers = format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes()).await.ok()
}

/// Reads the headers too, since closing with unread bytes would reset the connection.
async fn request_line(stream: &mut TcpStream) -> Option<String> {
    let mut lines = BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines();
    let first = lines.next_line().await.ok()??;
    while !lines.next_line().await.ok()??.is_empty() {}
    Some(first)
}

async fn current(agent: &Agent, cache: &Cache) -> String {
    let mut cached = cache.lock().await;
    if let Some((_, text)) = cached.as_ref().filter(|(made, _)| made.elapsed() < FRESH) {
        return text.clone();
    }
    let report = report::gather(agent).await;
    let is_heard = agent.member.get().is_some_and(|member| !member.is_lost(agent.environment.timing));
    let text = render(&report, is_heard);
    *cached = Some((Instant::now(), text.clone()));
    text
}

fn render(report: &NodeReport, is_heard: bool) -> String {
    let NodeReport { services, disks, peers, certificates, memory, clock, .. } = report;
    let mut page = Page::default();
    page.labelled("node_state", "The node's state.", "state", [(&report.state, 1)]);
    page.plain("registry_reachable", "Whether a control plane takes the node's reports.", Some(u8::from(is_heard)));
    page.plain("report_gaps", "Parts of the node's report that could not be read.", Some(report.gaps.len()));

    let running = services.iter().map(|service| (&service.name, u8::from(service.running)));
    page.labelled("service_running", "Whether a service runs.", "service", running);
    let restarts = services.iter().map(|service| (&service.name, service.restarts));
    page.labelled("service_restarts_total", "Restarts of a service that ended by itself.", "service", restarts);

    let sizes = disks.iter().map(|disk| (&disk.name, disk.total_bytes));
    page.labelled("disk_size_bytes", "The size of a file system.", "disk", sizes);
    let free = disks.iter().map(|disk| (&disk.name, disk.free_bytes));
    page.labelled("disk_free_bytes", "Free space in a file system.", "disk", free);
    let inodes = disks.iter().map(|disk| (&disk.name, disk.free_inodes));
    page.labelled("disk_free_inodes", "Free inodes in a file system.", "disk", inodes);

    let memory = memory.as_ref();
    page.plain("memory_size_bytes", "The node's memory.", memory.map(|memory| memory.total_bytes));
    page.plain("memory_available_bytes", "Memory that can be had.", memory.map(|memory| memory.available_bytes));
    page.plain("agent_resident_bytes", "The agent's resident memory.", memory.map(|memory| memory.agent_bytes));

    let recent = report.time_micros / 1_000_000 - SESSION_SECONDS;
    let active = peers.iter().filter(|peer| peer.last_handshake.is_some_and(|time| time >= recent)).count();
    page.plain("mesh_peers", "WireGuard peers.", Some(peers.len()));
    page.plain("mesh_active_peers", "Peers with a handshake in the last three minutes.", Some(active));

    let offset = clock.as_ref().map(|clock| clock.offset_seconds);
    page.plain("clock_offset_seconds", "How far the source of time was last ahead of the node.", offset);
    let ends = certificates.iter().map(|certificate| (&certificate.name, certificate.expires_at));
    page.labelled("certificate_expiry_timestamp_seconds", "When a certificate ends.", "certificate", ends);
    page.0
}

/// Prometheus' text format.
#[derive(Default)]
struct Page(String);

impl Page {
    fn plain(&mut self, name: &str, help: &str, value: Option<impl Display>) {
        self.declare(name, help);
        self.0.extend(value.map(|value| format!("cairn_{name} {value}\n")));
    }

    fn labelled<'a, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a String, V)>,
    ) {
        self.declare(name, help);
        for (subject, value) in samples {
            let subject = subject.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            self.0 += &format!("cairn_{name}{{{label}=\"{subject}\"}} {value}\n");
        }
    }

    fn declare(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP cairn_{name} {help}\n# TYPE cairn_{name} {kind}\n");
    }
}
